// The bfloat16 instructions; or, if MODELLED, a model of them in plain C++ that any processor can test.

#ifndef MODELLED

// These are assembly because GCC's tile intrinsics do not tell it which memory they touch.

INLINE Vec add_pair_products(Vec sums, Bits a, Bits b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// What LDTILECFG reads. Here all eight tiles have 16 rows of 64 bytes.
struct alignas(64) TileShapes {
  std::uint8_t palette = 1, start_row = 0, reserved[14] = {};
  std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
static_assert(sizeof(TileShapes) == 64);

// Shapes this thread's tiles, and afterwards restores the shapes that torch may be counting on.
struct Multiplier {
  TileShapes before;

  Multiplier() {
    static constexpr TileShapes ours;
    if (kUsesTiles) asm volatile("sttilecfg %0\n\tldtilecfg %1" : "=m"(before) : "m"(ours));
  }
  ~Multiplier() {
    if (kUsesTiles) asm volatile("ldtilecfg %0" : : "m"(before));
  }
};

template <int Tile>
INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "n"(Tile));
}

template <int Tile>
INLINE void load_tile(const void* start, Index row_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(start), "r"(row_bytes), "n"(Tile) : "memory");
}

template <int Tile>
INLINE void store_tile(void* start, Index row_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(start), "r"(row_bytes), "n"(Tile) : "memory");
}

template <int Sums, int A, int B>
INLINE void add_tile_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Sums), "n"(A), "n"(B));
}

#else

// Adds to each lane the two products of a's pair and b's.
INLINE Vec add_pair_products(Vec sums, Bits a, Bits b) {
  sums += (Vec)(a & 0xffff0000) * (Vec)(b & 0xffff0000);
  return sums + (Vec)(a << 16) * (Vec)(b << 16);
}

// The tiles exist only while a Multiplier does, so a kernel that lacks one crashes here too.
thread_local Vec (*tiles)[16] = nullptr;

struct Multiplier {
  Vec own_tiles[8][16];

  Multiplier() { tiles = own_tiles; }
  ~Multiplier() { tiles = nullptr; }
};

template <int Tile>
void zero_tile() {
  std::fill_n(tiles[Tile], 16, Vec{});
}

template <int Tile>
void load_tile(const void* start, Index row_bytes) {
  for (int r = 0; r < 16; ++r) std::memcpy(tiles[Tile] + r, static_cast<const char*>(start) + r * row_bytes, 64);
}

template <int Tile>
void store_tile(void* start, Index row_bytes) {
  for (int r = 0; r < 16; ++r) std::memcpy(static_cast<char*>(start) + r * row_bytes, tiles[Tile] + r, 64);
}

// Row r of the sums gains Σ_i (pair i of A's row r) · (B's row i).
template <int Sums, int A, int B>
void add_tile_product() {
  Vec *sums = tiles[Sums], *a = tiles[A], *b = tiles[B];
  for (int r = 0; r < 16; ++r)
    for (int i = 0; i < 16; ++i) sums[r] = add_pair_products(sums[r], Bits{} + ((Bits)a[r])[i], (Bits)b[i]);
}

#endif
