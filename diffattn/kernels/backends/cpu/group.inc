// Grouping tokens by content. token_grouping.py explains the algorithm and holds the same constants.

constexpr Index kAxisSamples = 32, kJitter = 19;
constexpr int kPowerIterations = 2;

struct Grouping {
  Array x, metric, order, wanted;
};

// axis = metric · direction, scaled so that its largest element is 1. The metric is symmetric.
INLINE void in_metric(const float* metric, const float* direction, Index dim, float* axis) {
  sum_rows(metric, dim, dim, axis, [&](Vec x, Index i, Index) { return x * direction[i]; });
  float largest = 1e-30f;
  for (Index c = 0; c < dim; ++c) largest = std::max(largest, std::fabs(axis[c]));
  for (Index c = 0; c < dim; ++c) axis[c] /= largest;
}

void main_axis(const Grouping& g, Index head, const std::int32_t* tokens, Index count, float* axis) {
  const Index dim = g.x.shape[3];
  float samples[kAxisSamples * kMaxHeadSize + kOverhang], mean[kMaxHeadSize], direction[kMaxHeadSize];
  std::fill_n(samples + kAxisSamples * dim, kOverhang, 0.f);
  for (Index n = 0; n < kAxisSamples; ++n) {
    const Index slot = (kAxisSamples * n + n * kJitter % kAxisSamples) * count / (kAxisSamples * kAxisSamples);
    if (tokens[slot] < 0) std::fill_n(samples + n * dim, dim, 0.f);
    else load_row(g.x, head, tokens[slot], samples + n * dim);
  }
  sum_rows(samples, kAxisSamples, dim, mean, [&](Vec x, Index, Index) { return x * (1.f / kAxisSamples); });
  for (Index n = 0; n < kAxisSamples; ++n)
    for (Index c = 0; c < dim; ++c) samples[n * dim + c] -= mean[c];
  sum_rows(samples, kAxisSamples / 2, dim, direction, [&](Vec x, Index, Index) { return x; });
  const float* metric = &g.metric.at<float>(head, 0);
  in_metric(metric, direction, dim, axis);
  for (int i = 0; i < kPowerIterations; ++i) {
    float heights[kAxisSamples];
    for (Index n = 0; n < kAxisSamples; ++n) heights[n] = dot(samples + n * dim, axis, dim);
    sum_rows(samples, kAxisSamples, dim, direction, [&](Vec x, Index n, Index) { return x * heights[n]; });
    in_metric(metric, direction, dim, axis);
  }
}

// An integer that sorts by height and then by slot.
INLINE std::uint64_t sort_key(float height, Index slot) {
  const auto bits = same_bits<std::uint32_t>(height == height ? height + 0.f : 0.f);
  return std::uint64_t(bits ^ (bits >> 31 ? 0xffffffff : 0x80000000)) << 32 | slot;
}

// The key of the given rank. Quickselect without branches, which the data would make unpredictable.
inline std::uint64_t select(std::uint64_t* keys, Index count, Index rank) {
  for (int round = 0; count > 8 && round < 48; ++round) {
    const std::uint64_t a = keys[0], b = keys[count / 2], c = keys[count - 1];
    const std::uint64_t pivot = std::max(std::min(a, b), std::min(std::max(a, b), c));
    Index below = 0;
    for (Index i = 0; i < count; ++i) {
      const std::uint64_t key = keys[i];
      keys[i] = keys[below];
      keys[below] = key;
      below += key < pivot;
    }
    if (rank < below) count = below;
    else keys += below, count -= below, rank -= below;
  }
  std::nth_element(keys, keys + rank, keys + count);
  return keys[rank];
}

// A run of one head's slots.
struct Part {
  Index head, first, count;

  Part left(Index block_size) const { return {head, first, ceil_div(count, block_size) / 2 * block_size}; }
  Part right(Index block_size) const {
    const Index skipped = left(block_size).count;
    return {head, first + skipped, count - skipped};
  }
};

// `work` has room for two keys per slot of the whole array.
void halve(const Grouping& g, Part part, Index block_size, std::uint64_t* work) {
  std::int32_t* tokens = &g.order.at<std::int32_t>(part.head, part.first);
  std::uint64_t *keys = work + 2 * (part.head * g.order.shape[2] + part.first), *copy = keys + part.count;
  float axis[kMaxHeadSize], spare[kMaxHeadSize];
  main_axis(g, part.head, tokens, part.count, axis);
  const Array x = g.x;  // a copy cannot alias the keys, so its fields stay in registers
  for (Index i = 0; i < part.count; ++i) {
    if (i + 8 < part.count) prefetch_row(x, part.head, tokens[i + 8]);
    copy[i] = keys[i] = sort_key(dot(view_row(x, part.head, tokens[i], spare), axis, x.shape[3]), i);
  }
  Index left = 0, right = part.left(block_size).count;
  const std::uint64_t boundary = select(copy, part.count, right);
  std::copy_n(tokens, part.count, copy);
  for (Index i = 0; i < part.count; ++i) {
    const Index goes_left = keys[i] < boundary;
    tokens[right + (left - right) * goes_left] = copy[i];
    left += goes_left, right += 1 - goes_left;
  }
}

void halve_to_the_end(const Grouping& g, Part part, Index block_size, std::uint64_t* work) {
  if (part.count <= block_size) return;
  halve(g, part, block_size, work);
  halve_to_the_end(g, part.left(block_size), block_size, work);
  halve_to_the_end(g, part.right(block_size), block_size, work);
}

void group(const Array* arrays, double number, int threads) {
  const auto g = unpack<Grouping>(arrays);
  const Index block_size = number, tokens = g.order.shape[2];
  const std::unique_ptr<std::uint64_t[]> work(new std::uint64_t[2 * g.x.heads() * tokens]);
  std::vector<Part> parts;
  for (Index head = 0; head < g.x.heads(); ++head)
    if (g.wanted.at<bool>(head, 0)) parts.push_back({head, 0, tokens});
  // Level by level until the threads have even shares; then depth first, which stays in cache.
  // The first part is the smallest in blocks.
  while (parts.size() % threads && Index(parts.size()) < 8 * threads && parts[0].count > block_size) {
    parallel_for(parts.size(), threads, [&](Index i, int) { halve(g, parts[i], block_size, work.get()); });
    std::vector<Part> halves;
    for (const Part& part : parts) halves.insert(halves.end(), {part.left(block_size), part.right(block_size)});
    parts.swap(halves);
  }
  parallel_for(parts.size(), threads, [&](Index i, int) { halve_to_the_end(g, parts[i], block_size, work.get()); });
}
