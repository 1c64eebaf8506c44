// Executes a Plan (plan.py): exact blocks and tail centroids in one online softmax.
//
// Queries are held transposed, one per lane. Softmax then needs no operation across lanes, and
// keys and values are read as plain rows, one float broadcast at a time.

constexpr Index kCentroidsAtOnce = 64;

struct Attention {
  Array q, k, v, queries, keys, exact, tail_keys, tail_values, tail_log_weights, slope, offsets, positions, floors, out, lse;
};

// One head's keys and values in float32, block after block, and then its centroids and slope.
struct Packed {
  Index dim, value_dim, value_step, slots, centroids;

  explicit Packed(const Attention& a)
      : dim(a.k.shape[3]),
        value_dim(a.v.shape[3]),
        value_step(column_step(value_dim)),
        slots(a.keys.shape[2] * a.keys.shape[3]),
        centroids(a.tail_keys.shape[2]) {}

  Index key(Index slot) const { return slot * dim; }
  Index value(Index slot) const { return key(slots + centroids) + slot * value_step; }
  Index slope(Index row) const { return value(slots + centroids + row); }
  Index size() const { return ceil_div(slope(dim), 16) * 16; }
};

// The running softmax of one strip of queries, in base 2.
struct Strip {
  Vec peak[kVectors], mass[kVectors], tail_mass[kVectors];
  Vec limit[kVectors];  // under a filter, each query's position or floor
  Vec* queries;  // [dim][kVectors], scaled
  Vec* sums;     // [value dim][kVectors]
};

// Memory that will be needed next, fetched a little at a time while the arithmetic goes on.
struct Upcoming {
  const float *next = nullptr, *end = nullptr;

  INLINE void fetch_a_line() {
    if (next < end) __builtin_prefetch(next, 0, 2), next += 16;
  }
};

enum Keys { kExact, kCentroids, kBanded, kFloored };

// Adds `count` keys to the strip. `numbers` are biases for centroids, and positions for a band.
template <Keys Kind>
void absorb(Strip& strip, const Packed& layout, const float* packed, Index slot, Index count, const float* numbers,
            Vec* weights, Upcoming& upcoming_keys, Upcoming& upcoming_values) {
  Upcoming keys_ahead = upcoming_keys, values_ahead = upcoming_values;  // copies stay in registers
  Vec peak[kVectors], decay[kVectors], added[kVectors] = {}, lost[kVectors] = {};
  UNROLLED for (int j = 0; j < kVectors; ++j) peak[j] = strip.peak[j];
  multiply(
      Matrix{packed + layout.key(slot), count, layout.dim, layout.dim, 1}, strip.queries,
      [&](Index key, int j) {
        if (Kind != kBanded) return Kind == kCentroids ? splat(numbers[key]) : Vec{};
        const Vec distance = strip.limit[j] - numbers[key];
        return distance * distance > 1 ? splat(-INFINITY) : Vec{};
      },
      [&](Index key, int j, Vec logit) { weights[key * kVectors + j] = logit, keys_ahead.fetch_a_line(); });
  for (Index key = 0; key < count; ++key)
    UNROLLED for (int j = 0; j < kVectors; ++j) peak[j] = larger(peak[j], weights[key * kVectors + j]);
  for (Index key = 0; key < count; ++key)
    UNROLLED for (int j = 0; j < kVectors; ++j) {
      Vec& weight = weights[key * kVectors + j];
      const auto is_low = weight < strip.limit[j];
      added[j] += weight = exp2_negative(weight - peak[j]);
      if (Kind == kFloored) lost[j] += is_low ? weight : Vec{}, weight = is_low ? Vec{} : weight;
    }
  UNROLLED for (int j = 0; j < kVectors; ++j) {
    decay[j] = exp2_negative(strip.peak[j] - peak[j]);
    strip.peak[j] = peak[j];
    strip.mass[j] = strip.mass[j] * decay[j] + added[j];
    if (Kind == kCentroids) strip.tail_mass[j] = strip.tail_mass[j] * decay[j] + added[j];
    if (Kind == kFloored) strip.tail_mass[j] = strip.tail_mass[j] * decay[j] + lost[j];
  }
  Vec* sums = strip.sums;
  multiply(
      Matrix{packed + layout.value(slot), layout.value_dim, count, 1, layout.value_step}, weights,
      [&](Index c, int j) { return sums[c * kVectors + j] * decay[j]; },
      [&](Index c, int j, Vec sum) { sums[c * kVectors + j] = sum, values_ahead.fetch_a_line(); });
  upcoming_keys = keys_ahead, upcoming_values = values_ahead;
}

