// The CPU twins of cuda/combine_rows.cu.
#include "common/work.h"
#include "cpu/accumulate.h"
#include "cpu/host.h"

namespace safeops {
namespace {

template <class T>
SAFEOPS_VECTORIZED void combine(const CombineRows& work, int64_t first_token, int64_t last_token) {
  const Routed& routed = work.routed;
  for (int64_t token = first_token; token < last_token; ++token) {
    for (int64_t column = 0; column < routed.width; column += kSlab) {
      Slab<T> slab(routed.width - column);
      for (int64_t pair = token * routed.top_k; pair < (token + 1) * routed.top_k; ++pair) {
        const int32_t place = routed.places[pair];
        if (!routed.is_row(place)) continue;
        slab.add(static_cast<const T*>(routed.rows) + place * routed.width + column, routed.weight<Wide<T>>(pair));
      }
      slab.store(static_cast<T*>(work.out) + token * routed.width + column);
    }
  }
}

template <class T>
SAFEOPS_VECTORIZED void differentiate(const CombineGradient& work, int64_t first_pair, int64_t last_pair) {
  using Real = Wide<T>;
  const Routed& routed = work.routed;
  const int64_t width = routed.width;
  for (int64_t pair = first_pair; pair < last_pair; ++pair) {
    const int32_t place = routed.places[pair];
    Real dot = 0;
    if (routed.is_row(place)) {
      const T* __restrict__ grad = static_cast<const T*>(work.grad) + pair / routed.top_k * width;
      const T* __restrict__ row = static_cast<const T*>(routed.rows) + place * width;
      T* __restrict__ out = static_cast<T*>(work.grad_rows) + place * width;
      const Real weight = routed.weight<Real>(pair);
#pragma omp simd reduction(+ : dot)
      for (int64_t i = 0; i < width; ++i) dot += widen(grad[i]) * widen(row[i]);
      for (int64_t i = 0; i < width; ++i) out[i] = narrow<T>(widen(grad[i]) * weight);
    } else if (routed.is_row(~place) && width) {
      memset(static_cast<T*>(work.grad_rows) + ~place * width, 0, width * sizeof(T));
    }
    store_real(work.grad_weights, routed.weight_dtype, pair, dot);
  }
}

}  // namespace

void run(const CombineRows& work, Cpu) {
  const Routed& routed = work.routed;
  with_float(routed.dtype, [&](auto type) {
    const int64_t row_bytes = routed.width * sizeof(type);
    ask_for_huge_pages(work.out, routed.tokens * row_bytes);
    parallel_for(routed.tokens, routed.top_k * row_bytes,
                 [&](int64_t begin, int64_t end) { combine<decltype(type)>(work, begin, end); });
  });
}

void run(const CombineGradient& work, Cpu) {
  const Routed& routed = work.routed;
  with_float(routed.dtype, [&](auto type) {
    const int64_t pairs = routed.tokens * routed.top_k, row_bytes = routed.width * sizeof(type);
    ask_for_huge_pages(work.grad_rows, pairs * row_bytes);
    parallel_for(pairs, row_bytes,
                 [&](int64_t begin, int64_t end) { differentiate<decltype(type)>(work, begin, end); });
  });
}

}  // namespace safeops
