// Executes a Plan (plan.py): exact blocks and tail centroids in one online softmax.
//
// Queries are held transposed, one per lane. Softmax then needs no operation across lanes.

constexpr Index kCentroidsAtOnce = 64;
constexpr float kHeadroom = 8;  // how far a logit may pass the running peak before sums are rescaled

struct Attention {
  Array q, k, v, queries, keys, exact, tail_keys, tail_values, tail_log_weights, slope, offsets, bounds, positions, floors,
      out, lse;
};

// Where one head's packed blocks lie. After its own come blocks of centroids, and then the slope.
struct Packed {
  Index dim, value_dim, slots, blocks, centroids;

  explicit Packed(const Attention& a)
      : dim(a.k.shape[3]), value_dim(a.v.shape[3]), slots(a.keys.shape[3]), blocks(a.keys.shape[2]), centroids(a.tail_keys.shape[2]) {}

  Index all_blocks() const { return blocks + ceil_div(centroids, kCentroidsAtOnce); }
  Index size_of(Index count) const { return keys_size(count, dim) + values_size(count, value_dim); }
  Index keys(Index block) const {
    return std::min(block, blocks) * size_of(slots) + std::max<Index>(block - blocks, 0) * size_of(kCentroidsAtOnce);
  }
  Index values(Index block) const { return keys(block) + keys_size(block < blocks ? slots : kCentroidsAtOnce, dim); }
  Index slope() const { return keys(all_blocks()); }
  Index size() const { return round_up(slope() + values_size(dim, value_dim), 16); }
};

// The running softmax of one strip of queries, in base 2.
struct Strip {
  Vec peak[kVectors], mass[kVectors], tail_mass[kVectors];
  Vec limit[kVectors];  // under a filter, each query's position or floor
  Vec *queries, *sums;  // [dim][kVectors] and [value dim][kVectors]
  float factor;         // from a product with these queries to a logit
};

// Where a peak has been outgrown, moves it up and rescales what was summed under it.
INLINE void raise_peaks(Strip& strip, const Vec* highest, Index value_dim) {
  for (int j = 0; j < kVectors; ++j) {
    const auto is_outgrown = highest[j] > strip.peak[j] + kHeadroom;
    std::uint64_t words[kLanes / 2], any = 0;
    std::memcpy(words, &is_outgrown, sizeof words);
    UNROLLED for (int i = 0; i < kLanes / 2; ++i) any |= words[i];
    if (!any) continue;
    const Vec peak = is_outgrown ? highest[j] : strip.peak[j], decay = power_of_2(strip.peak[j] - peak);
    strip.peak[j] = peak, strip.mass[j] *= decay, strip.tail_mass[j] *= decay;
    Vec* sums = strip.sums + j;
    for (Index c = 0; c < value_dim; ++c) sums[c * kVectors] *= decay;
  }
}

enum Keys { kExact, kCentroids, kBanded, kFloored };

// Adds a block of `count` keys to the strip. `numbers` are biases for centroids, and positions for a band.
template <Keys Kind>
void absorb(Strip& strip, const Packed& layout, const float* packed, Index block, Index count, const float* numbers,
            Vec* weights, Upcoming& upcoming) {
  multiply_keys(packed + layout.keys(block), count, layout.dim, strip.queries, weights, upcoming);
  const float factor = strip.factor;
  Vec peak[kVectors], added[kVectors] = {}, lost[kVectors] = {};
  UNROLLED for (int j = 0; j < kVectors; ++j) peak[j] = strip.peak[j];
  for (Index key = 0; key < count; ++key)
    UNROLLED for (int j = 0; j < kVectors; ++j) {
      Vec& logit = weights[key * kVectors + j];
      if (kInBfloat16) logit *= factor;
      if (Kind == kCentroids) logit += numbers[key];
      if (Kind == kBanded) {
        const Vec distance = strip.limit[j] - numbers[key];
        logit = distance * distance > 1 ? splat(-INFINITY) : logit;
      }
      peak[j] = larger(peak[j], logit);
    }
  raise_peaks(strip, peak, layout.value_dim);
  UNROLLED for (int j = 0; j < kVectors; ++j) peak[j] = strip.peak[j];
  for (Index key = 0; key < count; ++key)
    UNROLLED for (int j = 0; j < kVectors; ++j) {
      Vec& weight = weights[key * kVectors + j];
      const auto is_low = weight < strip.limit[j];
      added[j] += weight = weight_of(weight - peak[j]);
      if (Kind == kFloored) lost[j] += is_low ? weight : Vec{}, weight = is_low ? Vec{} : weight;
    }
  UNROLLED for (int j = 0; j < kVectors; ++j) {
    strip.mass[j] += added[j];
    strip.tail_mass[j] += Kind == kCentroids ? added[j] : lost[j];
  }
  pack_weights(weights, count);
  add_values(packed + layout.values(block), count, layout.value_dim, weights, strip.sums, upcoming);
}

