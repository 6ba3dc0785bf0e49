#include <pybind11/pybind11.h>

#include "bindings/exchange.h"
#include "cuda/runtime.h"

namespace safeops {

Place place_of(Device device) {
  if (device.type == Device::kCpu || device.type == Device::kPinned) return {};
  if (device.type != Device::kCuda) throw std::runtime_error("safeops runs on CPU tensors and on NVIDIA GPUs only");
  if (!gpu::kBuilt) {
    throw std::runtime_error(
        "this build of safeops has no CUDA kernels, because nvcc was not found when it was installed. Put nvcc on PATH "
        "or set CUDA_HOME, then rebuild: pip install --force-reinstall --no-deps --no-cache-dir <safeops' source>");
  }
  Place place = {device.index};
  if (exchange->current_stream(device.type, device.index, &place.stream)) throw pybind11::error_already_set();
  return place;
}

}  // namespace safeops
