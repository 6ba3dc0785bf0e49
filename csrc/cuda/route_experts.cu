// Sorts (token, slot) pairs by expert: a stable counting sort, with the ids checked on the way.
// Bound by launch latency, so it is one launch for up to 2,048 pairs and two beyond. Each warp owns a consecutive
// stretch of pairs and a histogram in shared memory; the order of blocks, warps and lanes is the order of the pairs.
#include "cuda/launch.cuh"
#include "cuda/scan.cuh"

namespace safeops {
namespace {

constexpr int kWarps = kBlock / kWarp;
using Histograms = int32_t[kWarps][RouteExperts::kMaxExperts + 1];

// Walks this warp's pairs 32 at a time, advancing its counter for each bucket, and calls visit(pair, bucket, the
// counter's value for that pair). Returns whether this lane saw a bad id.
template <class Visit>
__device__ __forceinline__ bool walk_pairs(const RouteExperts& work, Histograms& histograms, Visit visit) {
  const int lane = Warp::lane(), warp = threadIdx.x / kWarp;
  const int64_t pairs = work.rule.count();
  const int64_t stretch = divide(pairs + gridDim.x * kBlock - 1, gridDim.x * kBlock).whole * kWarp;
  const int64_t begin = (blockIdx.x * kWarps + warp) * stretch, end = lesser(begin + stretch, pairs);
  bool saw_bad = false;
  for (int64_t base = begin; base < end; base += kWarp) {
    const int64_t pair = base + lane;
    int bucket = -1;
    if (pair < end) {
      const int64_t id = work.rule.value(pair);
      bucket = work.bucket(id);
      saw_bad |= work.rule.bad(pair, id);
    }
    const uint32_t peers = __match_any_sync(kAllLanes, bucket);
    const int ahead = Warp::count(peers & ((1u << lane) - 1));
    const int32_t counter = bucket >= 0 ? histograms[warp][bucket] : 0;
    __syncwarp();
    if (bucket >= 0) {
      if (ahead == 0) histograms[warp][bucket] = counter + Warp::count(peers);
      visit(int32_t(pair), bucket, counter + ahead);
    }
    __syncwarp();
  }
  return saw_bad;
}

__device__ __forceinline__ void count_pairs(const RouteExperts& work, Histograms& histograms) {
  for (int bucket = Warp::lane(); bucket <= work.experts; bucket += kWarp) histograms[threadIdx.x / kWarp][bucket] = 0;
  __syncwarp();
  walk_pairs(work, histograms, [](int32_t, int, int32_t) {});
  __syncthreads();
}

__device__ __forceinline__ int32_t block_count(const Histograms& histograms, int bucket) {
  int32_t count = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) count += histograms[warp][bucket];
  return count;
}

__global__ void __launch_bounds__(kBlock) count_experts_kernel(const __grid_constant__ RouteExperts work) {
  __shared__ Histograms histograms;
  count_pairs(work, histograms);
  for (int bucket = threadIdx.x; bucket <= work.experts; bucket += kBlock) {
    work.histogram[blockIdx.x * (work.experts + 1) + bucket] = block_count(histograms, bucket);
  }
}

__global__ void __launch_bounds__(kBlock) route_experts_kernel(const __grid_constant__ RouteExperts work) {
  __shared__ Histograms histograms;
  count_pairs(work, histograms);

  // Turn each warp's counts into the rows at which it starts.
  int32_t placed = 0;
  for (int base = 0; base <= work.experts; base += kBlock) {
    const int bucket = base + threadIdx.x;
    int32_t count = 0, in_earlier_blocks = 0;
    if (bucket <= work.experts && gridDim.x == 1) {
      count = block_count(histograms, bucket);
    } else if (bucket <= work.experts) {
#pragma unroll 8
      for (unsigned block = 0; block < gridDim.x; ++block) {
        const int32_t there = work.histogram[block * (work.experts + 1) + bucket];
        count += there;
        in_earlier_blocks += block < blockIdx.x ? there : 0;
      }
    }
    const int32_t end = block_scan(count, placed, Plus{});
    if (bucket < work.experts && blockIdx.x == 0) work.counts[bucket] = count, work.offsets[bucket] = end;
    if (bucket <= work.experts) {
      int32_t row = end - count + in_earlier_blocks;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const int32_t in_warp = histograms[warp][bucket];
        histograms[warp][bucket] = row;
        row += in_warp;
      }
    }
  }
  __syncthreads();

  const bool saw_bad =
      walk_pairs(work, histograms, [&](int32_t pair, int bucket, int32_t row) { work.place(pair, bucket, row); });
  report_if(saw_bad, work.rule, work.sink);
}

}  // namespace

void run(const RouteExperts& work, Gpu gpu) {
  const int64_t blocks = RouteExperts::blocks(work.rule.count());
  if (blocks > 1) launch(count_experts_kernel, blocks, kBlock, gpu, work);
  launch(route_experts_kernel, blocks, kBlock, gpu, work);
}

}  // namespace safeops
