// Float32 sums over a slab of columns, small enough to stay in the L1 cache.
#pragma once

#include "common/numeric.h"

namespace safeops {

constexpr int64_t kSlab = 1024;

template <class T>
struct Slab {
  int64_t width;
  bool started = false;
  alignas(64) Wide<T> sum[kSlab];

  explicit Slab(int64_t columns_left) : width(lesser(columns_left, kSlab)) {}

  SAFEOPS_SHARED void add(const T* __restrict__ row, Wide<T> scale = 1) {
    const int64_t n = width;
    if (started) {
      for (int64_t i = 0; i < n; ++i) sum[i] += scale * widen(row[i]);
    } else {
      for (int64_t i = 0; i < n; ++i) sum[i] = scale * widen(row[i]);
    }
    started = true;
  }

  SAFEOPS_SHARED void store(T* __restrict__ out, Wide<T> scale = 1) const {
    const int64_t n = width;
    if (!started) return void(memset(out, 0, n * sizeof(T)));
    for (int64_t i = 0; i < n; ++i) out[i] = narrow<T>(sum[i] * scale);
  }
};

}  // namespace safeops
