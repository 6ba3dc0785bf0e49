// Memory accesses of up to 128 bits, and arithmetic on the elements inside them.
#pragma once

#include <cuda_runtime.h>

#include "common/numeric.h"

namespace safeops {

template <int kBytes>
using Bits = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

// The widest access that divides all these addresses, strides and lengths.
template <class... Each>
int widest_access(Each... each) {
  const uint64_t all = (uint64_t(each) | ... | 16);
  return int(all & (~all + 1));
}

// N consecutive elements, moved in as few accesses as possible.
template <class T, int N>
struct Pack {
  static constexpr int kAccess = sizeof(T) * N < 16 ? sizeof(T) * N : 16;
  static constexpr int kAccesses = sizeof(T) * N / kAccess;
  T at[N];

  static __device__ __forceinline__ Pack load(const void* base, int64_t element) {
    const auto* from = reinterpret_cast<const Bits<kAccess>*>(static_cast<const T*>(base) + element);
    struct {
      Bits<kAccess> at[kAccesses];
    } raw;
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) raw.at[i] = __ldg(from + i);
    return bit_cast<Pack>(raw);
  }

  __device__ __forceinline__ void store(void* base, int64_t element) const {
    auto* to = reinterpret_cast<Bits<kAccess>*>(static_cast<T*>(base) + element);
    struct Raw {
      Bits<kAccess> at[kAccesses];
    };
    const Raw raw = bit_cast<Raw>(*this);
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) to[i] = raw.at[i];
  }

  template <class From>
  __device__ __forceinline__ void add(const Pack<From, N>& other, T scale = 1) {
#pragma unroll
    for (int i = 0; i < N; ++i) at[i] += scale * widen(other.at[i]);
  }

  template <class To>
  __device__ __forceinline__ Pack<To, N> rounded(T scale = 1) const {
    Pack<To, N> out;
#pragma unroll
    for (int i = 0; i < N; ++i) out.at[i] = narrow<To>(at[i] * scale);
    return out;
  }
};

// Calls visit(T{}, n): n elements fill 128 bits where the width and the addresses allow it, and n is 1 where not.
template <class Visit, class... Pointers>
void with_pack(DType dtype, int64_t width, Visit visit, Pointers... pointers) {
  const auto choose = [&](auto type) {
    constexpr int kBytes = sizeof(type);
    if (widest_access(width * kBytes, reinterpret_cast<uintptr_t>(pointers)...) == 16) {
      visit(type, std::integral_constant<int, 16 / kBytes>{});
    } else {
      visit(type, std::integral_constant<int, 1>{});
    }
  };
  with_float(dtype, choose);
}

}  // namespace safeops
