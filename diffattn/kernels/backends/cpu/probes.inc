// The steps of planning that multiply matrices; plan.py's Backend says what each one gives.

// Runs work(head, part, first block, end block, worker) for each of a head's `parts` runs of blocks.
template <class Work>
void for_each_part(const Array& blocks, Index parts, int threads, const Work& work) {
  parallel_for(blocks.heads() * parts, threads, [&](Index item, int worker) {
    const Multiplier multiplier;
    const Index part = item % parts, count = blocks.shape[2];
    work(item / parts, part, part * count / parts, (part + 1) * count / parts, worker);
  });
}

INLINE Vec* strip_at(float* strips, Index strip, Index rows) {
  return reinterpret_cast<Vec*>(strips) + strip * padded(rows) * kVectors;
}

// The next block is read next, and its rows lie anywhere.
INLINE void prefetch_next_block(const Array& x, Index head, const Array& blocks, Index block) {
  for (Index i = 0; block + 1 < blocks.shape[2] && i < blocks.shape[3]; ++i)
    prefetch_row(x, head, blocks.at<std::int32_t>(head, block + 1, i));
}

// Without a probe this is covariance, and reads k_means. With one it is tilted, and writes them.
struct Covarying {
  Array k, v, blocks, k_means, sums, probe, k_variances, v_means, v_variances, v_bounds;
};

// Sets `weights` to softmax(probe·k) over a block's keys.
OUTLINE void tilt(const float* probe, const float* keys, Index count, Index dim, float* weights) {
  float peak = -3e38f, total = 0;
  for (Index i = 0; i < count; ++i) peak = std::max(peak, weights[i] = dot(keys + i * dim, probe, dim));
  std::fill_n(weights + count, kLanes, 0.f);
  for (Index i = 0; i < count; i += kLanes) {
    Vec& some = *reinterpret_cast<Vec*>(weights + i);
    some = power_of_2((some - peak) * kLog2E);
  }
  for (Index i = 0; i < count; ++i) total += weights[i];
  for (Index i = 0; i < count; ++i) weights[i] /= total;
}

void covariance(const Array* arrays, double parts, int threads) {
  const auto a = unpack<Covarying>(arrays);
  const Index dim = a.k.shape[3], value_dim = a.v.shape[3], size = a.blocks.shape[3], strips = ceil_div(dim, kStrip);
  const Scratch all_keys(threads, size * dim + kOverhang), all_values(threads, size * value_dim + kOverhang),
      all_packed(threads, values_size(size, value_dim)), all_deviations(threads, padded(size) * kStrip),
      all_sums(threads, strips * padded(value_dim) * kStrip), all_weights(threads, size + kLanes);
  for_each_part(a.blocks, parts, threads, [&](Index head, Index part, Index first, Index end, int worker) {
    float *keys = all_keys[worker], *values = all_values[worker], *weights = all_weights[worker];
    Vec* deviations = strip_at(all_deviations[worker], 0, 0);
    float probe[kMaxHeadSize], mean[kMaxHeadSize] = {}, row[kMaxHeadSize], variance[kMaxHeadSize], bounds[kMaxHeadSize] = {};
    if (a.probe.data) load_row(a.probe, head, 0, probe);
    std::fill_n(all_sums[worker], strips * padded(value_dim) * kStrip, 0.f);
    for (Index block = first; block < end; ++block) {
      const Rows key_rows(a.k, head, a.blocks, block), value_rows(a.v, head, a.blocks, block);
      const Index count = key_rows.count;
      load_rows(key_rows, keys, dim), std::fill_n(keys + count * dim, kOverhang, 0.f);
      pack_values(value_rows, all_packed[worker]);
      if (a.probe.data) {
        tilt(probe, keys, count, dim, weights);
        weighted_moments(keys, count, dim, weights, mean, variance);
        store_row(a.k_means, head, block, mean), store_row(a.k_variances, head, block, variance);
        load_rows(value_rows, values, value_dim), std::fill_n(values + count * value_dim, kOverhang, 0.f);
        weighted_moments(values, count, value_dim, weights, row, variance);
        store_row(a.v_means, head, block, row);
        a.v_variances.at<float>(head, block) = std::accumulate(variance, variance + value_dim, 0.f);
        for (Index i = 0; i < count; ++i)
          for (Index c = 0; c < value_dim; ++c) bounds[c] = std::max(bounds[c], std::fabs(values[i * value_dim + c]));
      } else {
        load_row(a.k_means, head, block, mean);
      }
      // Channels of k lie across the lanes, and their deviations take the place of attention's weights.
      for (Index s = 0; s < strips; ++s) {
        for (Index i = 0; i < count; ++i)
          UNROLLED for (int j = 0; j < kVectors; ++j) {
            const Index c = s * kStrip + j * kLanes;
            deviations[i * kVectors + j] = as_factor((load(keys + i * dim + c) - load(mean + c)) * (a.probe.data ? weights[i] * count : 1));
          }
        pack_weights(deviations, count);
        Upcoming nothing;
        add_values(all_packed[worker], count, value_dim, deviations, strip_at(all_sums[worker], s, value_dim), nothing);
      }
    }
    if (a.probe.data) store_row(a.v_bounds, head, part, bounds);
    for (Index s = 0; s < strips; ++s)
      out_of_lanes(dim - s * kStrip, value_dim, strip_at(all_sums[worker], s, value_dim),
                   [&](Index lane, const float* sums) { store_row(a.sums, head, part * dim + s * kStrip + lane, sums); });
  });
}

// One thread's memory for meeting one head's probes with one key block after another.
class Prober {
 public:
  const Index strips;

