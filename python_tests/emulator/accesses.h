// The emulator's memory: bounds, alignment, races in shared memory, and late copies.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

// Global memory is only what has been allowed since it was last forgotten.
void allow(const void* begin, size_t bytes);
void forget_allowed();

// For the scheduler.
void begin_kernel(const char* name, int64_t blocks, int resident);
void begin_block(size_t shared_bytes, int threads);
void pass_barrier();

// For the running thread.
enum class Access { kRead, kReadIndex, kCopy, kWrite, kAtomic };
inline bool is_read(Access access) { return access < Access::kWrite; }

void* shared_memory();
bool is_shared(const void* address);
void touch(const void* address, size_t bytes, size_t alignment, Access, int line);
void pass_warp_barrier();
void start_copy(void* to, const void* from, size_t bytes, bool valid, int line);
void commit_copies();
void land_copies(int pending);

}  // namespace emulator
