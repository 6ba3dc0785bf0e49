// What the CPU backend asks of its host: threads, huge pages and vector instructions.
#pragma once

#include <sys/mman.h>

#include "common/portable.h"

// A copy of the function for each instruction set, chosen at load time, so that one build suits every machine.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__) && __GNUC__ >= 12
#define SAFEOPS_VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define SAFEOPS_VECTORIZED
#endif

namespace safeops {

// The signature of torch_parallel_for. The bindings point this at torch's own pool, which obeys set_num_threads.
using ThreadPool = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void*), void*);
inline ThreadPool thread_pool = nullptr;

// Calls body(begin, end) over [0, count), on several threads once there is enough memory to move.
template <class Body>
void parallel_for(int64_t count, int64_t bytes_each, Body body) {
  constexpr int64_t kBytesPerThread = 64 << 10;
  const int64_t grain = ceil_div(kBytesPerThread, greater<int64_t>(bytes_each, 1));
  if (count <= grain || !thread_pool) return body(int64_t{0}, count);
  thread_pool(
      0, count, grain, [](int64_t begin, int64_t end, void* f) { (*static_cast<Body*>(f))(begin, end); }, &body);
}

// A large output is fresh memory, and faulting it in 4 KB at a time costs more than filling it.
inline void ask_for_huge_pages(void* memory, int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  if (bytes < int64_t(2 * kHuge)) return;
  const uintptr_t begin = (uintptr_t(memory) + kHuge - 1) & ~(kHuge - 1),
                  end = (uintptr_t(memory) + bytes) & ~(kHuge - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace safeops
