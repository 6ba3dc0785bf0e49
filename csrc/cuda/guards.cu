// Guards: each checks an operand of somebody else's kernel and writes a copy that cannot make it assert.
// Bound by launch latency at the usual sizes, and else by one read and one write of the operand.
#include "cuda/launch.cuh"
#include "cuda/scan.cuh"

namespace safeops {
namespace {

constexpr int kPerThread = 4;

// Calls visit(i, load(i)) for this thread's share of `count` entries, coalesced. All the loads come first, because the
// compiler will not move one past a store.
template <class Load, class Visit>
__device__ __forceinline__ void for_my_entries(int64_t count, Load load, Visit visit) {
  const int64_t first = int64_t(blockIdx.x) * kBlock * kPerThread + threadIdx.x;
  decltype(load(first)) held[kPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (first + i * kBlock < count) held[i] = load(first + i * kBlock);
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (first + i * kBlock < count) visit(first + i * kBlock, held[i]);
  }
}

__global__ void __launch_bounds__(kBlock) guard_indices_kernel(const __grid_constant__ GuardIndices work) {
  bool saw_bad = false;
  const auto load = [&](int64_t i) { return work.distinct.integer(i); };
  for_my_entries(work.distinct.count, load, [&](int64_t i, int64_t v) {
    const bool bad = work.rule.bad(i, v);
    if (work.safe) store_integer(work.safe, work.safe_dtype, i, bad ? work.fill : v);
    saw_bad |= bad;
  });
  report_if(saw_bad, work.rule, work.sink);
}

// Compares in float32 where it can: float64 is very slow on consumer cards.
template <class T>
__global__ void __launch_bounds__(kBlock) guard_values_kernel(const __grid_constant__ GuardValues work) {
  const Strided& values = work.rule.values;
  const Wide<T> low = Wide<T>(work.rule.low), high = Wide<T>(work.rule.high);
  const T fill = narrow<T>(Wide<T>(work.fill));
  bool saw_bad = false;
  const auto load = [&](int64_t i) { return static_cast<const T*>(values.data)[values.offset(i)]; };
  for_my_entries(values.count, load, [&](int64_t i, T v) {
    const bool bad = !(widen(v) >= low && widen(v) <= high);
    static_cast<T*>(work.safe)[i] = bad ? fill : v;
    saw_bad |= bad;
  });
  report_if(saw_bad, work.rule, work.sink);
}

// A block for each row; it stops at the first stretch that holds a positive weight.
template <class T>
__global__ void __launch_bounds__(kScanBlock) guard_mass_kernel(const __grid_constant__ GuardMass work) {
  constexpr int kInFlight = 8;
  const int64_t columns = work.rule.columns;
  T* row = static_cast<T*>(work.safe) + blockIdx.x * columns;
  for (int64_t base = 0; base < columns; base += blockDim.x * kInFlight) {
    bool positive = false;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t column = base + i * blockDim.x + threadIdx.x;
      positive |= widen(row[lesser(column, columns - 1)]) > 0;
    }
    if (__syncthreads_or(positive)) return;
  }
  if (threadIdx.x == 0) row[0] = narrow<T>(1);
  report_if(threadIdx.x == 0, work.rule, work.sink);
}

// One block: there is an offset for each sequence, not for each token.
__global__ void __launch_bounds__(kBlock, kResidentBlocks)
    guard_offsets_kernel(const __grid_constant__ GuardOffsets work) {
  const OffsetsRule& rule = work.rule;
  bool saw_bad = false;
  int64_t carry = 0;
  for (int64_t base = 0; base < rule.count(); base += kBlock) {
    const int64_t i = base + threadIdx.x;
    const bool mine = i < rule.count();
    const int64_t v = mine ? rule.value(i) : 0;
    saw_bad |= mine && rule.bad(i, v);
    const int64_t safe = block_scan(rule.clamped(i, v), carry, Max{});
    if (mine) store_integer(work.safe, rule.offsets.dtype, i, safe);
  }
  report_if(saw_bad, rule, work.sink);
}

}  // namespace

void run(const GuardIndices& work, Gpu gpu) {
  launch(guard_indices_kernel, ceil_div(work.distinct.count, kBlock * kPerThread), kBlock, gpu, work);
}

void run(const GuardValues& work, Gpu gpu) {
  with_float(work.rule.values.dtype, [&](auto type) {
    launch(guard_values_kernel<decltype(type)>, ceil_div(work.rule.count(), kBlock * kPerThread), kBlock, gpu, work);
  });
}

void run(const GuardMass& work, Gpu gpu) {
  const int threads = int(lesser<int64_t>(ceil_div(work.rule.columns, kWarp) * kWarp, kScanBlock));
  with_float(work.rule.weights.dtype,
             [&](auto type) { launch(guard_mass_kernel<decltype(type)>, work.rule.rows, threads, gpu, work); });
}

void run(const GuardOffsets& work, Gpu gpu) { launch(guard_offsets_kernel, 1, kBlock, gpu, work); }

}  // namespace safeops
