// The steps of planning that multiply no matrices; plan.py's Backend says what each one gives.

void moments(const Array* arrays, double, int threads) {
  struct Arguments {
    Array x, blocks, means, variances;
  };
  const auto a = unpack<Arguments>(arrays);
  const Index dim = a.x.shape[3], blocks = a.blocks.shape[2], size = a.blocks.shape[3];
  const Scratch all_rows(threads, size * dim + kOverhang), all_weights(threads, size);
  parallel_for(a.x.heads() * blocks, threads, [&](Index item, int worker) {
    const Index head = item / blocks, block = item % blocks, count = filled_slots(a.blocks, head, block);
    float *rows = all_rows[worker], *weights = all_weights[worker], mean[kMaxHeadSize], variance[kMaxHeadSize];
    load_rows({a.x, head, a.blocks, block}, rows, dim), std::fill_n(rows + count * dim, kOverhang, 0.f);
    std::fill_n(weights, count, 1.f / std::max<Index>(count, 1));
    weighted_moments(rows, count, dim, weights, mean, variance);
    if (!std::isfinite(dot(mean, mean, dim))) {
      std::replace_if(rows, rows + count * dim, [](float x) { return !std::isfinite(x); }, 0.f);
      weighted_moments(rows, count, dim, weights, mean, variance);
    }
    store_row(a.means, head, block, mean);
    store_row(a.variances, head, block, variance);
  });
}

// `table` comes filled with -inf.
void own_logits(const Array* arrays, double scale, int threads) {
  struct Arguments {
    Array q, k, queries, key_block_of, centres, table;
  };
  const auto a = unpack<Arguments>(arrays);
  const Index dim = a.q.shape[3], blocks = a.queries.shape[2];
  parallel_for(a.q.heads() * blocks, threads, [&](Index item, int) {
    const Index head = item / blocks, block = item % blocks;
    const Rows queries(a.q, head, a.queries, block);
    const float* centre = &a.centres.at<float>(head, block);
    float spare_query[kMaxHeadSize], spare_key[kMaxHeadSize];
    for_each_row(queries, [&](Index i, Index token) {
      if (i + 8 < queries.count) prefetch_row(a.k, head, queries[i + 8]);
      const Index column = a.key_block_of.at<std::int32_t>(head, token);
      if (column < 0) return;
      const float* query = view_row(a.q, head, token, spare_query);
      const float logit = scale * (dot(query, view_row(a.k, head, token, spare_key), dim) - dot(query, centre, dim));
      float& highest = a.table.at<float>(head, block, column);
      if (logit > highest) highest = logit;
    });
  });
}

// Of equal scores the first win, and NaN counts as the lowest.
void best(const Array* arrays, double, int threads) {
  const Array &scores = arrays[0], &counts = arrays[1], &chosen = arrays[2];
  const Index size = scores.shape[3], rows = scores.shape[2];
  const Scratch copies(std::min<Index>(threads, rows), size);
  const auto ranked = [](float score) { return score == score ? score : -INFINITY; };
  parallel_for(rows, std::min<Index>(threads, rows), [&](Index row, int worker) {
    const float* own = &scores.at<float>(0, row);
    float *copy = copies[worker], *last = copy + std::clamp<Index>(counts.at<std::int32_t>(0, row), 1, size) - 1;
    std::transform(own, own + size, copy, ranked);
    std::nth_element(copy, last, copy + size, std::greater<float>());
    Index ties = 1 + std::count(copy, last, *last);
    bool* marks = &chosen.at<bool>(0, row);
    for (Index i = 0; i < size; ++i) marks[i] = ranked(own[i]) > *last || (ranked(own[i]) == *last && ties-- > 0);
  });
}
