// The library's entry points. The kernels are compiled once per instruction set and chosen at run
// time, so one build serves every processor of its architecture.
#include <algorithm>
#include <functional>
#include <vector>

#include "array.h"
#include "threads.h"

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
#include "kernels.inc"
}  // namespace baseline

#ifdef __x86_64__
BEGIN_TARGET("avx2,fma")
namespace avx2 {
constexpr int kLanes = 8, kVectors = 2, kRows = 6;
#include "kernels.inc"
}  // namespace avx2
END_TARGET

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")
namespace avx512 {
constexpr int kLanes = 16, kVectors = 2, kRows = 8;
#include "kernels.inc"
}  // namespace avx512
END_TARGET

#define WIDEST(name) (lanes == 16 ? avx512::name : lanes == 8 ? avx2::name : baseline::name)
#else
#define WIDEST(name) baseline::name
#endif

// Returns 0, or 1 when memory ran out.
int run(void (*kernel)(const Array*, double, int), const Array* arrays, double number, int threads) {
  try {
    kernel(arrays, number, std::max(threads, 1));
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

}  // namespace

#define EXPORT(name)                                                                                        \
  extern "C" __attribute__((visibility("default"))) int diffattn_##name(const Array* arrays, double number, \
                                                                        int threads, int lanes) {           \
    return run(WIDEST(name), arrays, number, threads);                                                      \
  }

EXPORT(attend)
EXPORT(pull_back)
EXPORT(moments)
EXPORT(covariance)
EXPORT(probe)
EXPORT(group)
EXPORT(best)
