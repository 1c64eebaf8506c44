// The statistics of blocks that planning needs; plan.py's Backend says what each one is.

// Copies a block's rows to `rows`, `step` floats apart, and returns how many there are.
inline Index load_block(const Array& x, const Array& blocks, Index head, Index block, float* rows, Index step) {
  const Index count = filled_slots(blocks, head, block);
  for (Index i = 0; i < count; ++i) {
    // The next block is read next, and its rows lie anywhere.
    if (block + 1 < blocks.shape[2]) prefetch_row(x, head, blocks.at<std::int32_t>(head, block + 1, i));
    load_row(x, head, blocks.at<std::int32_t>(head, block, i), rows + i * step);
  }
  return count;
}

void moments(const Array* arrays, double, int threads) {
  struct Arguments {
    Array x, blocks, means, variances;
  };
  const auto a = unpack<Arguments>(arrays);
  const Index dim = a.x.shape[3], blocks = a.blocks.shape[2];
  const Scratch scratch(threads, a.blocks.shape[3] * dim + kOverhang);
  parallel_for(a.x.heads() * blocks, threads, [&](Index item, int worker) {
    const Index head = item / blocks, block = item % blocks;
    float *rows = scratch[worker], mean[kMaxHeadSize], variance[kMaxHeadSize];
    const Index count = load_block(a.x, a.blocks, head, block, rows, dim);
    const float share = 1.f / std::max<Index>(count, 1);
    std::fill_n(rows + count * dim, kOverhang, 0.f);
    sum_rows(rows, count, dim, mean, [&](Vec x, Index, Index) { return x * share; });
    sum_rows(rows, count, dim, variance, [&](Vec x, Index, Index c) {
      const Vec deviation = x - load(mean + c);
      return deviation * share * deviation;
    });
    store_row(a.means, head, block, mean);
    store_row(a.variances, head, block, variance);
  });
}

// Runs work(head, part, first block, end block, worker) for each of a head's `parts` runs of blocks.
template <class Work>
void for_each_part(const Array& blocks, Index parts, int threads, const Work& work) {
  parallel_for(blocks.heads() * parts, threads, [&](Index item, int worker) {
    const Index part = item % parts, count = blocks.shape[2];
    work(item / parts, part, part * count / parts, (part + 1) * count / parts, worker);
  });
}

// Where element (row, lane) lies in an array of strips that each have `rows` rows.
constexpr Index in_strips(Index rows, Index row, Index lane) {
  return (lane / kStrip * rows + row) * kStrip + lane % kStrip;
}

// Without a probe this is covariance, and reads k_means. With one it is tilted, and writes them.
struct Covarying {
  Array k, v, blocks, k_means, sums, probe, k_variances, v_means;
};

// Sets `weights` to softmax(probe·k) over a block's keys, and `mean` to their weighted mean.
INLINE void tilt(const float* probe, const float* keys, Index count, Index dim, Index step, float* weights, float* mean) {
  float peak = -3e38f, total = 0;
  for (Index i = 0; i < count; ++i) peak = std::max(peak, weights[i] = dot(keys + i * step, probe, dim));
  for (Index i = 0; i < count; ++i) total += weights[i] = std::exp(std::max(weights[i] - peak, -60.f));
  std::fill_n(mean, dim, 0.f);
  for (Index i = 0; i < count; ++i) {
    const float weight = weights[i] /= total;
    for (Index c = 0; c < dim; ++c) mean[c] += weight * keys[i * step + c];
  }
}

void covariance(const Array* arrays, double parts, int threads) {
  const auto a = unpack<Covarying>(arrays);
  const Index dim = a.k.shape[3], value_dim = a.v.shape[3], size = a.blocks.shape[3];
  const Index strips = ceil_div(value_dim, kStrip), step = column_step(dim);
  const Scratch all_keys(threads, size * step), all_values(threads, strips * size * kStrip),
      all_sums(threads, strips * dim * kStrip), all_weights(threads, size);
  for_each_part(a.blocks, parts, threads, [&](Index head, Index part, Index first, Index end, int worker) {
    float *keys = all_keys[worker], *values = all_values[worker], *sums = all_sums[worker], *weights = all_weights[worker];
    float probe[kMaxHeadSize], mean[kMaxHeadSize], row[kMaxHeadSize] = {};
    if (a.probe.data) load_row(a.probe, head, 0, probe);
    std::fill_n(sums, strips * dim * kStrip, 0.f);
    for (Index block = first; block < end; ++block) {
      const Index count = load_block(a.k, a.blocks, head, block, keys, step);
      float variance[kMaxHeadSize] = {}, value_mean[kMaxHeadSize] = {};
      if (a.probe.data) tilt(probe, keys, count, dim, step, weights, mean);
      else load_row(a.k_means, head, block, mean);
      for (Index i = 0; i < count; ++i) {
        float* key = keys + i * step;
        for (Index c = 0; c < dim; ++c) key[c] -= mean[c];
        if (i + 8 < count) prefetch_row(a.v, head, a.blocks.at<std::int32_t>(head, block, i + 8));
        load_row(a.v, head, a.blocks.at<std::int32_t>(head, block, i), row);
        for (Index c = 0; c < value_dim; c += kStrip) std::copy_n(row + c, kStrip, values + in_strips(size, i, c));
        if (!a.probe.data) continue;
        const float weight = weights[i];
        for (Index c = 0; c < dim; ++c) variance[c] += weight * key[c] * key[c], key[c] *= weight * count;
        for (Index c = 0; c < value_dim; ++c) value_mean[c] += weight * row[c];
      }
      if (a.probe.data) {
        store_row(a.k_means, head, block, mean), store_row(a.k_variances, head, block, variance);
        store_row(a.v_means, head, block, value_mean);
      }
      for (Index s = 0; s < strips; ++s) {
        Vec* strip_sums = reinterpret_cast<Vec*>(sums) + s * dim * kVectors;
        add_product(Matrix{keys, dim, count, 1, step}, reinterpret_cast<Vec*>(values) + s * size * kVectors, strip_sums);
      }
    }
    for (Index c = 0; c < dim; ++c) {
      for (Index lane = 0; lane < value_dim; ++lane) row[lane] = sums[in_strips(dim, c, lane)];
      store_row(a.sums, head, part * dim + c, row);
    }
  });
}