void pack_block(const Attention& a, const Packed& layout, Index head, Index block, float* packed) {
  const auto rows = [&](const Array& tokens, const Array& centroids) {
    if (block < layout.blocks) return Rows(tokens, head, a.keys, block);
    return Rows(centroids, head, 0, layout.centroids).part((block - layout.blocks) * kCentroidsAtOnce, kCentroidsAtOnce);
  };
  pack_keys(rows(a.k, a.tail_keys), packed + layout.keys(block));
  pack_values(rows(a.v, a.tail_values), packed + layout.values(block));
  if (block == 0 && a.slope.data) pack_values({a.slope, head, 0, layout.dim}, packed + layout.slope());
}

// One thread's memory for one query block.
struct Workspace {
  Index strip_count, per_strip, weight_count;
  Buffer memory;

  explicit Workspace(const Attention& a)
      : strip_count(ceil_div(a.queries.shape[3], kStrip)),
        per_strip(sizeof(Strip) / sizeof(float) + (padded(a.q.shape[3]) + padded(a.v.shape[3])) * kStrip),
        weight_count(padded(std::max({a.keys.shape[3], kCentroidsAtOnce, a.v.shape[3]})) * kStrip),
        memory(strip_count * per_strip + weight_count + a.keys.shape[3]) {}

  Strip& strip(Index s) const { return *reinterpret_cast<Strip*>(memory.get() + s * per_strip); }
  Vec* weights() const { return reinterpret_cast<Vec*>(memory.get() + strip_count * per_strip); }
  float* positions() const { return memory.get() + strip_count * per_strip + weight_count; }
};

void begin_strip(const Attention& a, const Rows& queries, float scale, Strip& strip) {
  strip = Strip{};
  strip.queries = reinterpret_cast<Vec*>(&strip + 1);
  strip.sums = strip.queries + padded(a.q.shape[3]) * kVectors;
  strip.factor = pack_queries(queries, scale * kLog2E, strip.queries);
  std::fill_n(strip.sums, padded(a.v.shape[3]) * kVectors, Vec{});
  // A finite start keeps -inf logits from turning into NaN.
  UNROLLED for (int j = 0; j < kVectors; ++j) strip.peak[j] = splat(-3e38f);
  for (Index lane = 0; lane < queries.count; ++lane) {
    if (a.positions.data) strip.limit[lane / kLanes][lane % kLanes] = a.positions.at<float>(0, queries[lane]);
    if (a.floors.data) strip.limit[lane / kLanes][lane % kLanes] = a.floors.at<float>(queries.head, queries[lane]) * kLog2E;
  }
}