void pack_block(const Attention& a, const Packed& layout, Index head, Index block, float* packed) {
  for (Index i = 0, count = filled_slots(a.keys, head, block); i < count; ++i) {
    const Index token = a.keys.at<std::int32_t>(head, block, i), slot = block * a.keys.shape[3] + i;
    if (i + 8 < count) {
      const Index later = a.keys.at<std::int32_t>(head, block, i + 8);
      prefetch_row(a.k, head, later), prefetch_row(a.v, head, later);
    }
    load_row(a.k, head, token, packed + layout.key(slot));
    load_row(a.v, head, token, packed + layout.value(slot));
  }
  if (layout.centroids) {
    load_row(a.tail_keys, head, block, packed + layout.key(layout.slots + block));
    load_row(a.tail_values, head, block, packed + layout.value(layout.slots + block));
  }
  if (block == 0 && a.slope.data)
    for (Index c = 0; c < layout.dim; ++c) load_row(a.slope, head, c, packed + layout.slope(c));
}

// One thread's memory for one query block.
struct Workspace {
  Index strip_count, per_strip, weight_count;
  Buffer memory;

  explicit Workspace(const Attention& a)
      : strip_count(ceil_div(a.queries.shape[3], kStrip)),
        per_strip(sizeof(Strip) / sizeof(float) + (a.q.shape[3] + a.v.shape[3]) * kStrip),
        weight_count(std::max(a.keys.shape[3], kCentroidsAtOnce) * kStrip),
        memory(strip_count * per_strip + weight_count + a.keys.shape[3]) {}

  Strip& strip(Index s) const { return *reinterpret_cast<Strip*>(memory.get() + s * per_strip); }
  Vec* weights() const { return reinterpret_cast<Vec*>(memory.get() + strip_count * per_strip); }
  float* positions() const { return memory.get() + strip_count * per_strip + weight_count; }
};

void load_queries(const Attention& a, Index head, Index block, Index count, float scale, const Workspace& work) {
  const Index dim = a.q.shape[3];
  float row[kMaxHeadSize];
  for (Index i = 0; i < count; ++i) prefetch_row(a.q, head, a.queries.at<std::int32_t>(head, block, i));
  for (Index s = 0; s * kStrip < count; ++s) {
    Strip& strip = work.strip(s);
    std::memset(static_cast<void*>(&strip), 0, work.per_strip * sizeof(float));
    strip.queries = reinterpret_cast<Vec*>(&strip + 1);
    strip.sums = strip.queries + dim * kVectors;
    // A finite start keeps -inf logits from turning into NaN.
    UNROLLED for (int j = 0; j < kVectors; ++j) strip.peak[j] = splat(-3e38f);
    for (Index lane = 0; lane < std::min<Index>(kStrip, count - s * kStrip); ++lane) {
      const Index token = a.queries.at<std::int32_t>(head, block, s * kStrip + lane);
      load_row(a.q, head, token, row);
      if (a.positions.data) strip.limit[lane / kLanes][lane % kLanes] = a.positions.at<float>(0, token);
      if (a.floors.data) strip.limit[lane / kLanes][lane % kLanes] = a.floors.at<float>(head, token) * kLog2E;
      float* column = reinterpret_cast<float*>(strip.queries) + lane;
      for (Index c = 0; c < dim; ++c) column[c * kStrip] = row[c] * (scale * kLog2E);
    }
  }
}

void store_results(const Attention& a, Index head, Index block, Index count, const Workspace& work) {
  float row[kMaxHeadSize];
  for (Index i = 0; i < count; ++i) {
    const Strip& strip = work.strip(i / kStrip);
    const Index lane = i % kStrip, token = a.queries.at<std::int32_t>(head, block, i);
    const float mass = strip.mass[lane / kLanes][lane % kLanes], inverse = mass == 0 ? 0 : 1 / mass;
    const float* column = reinterpret_cast<const float*>(strip.sums) + lane;
    for (Index c = 0; c < a.v.shape[3]; ++c) row[c] = column[c * kStrip] * inverse;
    store_row(a.out, head, token, row);
    a.lse.at<float>(head, token) = strip.peak[lane / kLanes][lane % kLanes] / kLog2E + std::log(mass);
  }
}

