// Vector arithmetic and the matrix product. Included once per instruction set, after
// kLanes (floats per vector), kVectors and kRows (the register tile) are defined.

typedef float Vec __attribute__((vector_size(4 * kLanes), may_alias));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

// A strip is the group of queries that lies across the lanes of one register tile.
constexpr int kStrip = kLanes * kVectors;

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// 2^x for x <= 0, to a relative error of 2e-7. Tiny results become 0, since subnormals are slow.
INLINE Vec exp2_negative(Vec x) {
  const Vec shifted = x + 0x1.8p23f;  // its low bits are now round(x)
  const Vec f = x - (shifted - 0x1.8p23f);
  const Vec power =
      1.f + f * (0.693146978f + f * (0.240222421f + f * (0.0555073374f + f * (0.00967151264f + f * 0.00132647272f))));
  const Vec result = power * (Vec)(((Bits)shifted << 23) + (Bits)splat(1.f));
  return x < -100.f ? Vec{} : result;
}

INLINE void load_row(const Array& x, Index head, Index row, float* __restrict out) {
  const Index start = x.offset(head, row, 0), step = x.stride[3], n = x.shape[3];
  const auto* halves = static_cast<const std::uint16_t*>(x.data) + start;
  if (x.dtype == kFloat32) {
    const auto* floats = static_cast<const float*>(x.data) + start;
    Index c = 0;
    for (; step == 1 && c + kLanes <= n; c += kLanes) std::memcpy(out + c, floats + c, sizeof(Vec));
    for (; c < n; ++c) out[c] = floats[c * step];
  } else if (x.dtype == kFloat16) {
    for (Index c = 0; c < n; ++c) out[c] = from_float16(halves[c * step]);
  } else {
    for (Index c = 0; c < n; ++c) out[c] = from_bfloat16(halves[c * step]);
  }
}

// A row as floats: in place if it is that already, and zeros for an empty slot.
INLINE const float* view_row(const Array& x, Index head, Index row, float* spare) {
  if (row < 0) return static_cast<float*>(std::memset(spare, 0, x.shape[3] * sizeof(float)));
  if (x.dtype == kFloat32 && x.stride[3] == 1) return &x.at<float>(head, row);
  return load_row(x, head, row, spare), spare;
}

INLINE void prefetch_row(const Array& x, Index head, Index row) {
  const Index item = x.dtype == kFloat32 ? 4 : 2;
  const char* start = static_cast<const char*>(x.data) + x.offset(head, std::max<Index>(row, 0), 0) * item;
  for (Index byte = 0; byte < x.shape[3] * item; byte += 64) __builtin_prefetch(start + byte);
}

INLINE Vec load(const float* x) {
  Vec vector;
  std::memcpy(&vector, x, sizeof vector);
  return vector;
}

INLINE float dot(const float* a, const float* b, Index n) {
  Vec even = {}, odd = {};
  Index c = 0;
  for (; c + 2 * kLanes <= n; c += 2 * kLanes) {
    even += load(a + c) * load(b + c);
    odd += load(a + c + kLanes) * load(b + c + kLanes);
  }
  even += odd;
  typedef float Four __attribute__((vector_size(16), may_alias));
  Four four = reinterpret_cast<Four*>(&even)[0];
  UNROLLED for (int i = 1; i < kLanes / 4; ++i) four += reinterpret_cast<Four*>(&even)[i];
  float sum = (four[0] + four[2]) + (four[1] + four[3]);
  for (; c < n; ++c) sum += a[c] * b[c];
  return sum;
}

// out[c] = Σ_i term(rows[i][c], i, c), a vector at a time, for `count` rows of `dim` floats.
// It reads and writes up to kOverhang floats too far, so both arrays need that much to spare.
constexpr Index kOverhang = 4 * kLanes;
template <class Term>
INLINE void sum_rows(const float* rows, Index count, Index dim, float* out, Term term) {
  for (Index c = 0; c < dim; c += kOverhang) {
    Vec sums[4] = {};
    for (Index i = 0; i < count; ++i)
      UNROLLED for (int j = 0; j < 4; ++j) sums[j] += term(load(rows + i * dim + c + j * kLanes), i, c + j * kLanes);
    std::memcpy(out + c, sums, sizeof sums);
  }
}

// The last axis of x is contiguous.
INLINE void store_row(const Array& x, Index head, Index row, const float* __restrict in) {
  const Index n = x.shape[3];
  if (x.dtype == kFloat32) return void(std::memcpy(&x.at<float>(head, row), in, n * sizeof(float)));
  auto* halves = &x.at<std::uint16_t>(head, row);
  if (x.dtype == kFloat16) {
    for (Index c = 0; c < n; ++c) halves[c] = to_float16(in[c]);
  } else {
    for (Index c = 0; c < n; ++c) halves[c] = to_bfloat16(in[c]);
  }
}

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
