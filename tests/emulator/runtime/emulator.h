// What tests set and observe in the emulator.
#pragma once

#include <vector>

#include "cuda_runtime.h"

namespace emulator {

constexpr int kDevices = 2;
// As a float of any width it is hugely negative, and as an integer it is no index and not -1.
constexpr int kPoison = 0xfb;

struct Counts {
  int64_t launches, memsets, allocations, atomics;
  int64_t syncs;          // Of a stream that holds the user's work.
  int64_t private_syncs;  // Of a stream that the code under test made for itself.
};
extern Counts counts;

// Late: work runs only when its stream is synchronized. Otherwise it runs within the call that queues it.
extern bool complete_late;
// Called by each thread that reaches __threadfence_system().
extern std::function<void()> on_system_fence;

// Sets the order of blocks, warps and lanes from here on.
void seed(uint64_t seed);

cudaStream_t new_stream(int device);
// Finishes a stream's work without counting as a sync.
void drain(cudaStream_t stream);

using Graph = std::vector<std::function<void()>>;
// As in torch's default mode, a call that is unsafe during capture fails unless its thread is in relaxed mode.
void begin_capture(cudaStream_t stream);
Graph end_capture(cudaStream_t stream);
void replay(const Graph& graph, cudaStream_t stream);

// Between the emulator's two halves.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& thread);
void note_atomic(const void* address);
[[noreturn]] void fail(const char* why);

}  // namespace emulator
