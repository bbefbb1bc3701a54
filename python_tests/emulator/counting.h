// What the emulator counts while settings.counting is set.
#pragma once

#include <string>
#include <vector>

#include "accesses.h"

namespace emulator::counting {

struct Block {
  int64_t bytes = 0;       // its part of bytes_moved
  int64_t operations = 0;  // of whole warps: loads, stores, products, shuffles, votes and barriers
  int64_t serial_operations = 0;  // those of the busiest warp between each two barriers
  int64_t round_trips = 0;        // to memory, for which that warp waits one after another
};

struct Launch {
  std::string kernel;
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
void begin_kernel(const char* name, int64_t blocks);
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

}  // namespace emulator::counting
