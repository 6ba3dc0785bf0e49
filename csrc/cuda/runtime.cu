#include <dlfcn.h>

#include <map>

#include "cuda/launch.cuh"
#include "cuda/runtime.h"

namespace safeops::gpu {
namespace {

constexpr int kSlotsAtOnce = 32;

// Otherwise these calls would invalidate a capture that is under way, in this thread or another.
class RelaxedCapture {
 public:
  RelaxedCapture() { require(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// On a stream of our own, so that it waits for none of the user's work.
void zero_now(int device, void* memory, size_t bytes) {
  static auto& streams = *new std::map<int, cudaStream_t>;
  cudaStream_t& stream = streams[device];
  if (!stream) require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  require(cudaMemsetAsync(memory, 0, bytes, stream));
  require(cudaStreamSynchronize(stream));
}

// The driver's own calls, found at run time so that the module loads on a machine without one.
struct Contexts {
  int (*get)(void**) = nullptr;
  int (*set)(void*) = nullptr;

  Contexts() {
    if (void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
      get = reinterpret_cast<decltype(get)>(dlsym(driver, "cuCtxGetCurrent"));
      set = reinterpret_cast<decltype(set)>(dlsym(driver, "cuCtxSetCurrent"));
    }
  }
};

const Contexts& contexts() {
  static const Contexts found;
  return found;
}

}  // namespace

OnDevice::OnDevice(int device) : device_(device) {
  require(cudaGetDevice(&before_));
  void* context = nullptr;
  had_no_context_ = contexts().get && contexts().set && contexts().get(&context) == 0 && !context;
  if (had_no_context_ || before_ != device_) require(cudaSetDevice(device_));
}

OnDevice::~OnDevice() {
  // A thread that has not used CUDA counts as being on card 0, and switching back would start a context there.
  if (had_no_context_) {
    contexts().set(nullptr);
  } else if (before_ != device_) {
    cudaSetDevice(before_);
  }
}

std::vector<Slot> allocate_slots(int device) {
  const OnDevice current(device);
  const RelaxedCapture relaxed;
  void *claims, *on_host, *on_device;
  require(cudaMalloc(&claims, kSlotsAtOnce * sizeof(uint32_t)));
  zero_now(device, claims, kSlotsAtOnce * sizeof(uint32_t));
  require(cudaHostAlloc(&on_host, kSlotsAtOnce * sizeof(Mailbox), cudaHostAllocMapped | cudaHostAllocPortable));
  memset(on_host, 0, kSlotsAtOnce * sizeof(Mailbox));
  require(cudaHostGetDevicePointer(&on_device, on_host, 0));
  std::vector<Slot> slots;
  for (int i = 0; i < kSlotsAtOnce; ++i) {
    slots.push_back({device, static_cast<uint32_t*>(claims) + i, static_cast<Mailbox*>(on_host) + i,
                     static_cast<Mailbox*>(on_device) + i});
  }
  return slots;
}

void clear_claim(const Slot& slot) {
  const OnDevice current(slot.device);
  const RelaxedCapture relaxed;
  zero_now(slot.device, slot.claim, sizeof(uint32_t));
}

bool is_capturing(Place place) {
  // The default stream cannot be captured, and asking about it during a capture elsewhere is an error.
  if (!place.stream) return false;
  cudaStreamCaptureStatus status;
  require(cudaStreamIsCapturing(static_cast<cudaStream_t>(place.stream), &status));
  return status != cudaStreamCaptureStatusNone;
}

void wait(Place place) {
  const OnDevice current(place.device);
  const RelaxedCapture relaxed;
  // Waiting would abort the capture. torch drains the device before it starts one.
  if (!is_capturing(place)) require(cudaStreamSynchronize(static_cast<cudaStream_t>(place.stream)));
}

}  // namespace safeops::gpu
