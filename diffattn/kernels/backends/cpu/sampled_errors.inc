// The error of sampled queries at each level of density; torch_backend.py has the formula.

// A softmax-weighted mean of vectors, built up one term at a time.
struct RunningMean {
  float peak = -3e38f, mass = 0, sums[kMaxHeadSize];
  Index dim;

  explicit RunningMean(Index dim) : dim(dim) { std::fill_n(sums, dim, 0.f); }

  OUTLINE void add(float logit, const float* __restrict vector) {
    if (logit == -INFINITY) return;
    const float ratio = std::exp(std::max(-std::fabs(logit - peak), -60.f));
    const float decay = logit > peak ? ratio : 1, weight = logit > peak ? 1 : ratio;
    peak = std::max(peak, logit), mass = mass * decay + weight;
    for (Index c = 0; c < dim; ++c) sums[c] = sums[c] * decay + weight * vector[c];
  }
  float log_mass() const { return peak + std::log(mass); }
  OUTLINE void mean(float* __restrict out) const {
    const float inverse = mass == 0 ? 0 : 1 / mass;
    for (Index c = 0; c < dim; ++c) out[c] = sums[c] * inverse;
  }
};

constexpr Index kLevels = 16;

// `rows` holds the probes and then the sampled queries, of which each probe has the same number.
struct Sampling {
  Array rows, k, v, blocks, k_means, v_means, slope, bounds, levels, errors, norms;
};

// Each row's log mass and mean value in each key block of one head.
struct BlockTable {
  Index blocks, value_dim;
  Buffer memory;

  explicit BlockTable(const Sampling& a)
      : blocks(a.blocks.shape[2]), value_dim(a.v.shape[3]), memory(a.rows.shape[2] * blocks * (value_dim + 1)) {}

  float* value(Index row, Index block) const { return memory.get() + (row * blocks + block) * (value_dim + 1); }
  float& mass(Index row, Index block) const { return value(row, block)[value_dim]; }
};

void tabulate_block(const Sampling& a, Index block, Prober& prober, const BlockTable& table) {
  prober.load_block(block);
  for (Index s = 0; s < prober.strips; ++s) {
    Vec peaks[kVectors], masses[kVectors], sums[kMaxHeadSize * kVectors];
    std::fill_n(sums, padded(table.value_dim) * kVectors, Vec{});
    prober.meet(s, peaks), prober.weigh(peaks, masses), prober.add_weighted_values(sums);
    out_of_lanes(a.rows.shape[2] - s * kStrip, table.value_dim, sums, [&](Index lane, const float* row) {
      const float mass = lane_of(masses, lane), inverse = mass == 0 ? 0 : 1 / mass;
      float* value = table.value(s * kStrip + lane, block);
      for (Index c = 0; c < table.value_dim; ++c) value[c] = row[c] * inverse;
      table.mass(s * kStrip + lane, block) = lane_of(peaks, lane) / kLog2E + std::log(mass);
    });
  }
}

void measure_probe(const Sampling& a, Index head, Index probe, const BlockTable& table) {
  const Index dim = a.k.shape[3], width = table.value_dim, probes = a.levels.shape[2], samples = a.errors.shape[2] / probes;
  const std::int32_t* levels = &a.levels.at<std::int32_t>(head, probe);
  const auto for_level = [&](Index level, const auto& use) {
    for (Index j = 0; j < table.blocks; ++j)
      if (levels[j] == level) use(j);
  };
  float mean_query[kMaxHeadSize], row[kMaxHeadSize], offsets[kLevels][kMaxHeadSize];
  load_row(a.rows, head, probe, mean_query);
  RunningMean missed(width);
  for (Index level = kLevels - 1; level >= 0; --level) {
    missed.mean(offsets[level]);
    for_level(level, [&](Index j) {
      const float *own = table.value(probe, j), *centroid = &a.v_means.at<float>(head, j);
      for (Index c = 0; c < width; ++c) row[c] = own[c] - centroid[c];
      missed.add(table.mass(probe, j), row);
    });
  }

  for (Index sample = probe * samples; sample < (probe + 1) * samples; ++sample) {
    float step[kMaxHeadSize], sloped[kMaxHeadSize] = {}, exact_means[kLevels][kMaxHeadSize], exact_masses[kLevels];
    load_row(a.rows, head, probes + sample, step);
    for (Index i = 0; i < dim; ++i) {
      const float factor = step[i] -= mean_query[i], *slope = &a.slope.at<float>(head, i);
      for (Index c = 0; c < width; ++c) sloped[c] += factor * slope[c];
    }
    RunningMean exact(width), tail(width);
    for (Index level = 0; level < kLevels; ++level) {
      for_level(level, [&](Index j) { exact.add(table.mass(probes + sample, j), table.value(probes + sample, j)); });
      exact.mean(exact_means[level]), exact_masses[level] = exact.log_mass();
    }
    const float *truth = exact_means[kLevels - 1], *bounds = &a.bounds.at<float>(head, 0);
    a.norms.at<float>(head, sample) = dot(truth, truth, width);
    for (Index level = kLevels - 1; level >= 0; --level) {
      const float share = tail.mass == 0 ? 0 : 1 / (1 + std::exp(exact_masses[level] - tail.log_mass()));
      tail.mean(row);
      for (Index c = 0; c < width; ++c) {
        const float out = (1 - share) * exact_means[level][c] + share * (row[c] + offsets[level][c] + sloped[c]);
        row[c] = std::min(std::max(out, -bounds[c]), bounds[c]) - truth[c];
      }
      a.errors.at<float>(head, sample, level) = dot(row, row, width);
      for_level(level, [&](Index j) {
        tail.add(table.mass(probe, j) + dot(step, &a.k_means.at<float>(head, j), dim), &a.v_means.at<float>(head, j));
      });
    }
  }
}

void sampled_errors(const Array* arrays, double, int threads) {
  const auto a = unpack<Sampling>(arrays);
  const BlockTable table(a);
  std::vector<Prober> probers;
  for (int i = 0; i < threads; ++i) probers.emplace_back(a.rows, a.k, a.v, a.blocks);
  const Index parts = std::min<Index>(table.blocks, 2 * threads);
  for (Index head = 0; head < a.k.heads(); ++head) {
    parallel_for(parts, threads, [&](Index part, int worker) {
      const Multiplier multiplier;
      probers[worker].load_probes(head);
      for (Index block = part * table.blocks / parts; block < (part + 1) * table.blocks / parts; ++block)
        tabulate_block(a, block, probers[worker], table);
    });
    parallel_for(a.levels.shape[2], threads, [&](Index probe, int) { measure_probe(a, head, probe, table); });
  }
}
