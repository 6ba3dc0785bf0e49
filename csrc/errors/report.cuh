// The device side of the error buffer: the first warp to claim the slot is the record's only writer.
#pragma once

#include <cuda_runtime.h>

#include "errors/describe.h"

namespace safeops {

constexpr int kWarp = 32;
constexpr uint32_t kAllLanes = 0xffffffffu;

struct Warp {
  static constexpr int kSize = kWarp;
  static __device__ int lane() { return threadIdx.x % kWarp; }
  static __device__ uint32_t vote(bool yes) { return __ballot_sync(kAllLanes, yes); }
  static __device__ int count(uint32_t lanes) { return __popc(lanes); }
  static __device__ int lowest(uint32_t lanes) { return __ffs(lanes) - 1; }
  static __device__ int highest(uint32_t lanes) { return 31 - __clz(lanes); }
  template <class T>
  static __device__ T read(T value, int from) {
    return __shfl_sync(kAllLanes, value, from);
  }
};

// Every lane of a warp calls this, last thing in the kernel. Valid input pays one vote.
template <class Rule>
__device__ __forceinline__ void report_if(bool saw_bad, const Rule& rule, const Sink& sink) {
  if (!Warp::vote(saw_bad) || !sink.claim) return;
  // Looking first keeps a batch of nothing but bad indices from queueing on one atomic.
  const bool won =
      Warp::lane() == 0 && *static_cast<volatile uint32_t*>(sink.claim) == 0 && atomicCAS(sink.claim, 0u, 1u) == 0;
  if (!Warp::vote(won)) return;
  describe<Warp>(rule, sink.origin, sink.mailbox->record);
  // In this order: the fence must come after every lane's stores, and in the thread that raises the flag.
  __syncwarp();
  __threadfence_system();
  if (won) *static_cast<volatile uint32_t*>(&sink.mailbox->full) = 1;
}

}  // namespace safeops