  Prober(const Array& probes, const Array& k, const Array& v, const Array& blocks)
      : strips(ceil_div(probes.shape[2], kStrip)), probes_(probes), k_(k), v_(v), blocks_(blocks), dim_(k.shape[3]),
        queries_(strips * padded(dim_) * kStrip), keys_(keys_size(blocks.shape[3], dim_)),
        values_(values_size(blocks.shape[3], v.shape[3])), logits_(padded(blocks.shape[3]) * kStrip) {}

  void load_probes(Index head) {
    const Rows rows(probes_, head_ = head, 0, probes_.shape[2]);
    for (Index s = 0; s < strips; ++s) factor_ = pack_queries(rows.part(s * kStrip, kStrip), kLog2E, strip_at(queries_.get(), s, dim_));
  }

  void load_block(Index block) {
    count_ = filled_slots(blocks_, head_, block);
    pack_keys({k_, head_, blocks_, block}, keys_.get()), prefetch_next_block(k_, head_, blocks_, block);
    if (v_.data) pack_values({v_, head_, blocks_, block}, values_.get()), prefetch_next_block(v_, head_, blocks_, block);
  }

  // Computes a strip's logits in base 2, and gives the highest of each probe.
  void meet(Index strip, Vec* peaks) {
    Vec* logits = strip_at(logits_.get(), 0, 0);
    multiply_keys(keys_.get(), count_, dim_, strip_at(queries_.get(), strip, dim_), logits, nothing_);
    Vec highest[kVectors];
    UNROLLED for (int j = 0; j < kVectors; ++j) highest[j] = splat(-3e38f);
    const float factor = factor_;
    for (Index key = 0, count = count_; key < count; ++key)
      UNROLLED for (int j = 0; j < kVectors; ++j) {
        if (kInBfloat16) logits[key * kVectors + j] *= factor;
        highest[j] = larger(highest[j], logits[key * kVectors + j]);
      }
    std::copy_n(highest, kVectors, peaks);
  }

  // Turns the logits into weights, 2^(logit − shift), and gives their sums.
  void weigh(const Vec* shifts, Vec* masses) {
    Vec* logits = strip_at(logits_.get(), 0, 0);
    for (int j = 0; j < kVectors; ++j) {
      Vec mass = {}, shift = shifts[j];
      for (Index key = 0, count = count_; key < count; ++key)
        mass += logits[key * kVectors + j] = weight_of(logits[key * kVectors + j] - shift);
      masses[j] = mass;
    }
  }

  void add_weighted_values(Vec* sums) {
    Vec* weights = strip_at(logits_.get(), 0, 0);
    pack_weights(weights, count_);
    add_values(values_.get(), count_, v_.shape[3], weights, sums, nothing_);
  }

 private:
  const Array &probes_, &k_, &v_, &blocks_;
  Index dim_, head_ = 0, count_ = 0;
  float factor_ = 1;
  Buffer queries_, keys_, values_, logits_;
  Upcoming nothing_;
};

INLINE float lane_of(const Vec* strip, Index lane) { return strip[lane / kLanes][lane % kLanes]; }

// Without v this is probe_mass, and writes `table`. With v it is probe_values, and reads it.
// For probe_peak, `peaks` is written instead.
struct Probing {
  Array probes, k, v, blocks, table, sums, peaks;
};

void probe(const Array* arrays, double parts, int threads) {
  const auto a = unpack<Probing>(arrays);
  const Index probes = a.probes.shape[2], value_dim = a.v.shape[3];
  std::vector<Prober> probers;
  for (int i = 0; i < threads; ++i) probers.emplace_back(a.probes, a.k, a.v, a.blocks);
  const Index sums_size = probers[0].strips * padded(value_dim) * kStrip;
  const Scratch all_sums(threads, sums_size);
  for_each_part(a.blocks, parts, threads, [&](Index head, Index part, Index first, Index end, int worker) {
    Prober& prober = probers[worker];
    prober.load_probes(head), std::fill_n(all_sums[worker], sums_size, 0.f);
    const Array& table = a.table.data ? a.table : a.peaks;
    for (Index block = first; block < end; ++block) {
      prober.load_block(block);
      for (Index s = 0; s < prober.strips; ++s) {
        const Index lanes = std::min<Index>(kStrip, probes - s * kStrip), step = table.stride[2];
        float* column = &table.at<float>(head, s * kStrip, block);
        Vec peaks[kVectors], masses[kVectors];
        prober.meet(s, peaks);
        if (a.v.data) {
          Vec shifts[kVectors] = {};
          for (Index i = 0; i < lanes; ++i) shifts[i / kLanes][i % kLanes] = -column[i * step] * kLog2E;
          // Rounding in huge logits must not carry a weight above 1.
          UNROLLED for (int j = 0; j < kVectors; ++j) shifts[j] = larger(peaks[j], shifts[j]);
          prober.weigh(shifts, masses), prober.add_weighted_values(strip_at(all_sums[worker], s, value_dim));
          continue;
        }
        if (a.table.data) prober.weigh(peaks, masses);
        for (Index i = 0; i < lanes; ++i)
          column[i * step] = lane_of(peaks, i) / kLog2E + (a.table.data ? std::log(lane_of(masses, i)) : 0);
      }
    }
    for (Index s = 0; a.v.data && s < prober.strips; ++s)
      out_of_lanes(probes - s * kStrip, value_dim, strip_at(all_sums[worker], s, value_dim),
                   [&](Index lane, const float* row) { store_row(a.sums, head, part * probes + s * kStrip + lane, row); });
  });
}
