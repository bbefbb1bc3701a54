// Kernels with one mistake each, to test that the emulator notices.
#include <map>

#include "cuda/hw.h"

void run_broken_kernel(const std::string& kind) {
  namespace hw = sfi::cuda::hw;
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
      // Legal, but slow: a warp reads 32 sectors for 128 bytes, and writes 32 words to one bank.
      {"strided",
       [=] {
         hw::store(hw::shared<int32_t>() + hw::thread() % 32 * 32 + hw::thread() / 32,
                   hw::load(words + hw::thread() * 8));
       }},
  };
  emulator::forget_allowed();
  emulator::allow(global, sizeof global);
  emulator::run({"broken", 1, 64, kind == "too large" ? size_t{1} << 20 : 4096, kernels.at(kind)});
}
