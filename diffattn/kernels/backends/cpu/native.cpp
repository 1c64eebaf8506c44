// The library's entry points. The kernels are compiled once per instruction set and chosen at run
// time, so one build serves every processor of its architecture.
#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "array.h"
#include "threads.h"

// Older toolchains cannot assemble AMX, and only Linux is asked for leave to use it.
#if defined(__x86_64__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define HAS_BFLOAT16
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define OUTLINE __attribute__((noinline))  // large, and called from many places
#define UNROLLED _Pragma("GCC unroll 16")

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(name) PRAGMA(clang attribute push(__attribute__((target(name))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(name) PRAGMA(GCC push_options) PRAGMA(GCC target(name))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

namespace {

// NEON on Arm, with 32 registers; SSE2 on x86-64, with 16.
namespace baseline {
#ifdef __aarch64__
constexpr int kLanes = 4, kVectors = 4, kRows = 4;
#else
constexpr int kLanes = 4, kVectors = 2, kRows = 4;
#endif
#include "float_kernels.inc"
}  // namespace baseline

#ifdef __x86_64__
BEGIN_TARGET("avx2,fma")
namespace avx2 {
constexpr int kLanes = 8, kVectors = 2, kRows = 6;
#include "float_kernels.inc"
}  // namespace avx2
END_TARGET

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")
namespace avx512 {
constexpr int kLanes = 16, kVectors = 2, kRows = 8;
#include "float_kernels.inc"
}  // namespace avx512

#ifdef HAS_BFLOAT16
namespace avx512_bf16 {
constexpr bool kUsesTiles = false;
#include "bfloat16_kernels.inc"
}  // namespace avx512_bf16

namespace amx {
constexpr bool kUsesTiles = true;
#include "bfloat16_kernels.inc"
}  // namespace amx
#endif
END_TARGET
#endif

// The models are only for tests, and optimising them would double the time to build.
#define MODELLED
#undef INLINE
#undef UNROLLED
#define INLINE inline
#define UNROLLED
#pragma GCC push_options
#pragma GCC optimize("O1")
namespace avx512_bf16_model {
constexpr bool kUsesTiles = false;
#include "bfloat16_kernels.inc"
}  // namespace avx512_bf16_model

namespace amx_model {
constexpr bool kUsesTiles = true;
#include "bfloat16_kernels.inc"
}  // namespace amx_model
#pragma GCC pop_options

#ifndef __x86_64__
namespace avx2 = baseline;
namespace avx512 = baseline;
#endif
#ifndef HAS_BFLOAT16
namespace avx512_bf16 = baseline;
namespace amx = baseline;
#endif

using Kernel = void (*)(const Array*, double, int);

// Returns 0, or 1 when memory ran out.
int run(Kernel kernel, const Array* arrays, double number, int threads) {
  try {
    kernel(arrays, number, std::max(threads, 1));
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

}  // namespace

#define PUBLIC extern "C" __attribute__((visibility("default")))

// Returns 2 if this process may use AMX, 1 for AVX-512's bfloat16 products alone, and otherwise 0.
// The caller has found AVX-512 usable.
PUBLIC int diffattn_bfloat16_support() {
#ifdef HAS_BFLOAT16
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  const bool has_tiles = __get_cpuid_count(7, 0, &a, &b, &c, &d) && d >> 22 & 1 && d >> 24 & 1;
  if (has_tiles && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) return 2;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 5 & 1;
#else
  return 0;
#endif
}

// `instructions` is a place in the list of kernels, as in INSTRUCTIONS of native.py.
#define EXPORT(name, ...)                                                                         \
  PUBLIC int diffattn_##name(const Array* arrays, double number, int threads, int instructions) { \
    const Kernel kernels[] = {baseline::name, avx2::name, avx512::name, __VA_ARGS__};             \
    return run(kernels[instructions], arrays, number, threads);                                   \
  }
#define EXPORT_WITH_BFLOAT16(name) EXPORT(name, avx512_bf16::name, amx::name, avx512_bf16_model::name, amx_model::name)

EXPORT_WITH_BFLOAT16(attend)
EXPORT_WITH_BFLOAT16(covariance)
EXPORT_WITH_BFLOAT16(probe)
EXPORT_WITH_BFLOAT16(sampled_errors)
EXPORT(pull_back, )
EXPORT(moments, )
EXPORT(own_logits, )
EXPORT(group, )
EXPORT(best, )
