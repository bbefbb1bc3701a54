#include "counting.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "machine.h"
#include "page_map.h"

namespace emulator::counting {
namespace {

// One access of a whole warp: its lanes' n-th visits to a line of source.
struct Instruction {
  Record first;
  Unrolling unrolling;
  size_t order;  // its place among the accesses of its first lane
  std::vector<std::pair<int, uintptr_t>> lanes;
};

struct Line {
  Record first;
  int visits[32];
  std::vector<size_t> instructions;
};

struct Warp {
  int64_t operations, round_trips;  // since the last barrier
  bool has_copied;
};

struct Sector {
  uint32_t block;  // the last that used it, counted from 1 over all launches
  uint32_t warps;  // of that block
};

std::vector<Launch> launches;
PageMap<Sector, 32> sectors;
uint32_t blocks_so_far;
std::vector<int32_t> awaited;  // the counts for which the launch's blocks have waited
Warp warps[32];

// Of the running warp, since its lanes last met.
std::vector<Line> lines;
std::vector<Instruction> instructions;
size_t accesses[32];

template <class T>
void sort_distinct(std::vector<T>& values) {
  std::sort(values.begin(), values.end());
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

// Returns whether it reads a sector that its warp has not used, which the L1 cache may then lack.
bool count_global(const Instruction& instruction) {
  static std::vector<uintptr_t> addresses, used;
  addresses.clear(), used.clear();
  const size_t bytes = instruction.first.bytes;
  for (const auto& [lane, address] : instruction.lanes) {
    addresses.push_back(address);
    for (uintptr_t s = address / 32; s <= (address + bytes - 1) / 32; ++s) used.push_back(s);
  }
  sort_distinct(addresses), sort_distinct(used);

  Launch& launch = launches.back();
  const bool reads = is_read(instruction.first.access);
  const uint32_t own = 1u << current.thread / 32;
  bool misses = false;
  for (const uintptr_t number : used) {
    Sector& sector = sectors[number * 32];
    launch.bytes_fresh += reads && !sector.block ? 32 : 0;
    if (sector.block != blocks_so_far) sector = {blocks_so_far, 0};
    misses |= !(sector.warps & own);
    sector.warps |= own;
  }
  if (!reads) return launch.bytes_written += used.size() * 32, false;
  launch.bytes_asked += addresses.size() * bytes;
  launch.bytes_wide += bytes == 16 ? addresses.size() * bytes : 0;
  launch.bytes_moved += used.size() * 32;
  launch.blocks[current.block].bytes += used.size() * 32;
  return misses;
}

// Shared memory serves 128 bytes in a pass: a warp of words, a half of pairs, a quarter of fours.
void count_shared(const Instruction& instruction) {
  static std::vector<std::pair<size_t, uintptr_t>> used;
  used.clear();
  const size_t words = std::clamp<size_t>(instruction.first.bytes / 4, 1, 4);
  for (const auto& [lane, address] : instruction.lanes)
    used.emplace_back(lane * words / 32, address / 4);
  sort_distinct(used);
  int depths[4][32] = {};
  for (const auto& [pass, first] : used) {
    for (uintptr_t word = first; word < first + words; ++word) ++depths[pass][word % 32];
  }
  for (const auto& banks : depths)
    launches.back().bank_conflicts += std::max(*std::max_element(banks, banks + 32) - 1, 0);
}

}  // namespace

std::vector<Launch> take() { return sectors.clear(), std::exchange(launches, {}); }

void begin_kernel(const char* name, int64_t blocks, int resident) {
  lines.clear(), instructions.clear(), awaited.clear();
  launches.emplace_back().kernel = name;
  launches.back().resident = resident;
  launches.back().blocks.resize(blocks);
}

void begin_block() {
  ++blocks_so_far;
  std::vector<Block>& blocks = launches.back().blocks;
  blocks.resize(std::max<size_t>(blocks.size(), current.block + 1));
  std::fill_n(unrollings, 1024, Unrolling{}), std::fill_n(whole_runs, 1024, 0);
  std::fill_n(warps, 32, Warp{});
}

void record(const Record& r) {
  const auto key = [](const Record& x) { return std::tie(x.line, x.access, x.is_shared, x.bytes); };
  auto line = std::find_if(lines.begin(), lines.end(),
                           [&](const Line& other) { return key(other.first) == key(r); });
  if (line == lines.end()) line = lines.insert(line, {r, {}, {}});
  const int lane = current.thread % 32;
  const size_t visit = line->visits[lane]++, order = accesses[lane]++;
  if (visit == line->instructions.size()) {
    line->instructions.push_back(instructions.size());
    instructions.push_back({r, unrollings[current.thread], order, {}});
    instructions.back().lanes.reserve(32);
  }
  instructions[line->instructions[visit]].lanes.emplace_back(lane, r.address);
}

void wait_for_memory() { ++warps[current.thread / 32].round_trips; }

void wait_for_blocks(int32_t count) {
  if (!settings.counting) return;
  if (awaited.empty() || awaited.back() != count) awaited.push_back(count);
  launches.back().blocks[current.block].phase = static_cast<int64_t>(awaited.size());
  wait_for_memory();
}

// A length, a page or an index steers what follows, so each costs a round trip, unless a loop reads
// nothing else. Other loads share one, which ends when the lanes next meet. A loop waits again
// after as many turns as it is unrolled by. Asynchronous copies run ahead, so only a warp's first
// is waited for.
void end_warp_step() {
  std::stable_sort(instructions.begin(), instructions.end(),
                   [](const Instruction& a, const Instruction& b) { return a.order < b.order; });
  Warp& warp = warps[current.thread / 32];
  const void* last_site = nullptr;
  bool is_loading = false;
  std::map<const void*, Unrolling> in_flight;  // the turns of each load so far
  for (const Instruction& instruction : instructions) {
    const Record& r = instruction.first;
    if (r.is_shared) {
      count_shared(instruction);
    } else if (count_global(instruction)) {
      Unrolling& own = in_flight.try_emplace(r.site, Unrolling{0, 0}).first->second;
      const Unrolling loop = instruction.unrolling;
      own = {own.turns + (!loop.whole || loop.whole != own.whole), loop.whole};
      const bool turns_over = r.access != Access::kCopy && own.turns > loop.turns;
      if (turns_over || (r.access == Access::kReadIndex && r.site != last_site)) {
        ++warp.round_trips, is_loading = false;
        in_flight = {{r.site, {1, loop.whole}}};
      }
      is_loading |= r.access == Access::kRead;
      if (r.access == Access::kCopy) is_loading |= !std::exchange(warp.has_copied, true);
    }
    warp.operations += r.access != Access::kCopy;  // A copy counts where it lands.
    last_site = r.site;
  }
  warp.round_trips += is_loading;
  ++warp.operations;  // the meeting itself
  lines.clear(), instructions.clear();
  std::fill_n(accesses, 32, 0);
}

void pass_barrier() {
  int64_t operations = 0, round_trips = 0;
  Block& block = launches.back().blocks[current.block];
  for (Warp& warp : warps) {
    block.operations += warp.operations;
    operations = std::max(operations, std::exchange(warp.operations, 0));
    round_trips = std::max(round_trips, std::exchange(warp.round_trips, 0));
  }
  block.serial_operations += operations, block.round_trips += round_trips;
}

}  // namespace emulator::counting
