// Attention's two matrix products on bfloat16, summed in float32. floats.inc explains the interface.
//
// AMX and AVX-512 both multiply pairs: two neighbours along the summed axis, in the room of one
// float. So keys stay rows, values are transposed, and a strip holds a pair in each lane.
// kUsesTiles chooses between the two.

static_assert(kLanes == 16 && kVectors == 2);
constexpr bool kInBfloat16 = true;

#include "instructions.inc"

constexpr Index pairs(Index count) { return padded(count) / 2; }
constexpr Index keys_size(Index count, Index dim) { return padded(count) * pairs(dim); }
constexpr Index values_size(Index count, Index dim) { return padded(dim) * pairs(count); }

// Copies a row as bfloat16, with zeros up to its padded length.
OUTLINE void load_halves(const Array& x, Index head, Index row, std::uint16_t* out) {
  const Index dim = x.shape[3];
  if (x.dtype == kBfloat16 && x.stride[3] == 1) {
    const auto* in = &x.at<std::uint16_t>(head, row);
    Index c = 0;
    for (; c + 32 <= dim; c += 32) std::memcpy(out + c, in + c, 64);
    for (; c < dim; ++c) out[c] = in[c];
  } else {
    float floats[kMaxHeadSize];
    load_row(x, head, row, floats);
    for (Index c = 0; c < dim; ++c) out[c] = to_bfloat16(floats[c]);
  }
  std::fill(out + dim, out + padded(dim), 0);
}

OUTLINE void pack_keys(const Rows& rows, float* keys) {
  const Index step = pairs(rows.x.shape[3]);
  for_each_row(rows, [&](Index i, Index row) {
    std::uint16_t halves[kMaxHeadSize];
    load_halves(rows.x, rows.head, row, halves);
    for (Index c = 0; c < step; c += kLanes) std::memcpy(keys + i * step + c, halves + 2 * c, sizeof(Vec));
  });
  std::fill(keys + rows.count * step, keys + padded(rows.count) * step, 0.f);
}

OUTLINE void pack_values(const Rows& rows, float* values) {
  const Index width = padded(rows.x.shape[3]);
  std::uint16_t halves[32 * kMaxHeadSize];
  for (Index first = 0; first < rows.count; first += 32) {
    const Rows part = rows.part(first, 32);
    for_each_row(part, [&](Index i, Index row) { load_halves(rows.x, rows.head, row, halves + i * width); });
    std::fill(halves + part.count * width, halves + 32 * width, 0);
    for (Index c = 0; c < width; c += kLanes) {
      typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes)));
      Bits square[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) {
        Halves even, odd;
        std::memcpy(&even, halves + 2 * i * width + c, sizeof even);
        std::memcpy(&odd, halves + (2 * i + 1) * width + c, sizeof odd);
        square[i] = __builtin_convertvector(even, Bits) | __builtin_convertvector(odd, Bits) << 16;
      }
      transpose(reinterpret_cast<float*>(square), kLanes, values + c * pairs(rows.count) + first / 2, pairs(rows.count));
    }
  }
}

// Scaling the queries would round them, so they take only the scale's sign.
OUTLINE float pack_queries(const Rows& rows, float scale, Vec* strip) {
  const Index dim = rows.x.shape[3];
  into_lanes(rows.count, pairs(dim), strip, [&](Index lane, float* row) {
    std::uint16_t halves[kMaxHeadSize];
    load_halves(rows.x, rows.head, rows[lane], halves);
    for (Index c = 0; scale < 0 && c < dim; ++c) halves[c] ^= 0x8000;
    std::memcpy(row, halves, pairs(dim) * sizeof(float));
  });
  return std::fabs(scale);
}

INLINE Vec as_factor(Vec x) { return (Vec)(((Bits)x + 0x8000) & 0xffff0000); }

// Weights are rounded before they are summed too, so that their rounding cancels in the quotient.
INLINE Vec weight_of(Vec exponent) { return as_factor(power_of_2<true>(exponent)); }

