// The emulator's memory: bounds, alignment, races in shared memory, late copies, and counts.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace emulator {

// Global memory is only what has been allowed since it was last forgotten.
void allow(const void* begin, size_t bytes);
void forget_allowed();

struct Counts {
  std::string kernel;
  int64_t bytes_asked = 0;     // distinct bytes in each warp-wide read of global memory
  int64_t bytes_moved = 0;     // the 32-byte sectors that hold them
  int64_t bytes_wide = 0;      // those of the former that came 16 at a time
  int64_t bank_conflicts = 0;  // extra passes over shared memory
  std::vector<int64_t> bytes_by_block;
};
inline std::vector<Counts> counts;  // one for each launch, while settings.counting

// For the scheduler.
void begin_kernel(const char* name, int64_t blocks);
void begin_block(size_t shared_bytes, int threads);
void pass_barrier();
void count_warp_accesses();

// For the running thread.
enum class Access { kRead, kWrite, kAtomic };
void* shared_memory();
bool is_shared(const void* address);
void touch(const void* address, size_t bytes, size_t alignment, Access, int line);
void start_copy(void* to, const void* from, bool valid, int line);
void commit_copies();
void land_copies(int pending);

}  // namespace emulator