void absorb_tail(const Attention& a, const Packed& layout, const float* packed, Index head, Index block,
                 Index strips, const Workspace& work) {
  float bias[kCentroidsAtOnce];
  Upcoming nothing;
  for (Index first = 0; first < layout.centroids; first += kCentroidsAtOnce) {
    const Index count = std::min(kCentroidsAtOnce, layout.centroids - first);
    for (Index c = 0; c < count; ++c) bias[c] = a.tail_log_weights.at<float>(head, block, first + c) * kLog2E;
    for (Index s = 0; s < strips; ++s)
      absorb<kCentroids>(work.strip(s), layout, packed, layout.slots + first, count, bias, work.weights(), nothing, nothing);
  }
  for (Index s = 0; a.slope.data && s < strips; ++s) {
    Strip& strip = work.strip(s);
    multiply(
        Matrix{packed + layout.slope(0), layout.value_dim, layout.dim, 1, layout.value_step}, strip.queries,
        [&](Index, int) { return Vec{}; },
        [&](Index c, int j, Vec term) { strip.sums[c * kVectors + j] += term * (strip.tail_mass[j] / kLog2E); });
  }
  if (!a.offsets.data) return;
  float offsets[kMaxHeadSize];
  load_row(a.offsets, head, block, offsets);
  for (Index s = 0; s < strips; ++s)
    for (Index c = 0; c < layout.value_dim; ++c)
      UNROLLED for (int j = 0; j < kVectors; ++j)
        work.strip(s).sums[c * kVectors + j] += offsets[c] * work.strip(s).tail_mass[j];
}

void attend_block(const Attention& a, const Packed& layout, const float* packed, Index head, Index block,
                  float scale, const Workspace& work) {
  const Index count = filled_slots(a.queries, head, block), strips = ceil_div(count, kStrip);
  load_queries(a, head, block, count, scale, work);
  const bool* exact = &a.exact.at<bool>(head, block);
  const Index blocks = a.keys.shape[2], size = a.keys.shape[3];
  const auto absorb_block = a.positions.data ? absorb<kBanded> : a.floors.data ? absorb<kFloored> : absorb<kExact>;
  float* positions = work.positions();
  const auto first_exact_from = [&](Index j) {
    while (j < blocks && !exact[j * a.exact.stride[3]]) ++j;
    return j;
  };
  for (Index j = first_exact_from(0), next; j < blocks; j = next) {
    next = first_exact_from(j + 1);
    const Index keys = filled_slots(a.keys, head, j), from = next * size, to = std::min(next + 1, blocks) * size;
    Upcoming upcoming_keys{packed + layout.key(from), packed + layout.key(to)};
    Upcoming upcoming_values{packed + layout.value(from), packed + layout.value(to)};
    for (Index i = 0; a.positions.data && i < keys; ++i)
      positions[i] = a.positions.at<float>(0, a.keys.at<std::int32_t>(head, j, i));
    for (Index s = 0; keys && s < strips; ++s)
      absorb_block(work.strip(s), layout, packed, j * size, keys, positions, work.weights(), upcoming_keys, upcoming_values);
  }
  for (Index i = 0; i < count; ++i) prefetch_row(a.out, head, a.queries.at<std::int32_t>(head, block, i));
  absorb_tail(a, layout, packed, head, block, strips, work);
  store_results(a, head, block, count, work);
}

// (weight, row of the bitmap) for some heads. A heavy row started last would keep the others waiting.
inline std::vector<std::pair<Index, Index>> heaviest_first(const Array& exact, Index first_head, Index heads) {
  const Index blocks = exact.shape[2];
  std::vector<std::pair<Index, Index>> rows(heads * blocks);
  for (Index row = 0; row < heads * blocks; ++row) {
    const bool* pairs = &exact.at<bool>(first_head + row / blocks, row % blocks);
    Index count = 0;
    for (Index j = 0; j < exact.shape[3]; ++j) count += pairs[j * exact.stride[3]];
    rows[row] = {-count, row};
  }
  std::sort(rows.begin(), rows.end());
  return rows;
}

void attend(const Array* arrays, double scale, int threads) {
  const auto a = unpack<Attention>(arrays);
  const Packed layout(a);
  const Index query_blocks = a.queries.shape[2], key_blocks = a.keys.shape[2];
  // Pack only as many heads at once as stay in cache, so there is never a float32 copy of it all.
  const Index group = std::clamp<Index>((1 << 20) / layout.size(), 1, a.q.heads());
  const Buffer packed(group * layout.size());
  std::vector<Workspace> workspaces;
  for (int i = 0; i < threads; ++i) workspaces.emplace_back(a);

  for (Index first = 0; first < a.q.heads(); first += group) {
    const Index heads = std::min(group, a.q.heads() - first);
    parallel_for(heads * key_blocks, threads, [&](Index item, int) {
      const Index h = item / key_blocks;
      pack_block(a, layout, first + h, item % key_blocks, packed.get() + h * layout.size());
    });
    const auto order = heaviest_first(a.exact, first, heads);
    parallel_for(heads * query_blocks, threads, [&](Index place, int worker) {
      const Index item = order[place].second, h = item / query_blocks;
      attend_block(a, layout, packed.get() + h * layout.size(), first + h, item % query_blocks, scale,
                   workspaces[worker]);
    });
  }
}
