// What the emulator counts while settings.counting is set.
#pragma once

#include <string>
#include <vector>

#include "accesses.h"
#include "machine.h"

namespace emulator::counting {

struct Block {
  int64_t bytes = 0;       // its part of bytes_moved
  int64_t operations = 0;  // of whole warps: loads, stores, products, shuffles, votes and barriers
  int64_t serial_operations = 0;  // those of the busiest warp between each two barriers
  int64_t round_trips = 0;        // to memory, for which that warp waits one after another
  int64_t phase = 0;              // Blocks of one phase have waited for all of the phase before.
};

struct Launch {
  std::string kernel;
  int resident = 1;            // blocks that a multiprocessor is sure to hold at once
  int64_t bytes_asked = 0;     // distinct bytes in each warp-wide read of global memory
  int64_t bytes_moved = 0;     // the 32-byte sectors that hold them
  int64_t bytes_wide = 0;      // those of the former that came 16 at a time
  int64_t bytes_fresh = 0;     // sectors that no counted access has used before: the DRAM's part
  int64_t bytes_written = 0;   // in sectors
  int64_t bank_conflicts = 0;  // extra passes over shared memory
  std::vector<Block> blocks;
};

// The launches since the last call.
std::vector<Launch> take();

// For the scheduler.
void begin_kernel(const char* name, int64_t blocks, int resident);
void begin_block();
void end_warp_step();
void pass_barrier();

// For the running thread.
struct Record {
  const void* site;  // in the host's machine code
  int line;
  Access access;
  bool is_shared;
  uintptr_t address;
  size_t bytes;
};
void record(const Record&);
void wait_for_memory();
void wait_for_blocks(int32_t count);

// How the innermost loop is unrolled, which decides how many of its loads are in flight together.
struct Unrolling {
  int turns = 1;       // of the nearest loop that is not unrolled whole
  uint32_t whole = 0;  // numbers this run of the loops inside it that are; 0 without any
};
inline Unrolling unrollings[1024];
inline uint32_t whole_runs[1024];

// Lives as long as a loop that is unrolled by `count`, or whole for 0.
class Loop {
 public:
  explicit Loop(int count) : outer_(unrollings[current.thread]) {
    if (count) unrollings[current.thread] = {count, 0};
    if (!count && !outer_.whole) unrollings[current.thread].whole = ++whole_runs[current.thread];
  }
  ~Loop() { unrollings[current.thread] = outer_; }

 private:
  const Unrolling outer_;
};

}  // namespace emulator::counting
