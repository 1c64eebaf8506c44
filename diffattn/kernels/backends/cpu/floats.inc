// Attention's two matrix products in float32, on a register tile of kRows × kVectors.
// bfloat16.inc has the same interface, and each kernel is written once for both.

// A matrix whose element (row, i) is data[row * row_step + i * inner_step].
struct Matrix {
  const float* data;
  Index rows, inner, row_step, inner_step;
};

template <int Rows, class Start, class Finish>
INLINE void multiply_tile(const Matrix& a, Index row, const Vec* strip, Start& start, Finish& finish) {
  Vec sums[Rows][kVectors];
  UNROLLED for (int r = 0; r < Rows; ++r)
    UNROLLED for (int j = 0; j < kVectors; ++j) sums[r][j] = start(row + r, j);
  const float* column = a.data + row * a.row_step;
  _Pragma("GCC unroll 2") for (Index i = 0; i < a.inner; ++i, column += a.inner_step, strip += kVectors) {
    UNROLLED for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(column[r * a.row_step]);
      UNROLLED for (int j = 0; j < kVectors; ++j) sums[r][j] += factor * strip[j];
    }
  }
  UNROLLED for (int r = 0; r < Rows; ++r)
    UNROLLED for (int j = 0; j < kVectors; ++j) finish(row + r, j, sums[r][j]);
}

// finish(row, j, start(row, j) + Σ_i a(row, i) · strip[i][j]) for each row of a and vector j.
template <class Start, class Finish>
INLINE void multiply(const Matrix& a, const Vec* strip, Start start, Finish finish) {
  Index row = 0;
  for (; row + kRows <= a.rows; row += kRows) multiply_tile<kRows>(a, row, strip, start, finish);
  if (row + 4 <= a.rows) multiply_tile<4>(a, row, strip, start, finish), row += 4;
  if (row + 2 <= a.rows) multiply_tile<2>(a, row, strip, start, finish), row += 2;
  if (row < a.rows) multiply_tile<1>(a, row, strip, start, finish);
}

INLINE void add_product(const Matrix& a, const Vec* strip, Vec* sums) {
  multiply(
      a, strip, [&](Index c, int j) { return sums[c * kVectors + j]; },
      [&](Index c, int j, Vec sum) { sums[c * kVectors + j] = sum; });
}

constexpr bool kInBfloat16 = false;

// Any thread that multiplies holds one of these meanwhile.
struct Multiplier {
  Multiplier() {}
};

// The floats that `count` packed keys or values take.
constexpr Index keys_size(Index count, Index dim) { return count * dim; }
constexpr Index values_size(Index count, Index dim) { return count * column_step(dim); }

OUTLINE void pack_keys(const Rows& rows, float* keys) { load_rows(rows, keys, rows.x.shape[3]); }
OUTLINE void pack_values(const Rows& rows, float* values) { load_rows(rows, values, column_step(rows.x.shape[3])); }

// Puts queries across a strip's lanes. Returns what their products must still be multiplied by.
OUTLINE float pack_queries(const Rows& rows, float scale, Vec* strip) {
  const Index dim = rows.x.shape[3];
  into_lanes(rows.count, dim, strip, [&](Index lane, float* row) {
    load_row(rows.x, rows.head, rows[lane], row);
    for (Index c = 0; c < dim; ++c) row[c] *= scale;
  });
  return 1;
}

// These give numbers as a product with the values will see them, once pack_weights has laid them out.
INLINE Vec as_factor(Vec x) { return x; }
INLINE Vec weight_of(Vec exponent) { return power_of_2(exponent); }
INLINE void pack_weights(Vec*, Index) {}

// products[key] = keys[key] · queries.
OUTLINE void multiply_keys(const float* keys, Index count, Index dim, const Vec* queries, Vec* products, Upcoming& upcoming) {
  Upcoming ahead = upcoming;  // a copy stays in registers
  multiply(
      Matrix{keys, count, dim, dim, 1}, queries, [&](Index, int) { return Vec{}; },
      [&](Index key, int j, Vec product) { products[key * kVectors + j] = product, ahead.fetch_a_line(); });
  upcoming = ahead;
}

// sums[c] += Σ values[key][c] · weights[key].
OUTLINE void add_values(const float* values, Index count, Index dim, const Vec* weights, Vec* sums, Upcoming& upcoming) {
  Upcoming ahead = upcoming;
  multiply(
      Matrix{values, dim, count, 1, column_step(dim)}, weights, [&](Index c, int j) { return sums[c * kVectors + j]; },
      [&](Index c, int j, Vec sum) { sums[c * kVectors + j] = sum, ahead.fetch_a_line(); });
  upcoming = ahead;
}
