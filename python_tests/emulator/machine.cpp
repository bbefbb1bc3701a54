#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "accesses.h"
#include "counting.h"

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 128 << 10;

// swapcontext makes a system call, so it only starts a fibre; every later switch is a bare jump.
struct Jump {
  void* buffer[5];
};

[[noreturn, gnu::noinline]] void jump(Jump& to) { __builtin_longjmp(to.buffer, 1); }

// Opaque, or callers would keep values in registers that this function itself leaves alone.
[[gnu::noipa]] void transfer(Jump& from, Jump& to) {
  if (__builtin_setjmp(from.buffer) == 0) jump(to);
}

enum class State { kReady, kAtWarp, kAtBlock, kDone };

struct Fibre {
  Jump start, resume;
  State state;
  int line;
  void* data;
  Combine combine;
  std::unique_ptr<char[]> stack;
};

Fibre fibres[kMaxThreads];
Jump scheduler;
ucontext_t creator;
const Launch* launch;
std::string failure;
std::mt19937_64 dice;
int repeating;  // threads of the running block

void wait(State state, int line) {
  Fibre& self = fibres[current.thread];
  self.state = state, self.line = line;
  transfer(self.resume, scheduler);
}

[[gnu::noinline]] void run_thread() {
  launch->body();
  wait(State::kDone, 0);
}

// This frame never ends, so every block can start the fibre afresh from it.
void fibre_main() {
  if (__builtin_setjmp(fibres[current.thread].start.buffer) == 0) setcontext(&creator);
  for (;;) run_thread();  // not a tail call, which would reuse the frame
}

[[gnu::noinline]] void create(int thread) {
  fibres[thread].stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  // Staggered, so that the tops of the stacks do not all fall into the same cache sets.
  context.uc_stack = {fibres[thread].stack.get(), 0, kStackBytes - thread % 64 * 192};
  makecontext(&context, fibre_main, 0);
  current.thread = thread;
  swapcontext(&creator, &context);
}

[[noreturn]] void fail(const std::string& cause) {
  throw std::runtime_error(std::string(launch->name) + ", block " + std::to_string(current.block) +
                           ": " + cause);
}

void require_converged(const Fibre* first, int count, const char* what) {
  for (const Fibre* other = first; other < first + count; ++other) {
    if (other->state == first->state && other->line == first->line) continue;
    fail(std::string("divergent ") + what + ", at lines " + std::to_string(first->line) + " and " +
         std::to_string(other->line) + " (0 is the kernel's end)");
  }
}

// Runs a warp to its next meeting. Returns whether it can go on without the others.
bool step_warp(int warp) {
  Fibre* lanes = fibres + warp * 32;
  const auto order = static_cast<int>(dice() % 32);
  for (int i = 0; i < 32; ++i) {
    current.thread = warp * 32 + (i ^ order);
    transfer(scheduler, lanes[i ^ order].resume);
    if (!failure.empty()) fail(failure);
  }
  require_converged(lanes, 32, "warp");
  if (settings.counting) counting::end_warp_step();
  if (lanes->state != State::kAtWarp) return false;
  void* data[32];
  for (int i = 0; i < 32; ++i) data[i] = lanes[i].data;
  lanes->combine(data);
  return true;
}

void run_block() {
  begin_block(launch->shared_bytes, launch->threads);
  for (int i = 0; i < launch->threads; ++i) fibres[i].resume = fibres[i].start;
  do {
    std::vector<int> ready(launch->threads / 32);
    std::iota(ready.begin(), ready.end(), 0);
    while (!ready.empty()) {
      // Long turns let one warp get far ahead of another.
      const auto warp = ready.begin() + dice() % ready.size();
      bool more = true;
      for (uint64_t turn = 1 << dice() % 10; more && turn > 0; --turn) more = step_warp(*warp);
      if (!more) ready.erase(warp);
    }
    require_converged(fibres, launch->threads, "barrier");
    pass_barrier();
  } while (fibres[0].state != State::kDone);
}

}  // namespace

void run(const Launch& kernel) {
  launch = &kernel;
  failure.clear();
  current = {0, 0, static_cast<int>(kernel.blocks)};
  if (kernel.threads > kMaxThreads || kernel.threads % 32 || kernel.blocks > INT32_MAX ||
      kernel.shared_bytes + 1024 > static_cast<size_t>(settings.shared_bytes)) {
    fail("the launch is over the chip's limits");
  }
  for (int i = 0; i < kernel.threads; ++i) {
    if (!fibres[i].stack) create(i);
  }
  dice.seed(settings.seed++);
  std::vector<int> blocks(kernel.blocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), dice);
  const auto fitting = static_cast<int>(settings.shared_bytes / (kernel.shared_bytes + 1024));
  begin_kernel(kernel.name, kernel.blocks, std::min(kernel.resident, fitting));
  for (size_t i = 0; i < blocks.size(); ++i) {
    current.block = blocks[i], repeating = 0;
    run_block();
    if (repeating % kernel.threads) fail("only some of its threads run again");
    if (repeating) blocks.push_back(static_cast<int>(blocks.size()));
  }
}

void run_again() { ++repeating; }

void trap(const std::string& cause, int line) {
  failure =
      cause + ", in thread " + std::to_string(current.thread) + " at line " + std::to_string(line);
  jump(scheduler);
}

void meet_block(int line) { wait(State::kAtBlock, line); }

void meet_warp(int line, void* data, Combine combine) {
  fibres[current.thread].data = data, fibres[current.thread].combine = combine;
  wait(State::kAtWarp, line);
}

}  // namespace emulator
