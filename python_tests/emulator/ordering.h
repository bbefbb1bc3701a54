// Races in global memory. Within a launch, a thread may use what another has written only after
//
//   a barrier                                       in the same block
//   the writer's fence, its atomic, then the        in another block, where a barrier extends each
//   reader's atomic on that word, and its fence     fence to its whole block
//
// Reads leave no record. Blocks and warps run in random order, so a read that races with a write
// often comes second.
#pragma once

#include <set>
#include <string>

#include "accesses.h"

namespace emulator::ordering {

// For the scheduler.
void begin_kernel();
void begin_block(int threads);
void pass_barrier();

// For the running thread.
void access(uintptr_t address, size_t bytes, Access, int line);
// Its last atomic has seen only the first releases of that word, though later ones have run.
void observe_only(size_t releases);
void fence();

// Tests take out one fence or atomic at a time, and expect a failure. A site is "file:line".
inline std::set<std::string> sites;  // those that have run while settings.lists_sites
bool is_removed(const char* file, int line);

}  // namespace emulator::ordering
