#include "ordering.h"

#include <algorithm>
#include <map>
#include <vector>

#include "machine.h"
#include "page_map.h"

namespace emulator::ordering {
namespace {

// A point in one thread's run.
struct Moment {
  int32_t block;
  uint32_t barriers;
  int16_t thread;
  uint16_t fences;

  bool precedes(const Moment& later) const {
    return block == later.block &&
           (barriers < later.barriers || (thread == later.thread && fences <= later.fences));
  }
};

struct Write {
  Moment moment;
  uint8_t bytes;  // a bit for each of the word's
  bool is_atomic;
};

struct Thread {
  uint16_t fences;
  Moment before_fence;  // the last one
  uintptr_t observed;   // the word of its last atomic
  size_t releases;      // of that word, which it has seen
};

struct Acquisition {
  Moment moment;
  uintptr_t word;
  size_t releases;
};

PageMap<Write, 4> writes;                           // the launch's last to each word
std::map<uintptr_t, std::vector<Moment>> releases;  // by the word of their atomic
std::vector<Acquisition> acquisitions;              // of the running block
Thread threads[1024];
uint32_t barriers;

Moment now() {
  return {current.block, barriers, static_cast<int16_t>(current.thread),
          threads[current.thread].fences};
}

bool is_visible(const Moment& write) {
  if (write.precedes(now())) return true;
  for (const Acquisition& acquisition : acquisitions) {
    if (!acquisition.moment.precedes(now())) continue;
    const std::vector<Moment>& all = releases[acquisition.word];
    for (size_t i = 0; i < std::min(all.size(), acquisition.releases); ++i) {
      if (write.precedes(all[i])) return true;
    }
  }
  return false;
}

}  // namespace

void begin_kernel() { writes.clear(), releases.clear(); }

void begin_block(int count) {
  std::fill_n(threads, count, Thread{});
  acquisitions.clear();
  barriers = 0;
}

void pass_barrier() { ++barriers; }

void access(uintptr_t address, size_t size, Access access, int line) {
  if (is_read(access) && !writes.find(address)) return;
  const bool is_atomic = access == Access::kAtomic;
  const auto bytes = static_cast<uint8_t>(size < 4 ? ((1 << size) - 1) << address % 4 : 15);
  for (uintptr_t word = address; word < address + size; word += 4) {
    Write& last = writes[word];
    if ((last.bytes & bytes) && !(is_atomic && last.is_atomic) && !is_visible(last.moment)) {
      trap("race in global memory with a write by thread " + std::to_string(last.moment.thread) +
               " of block " + std::to_string(last.moment.block),
           line);
    }
    if (!is_read(access)) last = {now(), bytes, is_atomic};
  }
  if (!is_atomic) return;
  Thread& self = threads[current.thread];
  if (self.fences) releases[address].push_back(self.before_fence);
  self.observed = address, self.releases = SIZE_MAX;
}

void observe_only(size_t count) { threads[current.thread].releases = count; }

void fence() {
  Thread& self = threads[current.thread];
  self.before_fence = now();
  ++self.fences;
  if (self.observed) acquisitions.push_back({now(), self.observed, self.releases});
}

bool is_removed(const char* file, int line) {
  if (!settings.lists_sites && settings.removed_site.empty()) return false;
  const std::string site = file + (":" + std::to_string(line));
  if (settings.lists_sites) sites.insert(site);
  return site == settings.removed_site;
}

}  // namespace emulator::ordering
