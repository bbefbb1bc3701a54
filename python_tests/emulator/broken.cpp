// Kernels with one mistake each, to test that the emulator notices.
#include <map>

#include "cuda/hw.h"

namespace hw = sfi::cuda::hw;

// Each of two blocks writes a word, and the one that finishes last reads both.
static void hand_over(int32_t* words, const std::string& kind) {
  if (hw::thread() == 40) hw::store(words + 1 + hw::block(), 1);
  if (kind != "blocks without a barrier") hw::sync_block();
  if (hw::thread() != 0) return;
  if (kind != "blocks without a fence") hw::fence();
  if (hw::take_ticket(words) == 0) return;
  if (kind != "blocks without a second fence") hw::fence();
  hw::load(words + 2 - hw::block());
}

// The first two blocks to start write a word each. The third waits for `awaited` of them, and reads
// both.
static void wait_and_read(int32_t* words, int32_t awaited) {
  if (hw::thread() != 0) return;
  if (const int32_t task = hw::take_ticket(words); task < 2) {
    hw::store(words + 2 + task, 1), hw::fence(), hw::atomic_add(words + 1, 1);
    return;
  }
  hw::wait_until(words + 1, awaited), hw::fence();
  hw::load(words + 2), hw::load(words + 3);
}

// 512 loads, eight of them in flight together.
static void load_in_a_loop(const uint4* global) {
  SFI_UNROLL_BY(4)
  for (int i = 0; i < 512; i += 2) {
    SFI_UNROLL
    for (int j = i; j < i + 2; ++j) hw::load(global + 2 * j);
  }
}

void run_broken_kernel(const std::string& kind) {
  static uint4 global[1024];
  auto* words = reinterpret_cast<int32_t*>(global);
  auto* tile = hw::shared<uint4>();
  const auto copy = [=] { hw::copy_async(tile + hw::thread(), global, true), hw::commit_copies(); };
  const std::map<std::string, std::function<void()>> kernels = {
      {"misaligned", [=] { hw::load(reinterpret_cast<uint4*>(words + 1)); }},
      {"global bounds", [=] { hw::load(global + 1024 - 63 + hw::thread()); }},
      {"shared bounds", [=] { hw::store(tile + 193 + hw::thread(), uint4{}); }},
      {"no wait", [=] { copy(), hw::sync_block(), hw::load(tile); }},
      {"short wait", [=] { copy(), hw::wait_copies<1>(), hw::sync_block(), hw::load(tile); }},
      {"no barrier", [=] { copy(), hw::wait_copies<0>(), hw::load(tile + 63 - hw::thread()); }},
      {"overwrite",
       [=] { hw::load(tile), hw::thread() == 40 ? hw::store(tile, uint4{}) : void(); }},
      {"divergent barrier", [] { hw::thread() < 32 ? hw::sync_block() : void(); }},
      {"divergent shuffle", [] { hw::thread() % 2 ? hw::shuffle(1, 0) : 0; }},
      {"too large", [] {}},
      {"no warp barrier",
       [=] {
         hw::store(tile + hw::thread(), uint4{});
         hw::ballot(true), hw::load(tile + (hw::thread() ^ 1));
       }},
      {"warp barrier between warps",
       [=] {
         hw::store(tile + hw::thread(), uint4{});
         hw::sync_warp(), hw::load(tile + hw::thread()), hw::load(tile + (hw::thread() ^ 32));
       }},
      {"no global barrier",
       [=] { hw::store(words + hw::thread(), 1), hw::load(words + (hw::thread() ^ 32)); }},
      {"blocks without a fence", [=] { hand_over(words, kind); }},
      {"blocks without a second fence", [=] { hand_over(words, kind); }},
      {"blocks without a barrier", [=] { hand_over(words, kind); }},
      {"blocks in good order", [=] { hand_over(words, kind); }},
      {"tasks that wait for too few", [=] { wait_and_read(words, 1); }},
      {"tasks that wait for too many", [=] { wait_and_read(words, 3); }},
      {"tasks in good order", [=] { wait_and_read(words, 2); }},
      {"loop", [=] { load_in_a_loop(global); }},
      // Legal, but slow: a warp reads 32 sectors for 128 bytes, and writes 32 words to one bank.
      {"strided",
       [=] {
         hw::store(hw::shared<int32_t>() + hw::thread() % 32 * 32 + hw::thread() / 32,
                   hw::load(words + hw::thread() * 8));
       }},
  };
  emulator::forget_allowed();
  emulator::allow(global, sizeof global);
  words[0] = words[1] = 0;
  const int blocks = kind.rfind("blocks", 0) == 0 ? 2 : kind.rfind("tasks", 0) == 0 ? 3 : 1;
  emulator::run(
      {"broken", blocks, 64, 1, kind == "too large" ? size_t{1} << 20 : 4096, kernels.at(kind)});
}
