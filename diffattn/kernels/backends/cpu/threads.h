// A parallel loop that links against no threading runtime.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

#include "array.h"

// Calls work(item, worker) for each item in [0, count), with worker in [0, threads).
//
// torch's OpenMP threads keep spinning after each operator and would fight threads of our own for
// the cores, so where that runtime is loaded we borrow them.
template <class Work>
void parallel_for(Index count, int threads, const Work& work) {
  std::atomic<Index> next_item{0};
  std::atomic<int> next_worker{0};
  auto drain = [&] {
    const int worker = next_worker++;
    for (Index item; (item = next_item++) < count;) work(item, worker);
  };
  if (threads <= 1 || count <= 1) return drain();

  using OpenMpParallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
  static const auto openmp = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (openmp) return openmp([](void* f) { (*static_cast<decltype(drain)*>(f))(); }, &drain, threads, 0);

  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    for (int i = 1; i < std::min<Index>(threads, count); ++i) helpers.emplace_back(drain);
  } catch (const std::system_error&) {  // fewer threads still finish the work
  }
  drain();
  for (auto& helper : helpers) helper.join();
}