// Adds what the slope and the offsets give the tail, normalises, and stores.
void finish_strip(const Attention& a, const Packed& layout, const float* packed, const Rows& queries, Index block,
                  Strip& strip, Vec* terms) {
  const Index head = queries.head, width = layout.value_dim;
  float offsets[kMaxHeadSize] = {}, bounds[kMaxHeadSize];
  std::fill_n(bounds, width, INFINITY), std::fill_n(terms, padded(width) * kVectors, Vec{});
  if (a.offsets.data) load_row(a.offsets, head, block, offsets);
  if (a.bounds.data) load_row(a.bounds, head, 0, bounds);
  Upcoming nothing;
  if (a.slope.data) add_values(packed + layout.slope(), layout.dim, width, strip.queries, terms, nothing);
  for (int j = 0; j < kVectors; ++j) {
    const Vec inverse = strip.mass[j] == 0 ? Vec{} : 1 / strip.mass[j], tail_mass = strip.tail_mass[j];
    for (Index c = 0; c < width; ++c) {
      Vec& x = terms[c * kVectors + j];
      x = (strip.sums[c * kVectors + j] + tail_mass * (x * (strip.factor / kLog2E) + offsets[c])) * inverse;
      x = x > bounds[c] ? splat(bounds[c]) : x < -bounds[c] ? splat(-bounds[c]) : x;
    }
  }
  out_of_lanes(queries.count, width, terms, [&](Index lane, const float* row) {
    store_row(a.out, head, queries[lane], row);
    const Index j = lane / kLanes, i = lane % kLanes;
    a.lse.at<float>(head, queries[lane]) = strip.peak[j][i] / kLog2E + std::log(strip.mass[j][i]);
  });
}

void attend_block(const Attention& a, const Packed& layout, const float* packed, Index head, Index block,
                  float scale, const Workspace& work) {
  const Multiplier multiplier;
  const Rows queries(a.q, head, a.queries, block);
  const Index strips = ceil_div(queries.count, kStrip);
  for (Index i = 0; i < queries.count; ++i) prefetch_row(a.q, head, queries[i]);
  for (Index s = 0; s < strips; ++s) begin_strip(a, queries.part(s * kStrip, kStrip), scale, work.strip(s));

  const bool* exact = &a.exact.at<bool>(head, block);
  const auto absorb_block = a.positions.data ? absorb<kBanded> : a.floors.data ? absorb<kFloored> : absorb<kExact>;
  float* positions = work.positions();
  const auto first_exact_from = [&](Index j) {
    while (j < layout.blocks && !exact[j * a.exact.stride[3]]) ++j;
    return j;
  };
  const auto upcoming_block = [&](Index j) {
    return Upcoming{packed + layout.keys(j), packed + layout.keys(std::min(j + 1, layout.all_blocks()))};
  };
  for (Index j = first_exact_from(0), next; j < layout.blocks; j = next) {
    Upcoming upcoming = upcoming_block(next = first_exact_from(j + 1));
    const Rows keys(a.k, head, a.keys, j);
    for (Index i = 0; a.positions.data && i < keys.count; ++i) positions[i] = a.positions.at<float>(0, keys[i]);
    for (Index s = 0; keys.count && s < strips; ++s)
      absorb_block(work.strip(s), layout, packed, j, keys.count, positions, work.weights(), upcoming);
  }

  for (Index i = 0; i < queries.count; ++i) prefetch_row(a.out, head, queries[i]);
  for (Index j = layout.blocks, first = 0; j < layout.all_blocks(); ++j, first += kCentroidsAtOnce) {
    Upcoming upcoming = upcoming_block(j + 1);
    const Index count = std::min(kCentroidsAtOnce, layout.centroids - first);
    float bias[kCentroidsAtOnce];
    for (Index c = 0; c < count; ++c) bias[c] = a.tail_log_weights.at<float>(head, block, first + c) * kLog2E;
    for (Index s = 0; s < strips; ++s) absorb<kCentroids>(work.strip(s), layout, packed, j, count, bias, work.weights(), upcoming);
  }
  for (Index s = 0; s < strips; ++s)
    finish_strip(a, layout, packed, queries.part(s * kStrip, kStrip), block, work.strip(s), work.weights());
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
  const Index query_blocks = a.queries.shape[2], key_blocks = layout.all_blocks();
  // Pack only as many heads at once as stay in cache, so there is never a copy of it all.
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
