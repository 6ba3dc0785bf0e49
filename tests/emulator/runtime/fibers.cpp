// Runs a grid, one block at a time, with a fiber for each thread. A thread runs until it ends or reaches a barrier,
// a shuffle, a vote or an atomic. The seed picks the order of blocks and who runs next; warps run in long bursts, so
// that one gets far ahead of another wherever no barrier holds it back.
#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#include "emulator.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;
extern char shared_memory_begin[], shared_memory_end[];

// swapcontext() makes a system call at every switch. This saves what the x86-64 ABI has a callee keep, and no more.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .hidden switch_stack
  .globl switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {
namespace {

// Room for a sanitizer's report. The odd size keeps the stacks' tops out of one cache set.
constexpr size_t kStackBytes = (256 << 10) + 1088;

struct Context {
  void* resume;
  const void* stack;
  size_t stack_bytes;
};

// Counts arrivals at one barrier, and checks that they all came by the same call.
struct Arrivals {
  unsigned count, round;
  int line;

  bool completed_by(int at_line, unsigned expected) {
    if (count && line != at_line) fail("threads wait at different barriers or shuffles");
    line = at_line;
    if (++count < expected) return false;
    count = 0, ++round;
    return true;
  }
};

struct Warp {
  uint32_t ready;
  Arrivals arrivals;
  Meeting meetings[2];  // A lane may reach the next meeting before another has read this one.
};

std::mt19937_64 chance;
Context scheduler, fibers[1024];
const std::function<void()>* kernel;

Warp warps[32];
uint32_t ready_warps;
unsigned finished;
Arrivals barrier;
bool barrier_votes[2];
bool change_warp;

void switch_to(Context& from, const Context& to) {
  __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes);
  switch_stack(&from.resume, to.resume);
}

void resumed() { __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes); }

void suspend() {
  switch_to(fibers[threadIdx.x], scheduler);
  resumed();
}

// A fiber serves the same thread number of every block of every launch.
void serve() {
  for (resumed();; suspend()) (*kernel)(), ++finished;
}

Context new_fiber() {
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED) fail("no memory for a thread's stack");
  // Six registers for switch_stack to pop, the address that it returns to, and a null one that ends backtraces.
  void** frame = reinterpret_cast<void**>(static_cast<char*>(stack) + kStackBytes) - 8;
  frame[6] = reinterpret_cast<void*>(serve);
  return {frame, stack, kStackBytes};
}

void wake(unsigned warp, uint32_t lanes) { warps[warp].ready |= lanes, ready_warps |= 1u << warp; }

void wake_block() {
  for (unsigned first = 0; first < blockDim.x; first += 32)
    wake(first / 32, ~0u >> (32 - std::min(blockDim.x - first, 32u)));
}

unsigned any_bit(uint32_t bits, uint64_t dice) {
  for (unsigned skip = (dice & 0xffff) * __builtin_popcount(bits) >> 16; skip; --skip) bits &= bits - 1;
  return __builtin_ctz(bits);
}

void run_block() {
  // Not memset, which ASan would stop at the red zones between the variables.
  void* at = shared_memory_begin;
  size_t bytes = uintptr_t(shared_memory_end) - uintptr_t(shared_memory_begin);
  asm volatile("rep stosb" : "+D"(at), "+c"(bytes) : "a"(kPoison) : "memory");

  finished = 0, change_warp = true;
  wake_block();
  for (unsigned warp = 0; ready_warps;) {
    const uint64_t dice = chance();
    if (change_warp || !warps[warp].ready || (dice >> 32) % 256 == 0) warp = any_bit(ready_warps, dice >> 16);
    change_warp = false;
    const unsigned lane = any_bit(warps[warp].ready, dice);
    if (!(warps[warp].ready &= ~(1u << lane))) ready_warps &= ~(1u << warp);
    threadIdx.x = warp * 32 + lane;
    switch_to(scheduler, fibers[threadIdx.x]);
    __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
  }
  if (finished < blockDim.x) fail("deadlock: some threads wait at a barrier or shuffle that the others never reach");
}

}  // namespace

std::function<void()> on_system_fence;

void seed(uint64_t seed) { chance.seed(seed); }

void fail(const char* why) {
  fprintf(stderr, "emulator: %s (block %u, thread %u)\n", why, blockIdx.x, threadIdx.x);
  _Exit(1);
}

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& thread) {
  gridDim = blocks, blockDim = threads, threadIdx = blockIdx = {0, 0, 0}, kernel = &thread;
  for (unsigned i = 0; i < threads; ++i) {
    if (!fibers[i].stack) fibers[i] = new_fiber();
  }
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0u);
  std::shuffle(order.begin(), order.end(), chance);
  for (const unsigned block : order) blockIdx.x = block, run_block();
}

const Meeting& meet_warp(uint32_t mask, uint64_t value, int line) {
  if (mask != ~0u) fail("only whole warps can shuffle or vote here");
  Warp& warp = warps[threadIdx.x / 32];
  Meeting& meeting = warp.meetings[warp.arrivals.round % 2];
  meeting.values[lane()] = value;
  meeting.nonzero = (warp.arrivals.count ? meeting.nonzero : 0) | uint32_t(value != 0) << lane();
  if (warp.arrivals.completed_by(line, 32)) wake(threadIdx.x / 32, ~0u);
  suspend();
  return meeting;
}

bool meet_block(bool value, int line) {
  bool& any = barrier_votes[barrier.round % 2];
  any = (barrier.count && any) || value;
  if (barrier.completed_by(line, blockDim.x)) wake_block(), change_warp = true;
  suspend();
  return any;
}

void before_atomic(const void* address) {
  note_atomic(address);
  wake(threadIdx.x / 32, 1u << lane()), change_warp = true;
  suspend();
}

void system_fence() {
  if (on_system_fence) on_system_fence();
}

}  // namespace emulator
