// Strided arrays as Python passes them, and their conversion to and from float32.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

using Index = std::int64_t;

enum Dtype : Index { kFloat32, kFloat16, kBfloat16, kInt32, kBool };

struct Array {
  void* data;
  Index dtype, shape[4], stride[4];

  // `head` counts through batch and heads together.
  Index offset(Index head, Index i, Index j) const {
    Index batch = 0;
    for (; head >= shape[1]; head -= shape[1]) ++batch;  // for the usual batches, faster than dividing
    return batch * stride[0] + head * stride[1] + i * stride[2] + j * stride[3];
  }
  template <class T>
  T& at(Index head, Index i, Index j = 0) const {
    return static_cast<T*>(data)[offset(head, i, j)];
  }
  Index heads() const { return shape[0] * shape[1]; }
};

template <class To, class From>
inline To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float from_bfloat16(std::uint16_t x) { return same_bits<float>(std::uint32_t(x) << 16); }

inline std::uint16_t to_bfloat16(float x) {
  const auto bits = same_bits<std::uint32_t>(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_float16(std::uint16_t x) {
  const std::uint32_t magnitude = std::uint32_t(x & 0x7fff) << 13;
  // Multiplying by 2^112 moves the exponent to float32's bias, subnormals included.
  const auto finite = same_bits<std::uint32_t>(same_bits<float>(magnitude) * 0x1p112f);
  const std::uint32_t special = (x & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  return same_bits<float>(finite | special | std::uint32_t(x & 0x8000) << 16);
}

inline std::uint16_t to_float16(float x) {
  const std::uint32_t sign = same_bits<std::uint32_t>(x) >> 16 & 0x8000;
  const float size = std::fabs(x);
  const auto bits = same_bits<std::uint32_t>(size);
  if (!(size < 65520.f)) return sign | (x != x ? 0x7e00 : 0x7c00);
  // Adding 0.5 leaves a subnormal's rounded digits at the bottom of the mantissa.
  if (size < 0x1p-14f) return sign | (same_bits<std::uint32_t>(size + 0.5f) - 0x3f000000);
  return sign | (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
}

// Uninitialised floats that start on a cache line.
class Buffer {
 public:
  explicit Buffer(Index size) : memory_(new float[size + 16]) {}
  float* get() const {
    return reinterpret_cast<float*>((reinterpret_cast<std::uintptr_t>(memory_.get()) + 63) & ~std::uintptr_t(63));
  }

 private:
  std::unique_ptr<float[]> memory_;
};

// The arguments of a kernel, as a struct with one Array for each.
template <class Arguments>
Arguments unpack(const Array* arrays) {
  Arguments arguments;
  std::memcpy(&arguments, arrays, sizeof arguments);
  return arguments;
}

inline Index filled_slots(const Array& blocks, Index head, Index block) {
  Index count = blocks.shape[3];
  while (count > 0 && blocks.at<std::int32_t>(head, block, count - 1) < 0) --count;
  return count;
}

// Some rows of one head of x: those in a block's filled slots, or `count` in a row from `first`.
struct Rows {
  const Array& x;
  Index head, first, count;
  const std::int32_t* slots = nullptr;
  Index step = 0;

  Rows(const Array& x, Index head, Index first, Index count) : x(x), head(head), first(first), count(count) {}
  Rows(const Array& x, Index head, const Array& blocks, Index block) : Rows(x, head, 0, filled_slots(blocks, head, block)) {
    slots = &blocks.at<std::int32_t>(head, block), step = blocks.stride[3];
  }

  Index operator[](Index i) const { return slots ? slots[(first + i) * step] : first + i; }
  Rows part(Index skipped, Index most) const {
    Rows rows = *this;
    rows.first += skipped, rows.count = std::min(most, count - skipped);
    return rows;
  }
};

// The step between rows that are read down their columns: a power of two shares few cache sets.
constexpr Index column_step(Index width) { return width % 32 ? width : width + 16; }

constexpr float kLog2E = 1.44269504089f;
constexpr Index kMaxHeadSize = 256;
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Strips are allocated with this many rows, which is whole squares and whole AMX tiles.
constexpr Index padded(Index rows) { return round_up(rows, 32); }

// The same number of floats for each thread.
class Scratch {
 public:
  Scratch(int threads, Index size) : size_(round_up(size, 16)), memory_(threads * size_) {}
  float* operator[](int worker) const { return memory_.get() + worker * size_; }

 private:
  Index size_;
  Buffer memory_;
};
