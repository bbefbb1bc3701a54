#include "accesses.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "counting.h"
#include "machine.h"
#include "ordering.h"

namespace emulator {
namespace {

constexpr size_t kMaxShared = 228 << 10;
constexpr int16_t kNobody = -1, kSeveral = -2, kInFlight = -3;
constexpr int16_t kWholeWarp = 1024;  // plus its number: some of its lanes, before its last barrier

struct Region {
  uintptr_t begin, end;
};
std::vector<Region> regions;

alignas(128) char shared[kMaxShared];
size_t shared_size;

// Who has used a word of shared memory since the block's last barrier.
struct Users {
  uint32_t epoch, warp_epoch;
  int16_t warp, reader, writer, adder;
};
Users users[kMaxShared / 4];
uint32_t epoch, warp_epochs[32];

struct Copy {
  void* to;
  const void* from;  // null for zeros
  size_t bytes;
  int group;
};
struct Copies {
  std::vector<Copy> waiting;
  int groups;
};
Copies copies[1024];

Users& users_of(size_t word) {
  Users& u = users[word];
  const auto warp = static_cast<int16_t>(current.thread / 32);
  if (u.epoch != epoch) {
    u = {epoch, 0, warp, kNobody, u.writer == kInFlight ? kInFlight : kNobody, kNobody};
  } else if (u.warp != warp) {
    u.warp = kSeveral;
  } else if (u.warp_epoch != warp_epochs[warp]) {
    for (int16_t* user : {&u.reader, &u.writer, &u.adder}) {
      if (*user != kNobody && *user != kInFlight) *user = kWholeWarp + warp;
    }
  }
  u.warp_epoch = warp_epochs[warp];
  return u;
}

size_t word_of(const void* address) { return (static_cast<const char*>(address) - shared) / 4; }

void check_race(const void* address, size_t bytes, Access access, int line) {
  const auto me = static_cast<int16_t>(current.thread);
  const auto other = [&](int16_t user) {
    return user != kNobody && user != me && user != kWholeWarp + me / 32;
  };
  for (size_t word = word_of(address); word < word_of(address) + (bytes + 3) / 4; ++word) {
    Users& u = users_of(word);
    if (u.writer == kInFlight) trap("shared memory is used before its copy was waited for", line);
    if (other(u.writer) || (!is_read(access) && other(u.reader)) ||
        (access != Access::kAtomic && other(u.adder))) {
      trap("race in shared memory", line);
    }
    int16_t& user = is_read(access) ? u.reader : access == Access::kWrite ? u.writer : u.adder;
    user = other(user) ? kSeveral : me;
  }
}

void check_bounds(uintptr_t begin, size_t bytes, int line) {
  for (Region& region : regions) {
    if (begin < region.begin || begin + bytes > region.end) continue;
    return std::swap(region, regions.front());  // the next access probably goes there too
  }
  trap("out-of-bounds access to global memory", line);
}

}  // namespace

void allow(const void* begin, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(begin);
  regions.push_back({address, address + bytes});
}

void forget_allowed() { regions.clear(); }

void begin_kernel(const char* name, int64_t blocks, int resident) {
  ordering::begin_kernel();
  if (settings.counting) counting::begin_kernel(name, blocks, resident);
}

void begin_block(size_t shared_bytes, int threads) {
  shared_size = shared_bytes;
  std::memset(shared, 0xff, shared_bytes);  // NaN in every format
  std::fill_n(users, (shared_bytes + 3) / 4, Users{epoch++, 0, 0, kNobody, kNobody, kNobody});
  for (int i = 0; i < threads; ++i) copies[i].waiting.clear(), copies[i].groups = 0;
  ordering::begin_block(threads);
  if (settings.counting) counting::begin_block();
}

void pass_barrier() {
  ++epoch;
  ordering::pass_barrier();
  if (settings.counting) counting::pass_barrier();
}

void pass_warp_barrier() { ++warp_epochs[current.thread / 32]; }

void* shared_memory() { return shared; }

bool is_shared(const void* address) { return address >= shared && address < shared + kMaxShared; }

void touch(const void* address, size_t bytes, size_t alignment, Access access, int line) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  if (begin % alignment) trap("misaligned access", line);
  const bool on_chip = is_shared(address);
  if (on_chip) {
    if (word_of(address) * 4 + bytes > shared_size)
      trap("out-of-bounds access to shared memory", line);
    check_race(address, bytes, access, line);
  } else {
    check_bounds(begin, bytes, line);
    ordering::access(begin, bytes, access, line);
  }
  if (settings.counting)
    counting::record({__builtin_return_address(0), line, access, on_chip, begin, bytes});
}

void start_copy(void* to, const void* from, size_t bytes, bool valid, int line) {
  if (!is_shared(to) || is_shared(from)) trap("a copy must go from global to shared memory", line);
  if (valid) touch(from, bytes, bytes, Access::kCopy, line);
  touch(to, bytes, bytes, Access::kWrite, line);
  for (size_t word = word_of(to); word < word_of(to) + bytes / 4; ++word)
    users_of(word).writer = kInFlight;
  Copies& own = copies[current.thread];
  own.waiting.push_back({to, valid ? from : nullptr, bytes, own.groups});
}

void commit_copies() { ++copies[current.thread].groups; }

void land_copies(int pending) {
  Copies& own = copies[current.thread];
  auto copy = own.waiting.begin();
  for (; copy != own.waiting.end() && copy->group < own.groups - pending; ++copy) {
    copy->from ? std::memcpy(copy->to, copy->from, copy->bytes)
               : std::memset(copy->to, 0, copy->bytes);
    for (size_t word = word_of(copy->to); word < word_of(copy->to) + copy->bytes / 4; ++word) {
      users_of(word).writer = static_cast<int16_t>(current.thread);
    }
  }
  own.waiting.erase(own.waiting.begin(), copy);
}

}  // namespace emulator