// Turns `count` rows of rounded floats into pairs(count) rows of pairs, in place.
INLINE void pack_weights(Vec* weights, Index count) {
  std::fill(weights + count * kVectors, weights + padded(count) * kVectors, Vec{});
  for (Index i = 0; i < pairs(count); ++i)
    UNROLLED for (int j = 0; j < kVectors; ++j)
      weights[i * kVectors + j] = (Vec)((Bits)weights[2 * i * kVectors + j] >> 16 | (Bits)weights[(2 * i + 1) * kVectors + j]);
}

// 32 rows of a times a strip, in tiles 0 to 3. Tiles 4 and 5 hold a, and 6 and 7 the strip.
template <bool Adds>
INLINE void multiply_tiles(const float* a, Index inner, const Vec* strip, Vec* sums, Upcoming& ahead) {
  constexpr Index kStripStep = kVectors * sizeof(Vec);
  Vec* lower = sums + 16 * kVectors;
  if (Adds) {
    load_tile<0>(sums, kStripStep), load_tile<1>(sums + 1, kStripStep);
    load_tile<2>(lower, kStripStep), load_tile<3>(lower + 1, kStripStep);
  } else {
    zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
  }
  for (Index i = 0; i < inner; i += 16) {
    load_tile<4>(a + i, inner * sizeof(float)), load_tile<6>(strip + i * kVectors, kStripStep);
    add_tile_product<0, 4, 6>();
    load_tile<7>(strip + i * kVectors + 1, kStripStep);
    add_tile_product<1, 4, 7>();
    load_tile<5>(a + 16 * inner + i, inner * sizeof(float));
    add_tile_product<2, 5, 6>(), add_tile_product<3, 5, 7>();
    UNROLLED for (int line = 0; line < 8; ++line) ahead.fetch_a_line();
  }
  store_tile<0>(sums, kStripStep), store_tile<1>(sums + 1, kStripStep);
  store_tile<2>(lower, kStripStep), store_tile<3>(lower + 1, kStripStep);
}

// 8 rows of a times a strip, in 16 registers.
template <bool Adds>
INLINE void multiply_registers(const float* a, Index inner, const Vec* strip, Vec* sums, Upcoming& ahead) {
  Vec tile[8][kVectors];
  UNROLLED for (int r = 0; r < 8; ++r)
    UNROLLED for (int j = 0; j < kVectors; ++j) tile[r][j] = Adds ? sums[r * kVectors + j] : Vec{};
  for (Index i = 0; i < inner; ++i) {
    UNROLLED for (int r = 0; r < 8; ++r) {
      const Bits pair = Bits{} + same_bits<std::uint32_t>(a[r * inner + i]);
      UNROLLED for (int j = 0; j < kVectors; ++j) tile[r][j] = add_pair_products(tile[r][j], pair, (Bits)strip[i * kVectors + j]);
    }
  }
  UNROLLED for (int r = 0; r < 8; ++r)
    UNROLLED for (int j = 0; j < kVectors; ++j) sums[r * kVectors + j] = tile[r][j], ahead.fetch_a_line();
}

// `a` has padded(rows) rows of `inner` pairs.
template <bool Adds>
INLINE void multiply_pairs(const float* a, Index rows, Index inner, const Vec* strip, Vec* sums, Upcoming& upcoming) {
  Upcoming ahead = upcoming;
  for (Index row = 0; row < rows; row += kUsesTiles ? 32 : 8) {
    if (kUsesTiles) multiply_tiles<Adds>(a + row * inner, inner, strip, sums + row * kVectors, ahead);
    else multiply_registers<Adds>(a + row * inner, inner, strip, sums + row * kVectors, ahead);
  }
  upcoming = ahead;
}

OUTLINE void multiply_keys(const float* keys, Index count, Index dim, const Vec* queries, Vec* products, Upcoming& upcoming) {
  multiply_pairs<false>(keys, count, pairs(dim), queries, products, upcoming);
}

OUTLINE void add_values(const float* values, Index count, Index dim, const Vec* weights, Vec* sums, Upcoming& upcoming) {
  multiply_pairs<true>(values, dim, pairs(count), weights, sums, upcoming);
}