// Without v this is probe_mass, and writes `table`. With v it is probe_values, and reads it.
// For probe_peak, `peaks` is written instead.
struct Probing {
  Array probes, k, v, blocks, table, sums, peaks;
};

INLINE void store_mass(const Probing& a, Index head, Index block, Index first_probe, Index count, const Vec* logits) {
  for (int j = 0; j < kVectors; ++j) {
    Vec peak = splat(-3e38f), mass = {};
    for (Index key = 0; key < count; ++key) peak = larger(peak, logits[key * kVectors + j]);
    for (Index key = 0; a.table.data && key < count; ++key) mass += exp2_negative(logits[key * kVectors + j] - peak);
    for (Index lane = 0, i = first_probe + j * kLanes; lane < kLanes && i < a.probes.shape[2]; ++lane, ++i)
      if (a.table.data) a.table.at<float>(head, i, block) = peak[lane] / kLog2E + std::log(mass[lane]);
      else a.peaks.at<float>(head, i, block) = peak[lane] / kLog2E;
  }
}

INLINE void apply_shifts(const Probing& a, Index head, Index block, Index first_probe, Index count, Vec* logits) {
  for (int j = 0; j < kVectors; ++j) {
    Vec shift = splat(-INFINITY);
    for (Index lane = 0, i = first_probe + j * kLanes; lane < kLanes && i < a.probes.shape[2]; ++lane, ++i)
      shift[lane] = a.table.at<float>(head, i, block) * kLog2E;
    for (Index key = 0; key < count; ++key) {
      // Rounding in huge logits must not carry a term above 1.
      const Vec exponent = logits[key * kVectors + j] + shift;
      logits[key * kVectors + j] = exp2_negative(exponent > 0 ? Vec{} : exponent);
    }
  }
}

void probe(const Array* arrays, double parts, int threads) {
  const auto a = unpack<Probing>(arrays);
  const Index probes = a.probes.shape[2], dim = a.k.shape[3], value_dim = a.v.shape[3], size = a.blocks.shape[3];
  const Index strips = ceil_div(probes, kStrip), step = column_step(value_dim);
  const Scratch all_queries(threads, strips * dim * kStrip), all_sums(threads, strips * value_dim * kStrip),
      all_keys(threads, size * dim), all_values(threads, size * step), all_logits(threads, size * kStrip);
  for_each_part(a.blocks, parts, threads, [&](Index head, Index part, Index first, Index end, int worker) {
    float *queries = all_queries[worker], *sums = all_sums[worker], row[kMaxHeadSize];
    float *keys = all_keys[worker], *values = all_values[worker];
    Vec* logits = reinterpret_cast<Vec*>(all_logits[worker]);
    std::fill_n(queries, strips * dim * kStrip, 0.f), std::fill_n(sums, strips * value_dim * kStrip, 0.f);
    for (Index i = 0; i < probes; ++i) {
      load_row(a.probes, head, i, row);
      for (Index c = 0; c < dim; ++c) queries[in_strips(dim, c, i)] = row[c] * kLog2E;
    }
    for (Index block = first; block < end; ++block) {
      const Index count = load_block(a.k, a.blocks, head, block, keys, dim);
      if (a.v.data) load_block(a.v, a.blocks, head, block, values, step);
      for (Index s = 0; s < strips; ++s) {
        multiply(
            Matrix{keys, count, dim, dim, 1}, reinterpret_cast<Vec*>(queries) + s * dim * kVectors,
            [&](Index, int) { return Vec{}; }, [&](Index key, int j, Vec logit) { logits[key * kVectors + j] = logit; });
        if (!a.v.data) {
          store_mass(a, head, block, s * kStrip, count, logits);
          continue;
        }
        apply_shifts(a, head, block, s * kStrip, count, logits);
        Vec* strip_sums = reinterpret_cast<Vec*>(sums) + s * value_dim * kVectors;
        add_product(Matrix{values, value_dim, count, 1, step}, logits, strip_sums);
      }
    }
    for (Index i = 0; a.v.data && i < probes; ++i) {
      for (Index c = 0; c < value_dim; ++c) row[c] = sums[in_strips(value_dim, c, i)];
      store_row(a.sums, head, part * probes + i, row);
    }
  });
}

// Of equal scores the first win, and NaN counts as the lowest.
void best(const Array* arrays, double count, int threads) {
  const Array &scores = arrays[0], &chosen = arrays[1];
  const Index size = scores.shape[3], rows = scores.shape[2];
  const Scratch copies(std::min<Index>(threads, rows), size);
  const auto ranked = [](float score) { return score == score ? score : -INFINITY; };
  parallel_for(rows, std::min<Index>(threads, rows), [&](Index row, int worker) {
    const float* own = &scores.at<float>(0, row);
    float *copy = copies[worker], *last = copy + Index(count) - 1;
    std::transform(own, own + size, copy, ranked);
    std::nth_element(copy, last, copy + size, std::greater<float>());
    Index ties = 1 + std::count(copy, last, *last);
    bool* marks = &chosen.at<bool>(0, row);
    for (Index i = 0; i < size; ++i) marks[i] = ranked(own[i]) > *last || (ranked(own[i]) == *last && ties-- > 0);
  });
}
