// The host half of the emulator: devices, memory, streams, capture and the limits of a launch.
#include <sanitizer/asan_interface.h>

#include <cstdlib>
#include <deque>
#include <mutex>
#include <utility>

#include "emulator.h"

struct EmulatedStream {
  int device;
  bool is_private = false, capturing = false;
  emulator::Graph queued = {}, captured = {};
};

namespace emulator {
namespace {

constexpr int kMapped = -1;

struct Allocation {
  char* begin;
  size_t bytes;
  int device;
};

std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

std::deque<EmulatedStream> streams = {{0}, {1}};  // Each device's default stream comes first.
std::vector<Allocation> allocations;
int captures = 0;
bool capture_broken = false;
thread_local int current_device = 0;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

EmulatedStream& resolve(cudaStream_t stream) { return stream ? *stream : streams[current_device]; }

bool breaks_capture(bool even_if_relaxed = false) {
  const bool breaks = captures && (even_if_relaxed || capture_mode != cudaStreamCaptureModeRelaxed);
  capture_broken |= breaks;
  return breaks;
}

// To ASan, a device's memory exists only while that device works: the host and the other device cannot touch it.
void set_reachable(int device, bool reachable) {
  for (const Allocation& one : allocations) {
    if (one.device == device)
      (reachable ? __asan_unpoison_memory_region : __asan_poison_memory_region)(one.begin, one.bytes);
  }
}

cudaError_t allocate(void** memory, size_t bytes, int device) {
  const Lock lock(mutex);
  if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
  ++counts.allocations;
  *memory = memset(malloc(bytes), kPoison, bytes);
  allocations.push_back({static_cast<char*>(*memory), bytes, device});
  if (device != kMapped) set_reachable(device, false);
  return cudaSuccess;
}

cudaError_t enqueue(cudaStream_t handle, std::function<void()> work) {
  EmulatedStream& stream = resolve(handle);
  if (stream.device != current_device) return cudaErrorInvalidResourceHandle;
  (stream.capturing ? stream.captured : stream.queued).push_back(std::move(work));
  if (!complete_late) drain(&stream);
  return cudaSuccess;
}

// See __launch_bounds__ in device.h.
unsigned most_threads(const void* kernel) {
  unsigned warps = 0;
  while (static_cast<const uint8_t*>(kernel)[warps] == 0x90) ++warps;
  return warps ? warps * 32 : 1024;
}

}  // namespace

Counts counts;
bool complete_late = false;

cudaStream_t new_stream(int device) {
  const Lock lock(mutex);
  return &streams.emplace_back(EmulatedStream{device});
}

void drain(cudaStream_t handle) {
  const Lock lock(mutex);
  EmulatedStream& stream = resolve(handle);
  set_reachable(stream.device, true);
  for (const auto& work : std::exchange(stream.queued, {})) work();
  set_reachable(stream.device, false);
}

void begin_capture(cudaStream_t stream) { stream->capturing = true, ++captures; }

Graph end_capture(cudaStream_t stream) {
  if (capture_broken) fail("a call broke the capture");
  stream->capturing = false, --captures;
  return std::exchange(stream->captured, {});
}

void replay(const Graph& graph, cudaStream_t stream) {
  for (const auto& work : graph) {
    if (enqueue(stream, work) != cudaSuccess) fail("a graph was replayed on another device");
  }
}

void note_atomic(const void* address) {
  ++counts.atomics;
  for (const Allocation& one : allocations) {
    if (one.device == kMapped && uintptr_t(address) - uintptr_t(one.begin) < one.bytes)
      fail("an atomic on mapped memory");
  }
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, size_t parameter_bytes,
                   std::function<void()> thread) {
  const Lock lock(mutex);
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.y * grid.z * block.y * block.z != 1 || config.dynamicSmemBytes) {
    fail("only launches of one dimension with static shared memory are emulated");
  }
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > most_threads(kernel)) {
    return cudaErrorInvalidConfiguration;
  }
  if (parameter_bytes > 4096) return cudaErrorInvalidValue;
  ++counts.launches;
  return enqueue(config.stream, [=] { run_grid(grid.x, block.x, thread); });
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  static const char* const names[] = {"no error",
                                      "invalid argument",
                                      "invalid configuration argument",
                                      "invalid device ordinal",
                                      "invalid resource handle",
                                      "the driver is too old",
                                      "no kernel image is available",
                                      "operation not permitted when stream is capturing"};
  return names[error];
}

cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return cudaErrorInvalidDevice;
  return current_device = device, cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) { return allocate(memory, bytes, current_device); }

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags) {
  return flags & cudaHostAllocMapped ? allocate(memory, bytes, kMapped) : cudaErrorInvalidValue;
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) {
  return *on_device = on_host, cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int byte, size_t bytes, cudaStream_t stream) {
  const Lock lock(mutex);
  counts.memsets += !resolve(stream).is_private;
  return enqueue(stream, [=] { memset(memory, byte, bytes); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  *stream = new_stream(current_device);
  // A blocking stream waits for the default one, so waiting for it is waiting for the user's work.
  (*stream)->is_private = flags & cudaStreamNonBlocking;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  const Lock lock(mutex);
  EmulatedStream& stream = resolve(handle);
  if (breaks_capture(stream.capturing)) return cudaErrorStreamCaptureUnsupported;
  ++(stream.is_private ? counts.private_syncs : counts.syncs);
  drain(&stream);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const Lock lock(mutex);
  *status = resolve(stream).capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), cudaSuccess;
}
