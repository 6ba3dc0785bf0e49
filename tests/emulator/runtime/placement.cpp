// Takes the place of csrc/bindings/placement.cpp: every tensor goes to the emulated device 0.
#include "bindings/exchange.h"
#include "emulator.h"

namespace safeops {

Place place_of(Device) { return {0, nullptr}; }

}  // namespace safeops

// For ctypes.
extern "C" __attribute__((visibility("default"))) const emulator::Counts* emulator_counts() {
  return &emulator::counts;
}
