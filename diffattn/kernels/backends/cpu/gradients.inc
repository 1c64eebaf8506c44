// The backward pass of block-sparse attention; plan.py's Backend gives the formulas.
//
// One side's block lies across the lanes and walks over the other side's blocks, so each gradient
// is written once. Each side has a first tensor, for the logits, and a second: (q, do) or (k, v).

struct PullBack {
  Array own_first, own_second, other_first, other_second, own, other, exact, lse, delta, first_gradient,
      second_gradient;
};

void load_transposed(const Rows& rows, float* strips) {
  const Index dim = rows.x.shape[3];
  for (Index first = 0; first < rows.count; first += kStrip)
    pack_queries(rows.part(first, kStrip), 1, reinterpret_cast<Vec*>(strips + first * padded(dim)));
}

void store_transposed(const Rows& rows, const float* strips) {
  const Index dim = rows.x.shape[3];
  for (Index first = 0; first < rows.count; first += kStrip)
    out_of_lanes(rows.count - first, dim, reinterpret_cast<const Vec*>(strips + first * padded(dim)),
                 [&](Index lane, const float* row) { store_row(rows.x, rows.head, rows[first + lane], row); });
}

template <bool OwnsKeys>
void pull_back_side(const PullBack& a, float scale, int threads) {
  const Index dim = a.own_first.shape[3], value_dim = a.own_second.shape[3], size = a.other.shape[3];
  const Index blocks = a.own.shape[2], lanes = ceil_div(a.own.shape[3], kStrip) * kStrip;
  const Index step = column_step(dim), value_step = column_step(value_dim), rows = std::max(lanes, size);
  const Scratch own_firsts(threads, lanes * padded(dim)), own_seconds(threads, lanes * padded(value_dim)),
      first_sums(threads, lanes * padded(dim)), second_sums(threads, lanes * padded(value_dim)),
      other_firsts(threads, size * step),
      other_seconds(threads, size * value_step), all_shares(threads, size * kStrip),
      all_slopes(threads, size * kStrip), lses(threads, rows), deltas(threads, rows);
  parallel_for(a.own.heads() * blocks, threads, [&](Index item, int worker) {
    const Index head = item / blocks, block = item % blocks, count = filled_slots(a.own, head, block);
    float *firsts = other_firsts[worker], *seconds = other_seconds[worker], *lse = lses[worker], *delta = deltas[worker];
    Vec *shares = reinterpret_cast<Vec*>(all_shares[worker]), *slopes = reinterpret_cast<Vec*>(all_slopes[worker]);
    const auto load_queries = [&](const Array& queries, Index number, Index filled) {
      std::fill_n(lse, rows, INFINITY), std::fill_n(delta, rows, 0.f);
      for (Index i = 0; i < filled; ++i) {
        const Index token = queries.at<std::int32_t>(head, number, i);
        lse[i] = a.lse.at<float>(head, token), delta[i] = a.delta.at<float>(head, token);
      }
    };
    load_transposed({a.own_first, head, a.own, block}, own_firsts[worker]);
    load_transposed({a.own_second, head, a.own, block}, own_seconds[worker]);
    std::fill_n(first_sums[worker], lanes * padded(dim), 0.f), std::fill_n(second_sums[worker], lanes * padded(value_dim), 0.f);
    if (!OwnsKeys) load_queries(a.own, block, count);

    for (Index other = 0; other < a.other.shape[2]; ++other) {
      if (!a.exact.at<bool>(head, block, other)) continue;
      const Index filled = filled_slots(a.other, head, other);
      load_rows({a.other_first, head, a.other, other}, firsts, step);
      load_rows({a.other_second, head, a.other, other}, seconds, value_step);
      if (OwnsKeys) load_queries(a.other, other, filled);
      for (Index lane = 0; lane < count; lane += kStrip) {
        const auto strip_of = [&](const Scratch& x, Index width) { return reinterpret_cast<Vec*>(x[worker] + lane * padded(width)); };
        const auto of_query = [&](const float* x, Index row, int j) {
          return OwnsKeys ? splat(x[row]) : load(x + lane + j * kLanes);
        };
        multiply(
            Matrix{firsts, filled, dim, step, 1}, strip_of(own_firsts, dim), [&](Index, int) { return Vec{}; },
            [&](Index row, int j, Vec product) { shares[row * kVectors + j] = product * scale - of_query(lse, row, j); });
        for (Index i = 0; i < filled * kVectors; ++i) shares[i] = power_of_2(shares[i] > 0 ? Vec{} : shares[i] * kLog2E);
        multiply(
            Matrix{seconds, filled, value_dim, value_step, 1}, strip_of(own_seconds, value_dim),
            [&](Index row, int j) { return -of_query(delta, row, j); },
            [&](Index row, int j, Vec sum) { slopes[row * kVectors + j] = sum * shares[row * kVectors + j] * scale; });
        add_product(Matrix{firsts, dim, filled, 1, step}, slopes, strip_of(first_sums, dim));
        if (OwnsKeys) add_product(Matrix{seconds, value_dim, filled, 1, value_step}, shares, strip_of(second_sums, value_dim));
      }
    }
    store_transposed({a.first_gradient, head, a.own, block}, first_sums[worker]);
    if (OwnsKeys) store_transposed({a.second_gradient, head, a.own, block}, second_sums[worker]);
  });
}

void pull_back(const Array* arrays, double scale, int threads) {
  const auto a = unpack<PullBack>(arrays);
  a.second_gradient.data ? pull_back_side<true>(a, scale, threads) : pull_back_side<false>(a, scale, threads);
}
