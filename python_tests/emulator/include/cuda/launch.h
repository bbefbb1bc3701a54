// csrc/cuda/launch.h, emulated.
#pragma once

#include <type_traits>

#include "machine.h"
#include "sfi/sfi.h"

namespace emulator {
// Runs the launch, or adds it to the graph that is being captured.
void enqueue(Launch);
}  // namespace emulator

namespace sfi::cuda {

struct Chip {
  int multiprocessors = emulator::settings.multiprocessors;
  int shared_bytes = emulator::settings.shared_bytes;
  explicit Chip(const sfi_context&) {}
};

struct Scope {
  Scope(const sfi_context&, const char*) {}
};

template <class Kernel>
void launch(const sfi_context&, int64_t blocks, size_t shared_bytes,
            const typename Kernel::Params& params) {
  static_assert(sizeof params <= 4096, "the limit on a kernel's parameters");
  if (blocks == 0) return;
  const auto body = [params] {
    if constexpr (std::is_void_v<decltype(Kernel::run(params))>) {
      Kernel::run(params);
    } else if (Kernel::run(params)) {
      emulator::run_again();
    }
  };
  emulator::enqueue(
      {Kernel::kName, blocks, Kernel::kThreads, Kernel::kResident, shared_bytes, body});
}

}  // namespace sfi::cuda
