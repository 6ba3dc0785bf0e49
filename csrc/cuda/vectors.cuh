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

// One instruction on a GPU.
template <class T>
__device__ __forceinline__ uint32_t narrow_pair(float first, float second) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, Half>) {
    return bit_cast<uint32_t>(__floats2half2_rn(first, second));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(first, second));
  }
#else
  return narrow<T>(first).bits | uint32_t(narrow<T>(second).bits) << 16;
#endif
}

// N consecutive elements, moved in as few accesses as possible.
template <class T, int N>
struct Pack {
  static constexpr int kAccess = sizeof(T) * N < 16 ? sizeof(T) * N : 16;
  static constexpr int kAccesses = sizeof(T) * N / kAccess;
  // Left to itself, the compiler gives each 16-bit element a register and spends more on unpacking than on adding.
  static constexpr bool kPaired = sizeof(T) == 2 && N > 1;
  std::conditional_t<kPaired, uint32_t, T> at[kPaired ? N / 2 : N];

  __device__ __forceinline__ Wide<T> operator[](int i) const {
    if constexpr (kPaired) {
      return widen(T{uint16_t(i % 2 ? at[i / 2] >> 16 : at[i / 2])});
    } else {
      return widen(at[i]);
    }
  }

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
    // nvcc splits a plain assignment into 32-bit stores.
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) __stwb(to + i, raw.at[i]);
  }

  template <class From>
  __device__ __forceinline__ void add(const Pack<From, N>& other, T scale = 1) {
#pragma unroll
    for (int i = 0; i < N; ++i) at[i] += scale * other[i];
  }

  template <class To>
  __device__ __forceinline__ Pack<To, N> rounded(Wide<T> scale = 1) const {
    Pack<To, N> out;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (!Pack<To, N>::kPaired) {
        out.at[i] = narrow<To>((*this)[i] * scale);
      } else if (i % 2) {
        out.at[i / 2] = narrow_pair<To>((*this)[i - 1] * scale, (*this)[i] * scale);
      }
    }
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
