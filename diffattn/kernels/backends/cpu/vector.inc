// Vector arithmetic. Included once per instruction set, after kLanes (floats per vector) and
// kVectors (vectors per strip) are defined.

typedef float Vec __attribute__((vector_size(4 * kLanes), may_alias));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes), may_alias));

// A strip is the group of queries that lies across the lanes of one register tile.
constexpr int kStrip = kLanes * kVectors;

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// 2^x for x below 100, to a relative error of 2e-7, or of 1e-4 if it is rough. Tiny results become
// 0, since subnormals are slow.
template <bool IsRough = false>
INLINE Vec power_of_2(Vec x) {
  const Vec shifted = x + 0x1.8p23f;  // its low bits are now round(x)
  const Vec f = x - (shifted - 0x1.8p23f);
  const Vec power =
      IsRough ? 1.f + f * (0.693282933f + f * (0.242210959f + f * 0.0550089311f))
              : 1.f + f * (0.693146978f + f * (0.240222421f + f * (0.0555073374f + f * (0.00967151264f + f * 0.00132647272f))));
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

// The mean and variance of each channel, for weights that sum to 1. It overhangs as sum_rows does.
OUTLINE void weighted_moments(const float* rows, Index count, Index dim, const float* weights, float* mean, float* variance) {
  sum_rows(rows, count, dim, mean, [&](Vec x, Index i, Index) { return x * weights[i]; });
  sum_rows(rows, count, dim, variance, [&](Vec x, Index i, Index c) {
    const Vec deviation = x - load(mean + c);
    return deviation * weights[i] * deviation;
  });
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

// Interleaves the lower halves of a and b, or with a `First` of kLanes / 2 the upper halves.
template <int First, int... Lane>
INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Bits{(First + Lane / 2 + Lane % 2 * kLanes)...});
#endif
}

// Transposes a square of kLanes × kLanes floats. The steps are those between rows.
OUTLINE void transpose(const float* in, Index in_step, float* out, Index out_step) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  Vec rows[kLanes], zipped[kLanes];
  UNROLLED for (int i = 0; i < kLanes; ++i) rows[i] = load(in + i * in_step);
  UNROLLED for (int round = 1; round < kLanes; round *= 2) {
    UNROLLED for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], lanes);
      zipped[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2], lanes);
    }
    UNROLLED for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
  UNROLLED for (int i = 0; i < kLanes; ++i) std::memcpy(out + i * out_step, rows + i, sizeof(Vec));
}

// Fills a strip of padded(width) rows from fill(lane, row), which writes `width` floats. The lanes
// from `count` on, and the padding, are zeros.
template <class Fill>
INLINE void into_lanes(Index count, Index width, Vec* strip, Fill fill) {
  const Index step = round_up(width, kLanes);
  alignas(64) float rows[kLanes * kMaxHeadSize];
  for (int j = 0; j < kVectors; ++j) {
    std::fill_n(rows, kLanes * step, 0.f);
    for (Index i = 0; i < std::min<Index>(kLanes, count - j * kLanes); ++i) fill(j * kLanes + i, rows + i * step);
    for (Index c = 0; c < step; c += kLanes) transpose(rows + c, step, reinterpret_cast<float*>(strip + c * kVectors + j), kStrip);
  }
}

// Calls use(lane, row) for the first `count` lanes of a strip of padded(width) rows.
template <class Use>
INLINE void out_of_lanes(Index count, Index width, const Vec* strip, Use use) {
  const Index step = round_up(width, kLanes);
  alignas(64) float rows[kLanes * kMaxHeadSize];
  for (int j = 0; j < kVectors; ++j) {
    for (Index c = 0; c < step; c += kLanes) transpose(reinterpret_cast<const float*>(strip + c * kVectors + j), kStrip, rows + c, step);
    for (Index i = 0; i < std::min<Index>(kLanes, count - j * kLanes); ++i) use(j * kLanes + i, rows + i * step);
  }
}

// Calls use(i, row number) for each of the rows, while later ones are being fetched.
template <class Use>
INLINE void for_each_row(const Rows& rows, Use use) {
  for (Index i = 0; i < std::min<Index>(8, rows.count); ++i) prefetch_row(rows.x, rows.head, rows[i]);
  for (Index i = 0; i < rows.count; ++i) {
    if (i + 8 < rows.count) prefetch_row(rows.x, rows.head, rows[i + 8]);
    use(i, rows[i]);
  }
}

OUTLINE void load_rows(const Rows& rows, float* out, Index step) {
  for_each_row(rows, [&](Index i, Index row) { load_row(rows.x, rows.head, row, out + i * step); });
}

// Memory that will be needed next, fetched a little at a time while the arithmetic goes on.
struct Upcoming {
  const float *next = nullptr, *end = nullptr;

  INLINE void fetch_a_line() {
    if (next < end) __builtin_prefetch(next, 0, 2), next += 16;
  }
};
