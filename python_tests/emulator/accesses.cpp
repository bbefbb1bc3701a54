#include "accesses.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <tuple>

#include "machine.h"

namespace emulator {
namespace {

constexpr size_t kMaxShared = 228 << 10;
constexpr int16_t kNobody = -1, kSeveral = -2, kInFlight = -3;

struct Region {
  uintptr_t begin, end;
};
std::vector<Region> regions;

alignas(128) char shared[kMaxShared];
size_t shared_size;

// Who has used a word of shared memory since the last barrier. Only a barrier orders two threads.
struct Users {
  uint32_t epoch;
  int16_t reader, writer, adder;
};
Users users[kMaxShared / 4];
uint32_t epoch;

struct Copy {
  void* to;
  const void* from;  // null for zeros
  int group;
};
struct Copies {
  std::vector<Copy> waiting;
  int groups;
};
Copies copies[1024];

struct Record {
  int line, lane;
  uintptr_t address;
  size_t bytes;
  bool shared;
};
std::vector<Record> records;  // of the running warp, since its lanes last met

Users& users_of(size_t word) {
  Users& u = users[word];
  if (u.epoch != epoch) u = {epoch, kNobody, u.writer == kInFlight ? kInFlight : kNobody, kNobody};
  return u;
}

size_t word_of(const void* address) { return (static_cast<const char*>(address) - shared) / 4; }

void check_race(const void* address, size_t bytes, Access access, int line) {
  const auto me = static_cast<int16_t>(current.thread);
  const auto other = [&](int16_t user) { return user != kNobody && user != me; };
  for (size_t word = word_of(address); word < word_of(address) + (bytes + 3) / 4; ++word) {
    Users& u = users_of(word);
    if (u.writer == kInFlight) trap("shared memory is used before its copy was waited for", line);
    if (other(u.writer) || (access != Access::kRead && other(u.reader)) ||
        (access != Access::kAtomic && other(u.adder))) {
      trap("race in shared memory", line);
    }
    int16_t& user = access == Access::kRead    ? u.reader
                    : access == Access::kWrite ? u.writer
                                               : u.adder;
    user = other(user) ? kSeveral : me;
  }
}

void check_global(uintptr_t begin, size_t bytes, int line) {
  for (Region& region : regions) {
    if (begin < region.begin || begin + bytes > region.end) continue;
    return std::swap(region, regions.front());  // the next access probably goes there too
  }
  trap("out-of-bounds access to global memory", line);
}

void count_global(const std::vector<Record>& lanes) {
  std::set<uintptr_t> addresses, sectors;
  const size_t bytes = lanes[0].bytes;
  for (const Record& r : lanes) {
    addresses.insert(r.address);
    for (uintptr_t s = r.address / 32; s <= (r.address + bytes - 1) / 32; ++s) sectors.insert(s);
  }
  Counts& c = counts.back();
  c.bytes_asked += addresses.size() * bytes;
  c.bytes_wide += bytes == 16 ? addresses.size() * bytes : 0;
  c.bytes_moved += sectors.size() * 32;
  c.bytes_by_block[current.block] += sectors.size() * 32;
}

// Shared memory serves 128 bytes in a pass: a warp of words, a half of pairs, a quarter of fours.
void count_shared(const std::vector<Record>& lanes) {
  const size_t words = std::clamp<size_t>(lanes[0].bytes / 4, 1, 4);
  std::map<size_t, std::map<uintptr_t, std::set<uintptr_t>>> passes;
  for (const Record& r : lanes) {
    for (uintptr_t w = r.address / 4; w < r.address / 4 + words; ++w) {
      passes[r.lane * words / 32][w % 32].insert(w);
    }
  }
  for (const auto& [pass, banks] : passes) {
    size_t deepest = 0;
    for (const auto& [bank, distinct] : banks) deepest = std::max(deepest, distinct.size());
    counts.back().bank_conflicts += deepest - 1;
  }
}

}  // namespace

void allow(const void* begin, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(begin);
  regions.push_back({address, address + bytes});
}

void forget_allowed() { regions.clear(); }

void begin_kernel(const char* name, int64_t blocks) {
  records.clear();
  if (settings.counting) counts.push_back({name, 0, 0, 0, 0, std::vector<int64_t>(blocks)});
}

void begin_block(size_t shared_bytes, int threads) {
  shared_size = shared_bytes;
  std::memset(shared, 0xff, shared_bytes);  // NaN in every format
  std::fill_n(users, (shared_bytes + 3) / 4, Users{++epoch, kNobody, kNobody, kNobody});
  for (int i = 0; i < threads; ++i) copies[i].waiting.clear(), copies[i].groups = 0;
}

void pass_barrier() { ++epoch; }

// The lanes' n-th visits to a line of source form one instruction.
void count_warp_accesses() {
  if (records.empty()) return;
  std::map<std::tuple<int, bool, size_t, int>, int> visits;
  std::map<std::tuple<int, bool, size_t, int>, std::vector<Record>> instructions;
  for (const Record& r : records) {
    const int visit = visits[{r.line, r.shared, r.bytes, r.lane}]++;
    instructions[{r.line, r.shared, r.bytes, visit}].push_back(r);
  }
  for (const auto& [key, lanes] : instructions)
    lanes[0].shared ? count_shared(lanes) : count_global(lanes);
  records.clear();
}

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
    check_global(begin, bytes, line);
  }
  if (settings.counting && (on_chip || access == Access::kRead)) {
    records.push_back({line, current.thread % 32, begin, bytes, on_chip});
  }
}

void start_copy(void* to, const void* from, bool valid, int line) {
  if (!is_shared(to) || is_shared(from)) trap("a copy must go from global to shared memory", line);
  if (valid) touch(from, 16, 16, Access::kRead, line);
  touch(to, 16, 16, Access::kWrite, line);
  for (size_t word = word_of(to); word < word_of(to) + 4; ++word) users_of(word).writer = kInFlight;
  Copies& own = copies[current.thread];
  own.waiting.push_back({to, valid ? from : nullptr, own.groups});
}

void commit_copies() { ++copies[current.thread].groups; }

void land_copies(int pending) {
  Copies& own = copies[current.thread];
  auto copy = own.waiting.begin();
  for (; copy != own.waiting.end() && copy->group < own.groups - pending; ++copy) {
    copy->from ? std::memcpy(copy->to, copy->from, 16) : std::memset(copy->to, 0, 16);
    for (size_t word = word_of(copy->to); word < word_of(copy->to) + 4; ++word) {
      users_of(word).writer = static_cast<int16_t>(current.thread);
    }
  }
  own.waiting.erase(own.waiting.begin(), copy);
}

}  // namespace emulator
