// A hostile CUDA machine on the host. Each thread of a block is a fibre, which runs until it meets
// others. Blocks, warps and lanes take their turns in seeded random order.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace emulator {

struct Settings {
  int multiprocessors = 4;
  int shared_bytes = 228 << 10;  // for each multiprocessor
  uint64_t seed = 0;
  bool counting = false;
  bool lists_sites = false;  // for this and the next, see ordering.h
  std::string removed_site;
};
inline Settings settings;

struct Launch {
  const char* name;
  int64_t blocks;
  int threads, resident;  // the latter is the most blocks on a multiprocessor
  size_t shared_bytes;
  std::function<void()> body;
};

// Throws std::runtime_error if the kernel breaks a rule.
void run(const Launch&);

// The rest is for the running thread.
struct Position {
  int thread, block, blocks;
};
inline Position current;

[[noreturn]] void trap(const std::string& cause, int line);

// The block's next turn runs as a new block, since on a GPU any block could take it.
void run_again();

void meet_block(int line);

// Waits for all 32 lanes. Then `combine` sees every lane's `data`, once, before any goes on.
using Combine = void (*)(void* const* data);
void meet_warp(int line, void* data, Combine combine);

}  // namespace emulator
