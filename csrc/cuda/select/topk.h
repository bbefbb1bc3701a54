// Exact top-k of one row by one block. Radix select finds the k-th key with three histograms, and
// votes then collect the winners in ascending order. There is no candidate buffer to overflow, and
// no result depends on the order of the atomics.
#pragma once

#include "cuda/common.h"

namespace sfi::cuda {

constexpr int kTopkThreads = 1024;

class TopK {
  static constexpr int kBinsPerThread = 4, kBins = kBinsPerThread * kTopkThreads;
  static constexpr int kBatch = 8;  // loads that a lane has in flight
  static_assert(kTopkThreads == kWarp * kWarp, "one warp scans the totals of all warps");

 public:
  struct Storage {
    int32_t histogram[kBins];
    int2 warp_totals[kWarp];
    int2 found;
  };

  // Ranks the aligned blocks that meet positions [begin, end), where scores[0] belongs to `begin`.
  // Writes the best k in ascending order and returns how many there are. `sums` has room for all.
  SFI_DEVICE static int32_t of_blocks(const float* scores, int32_t begin, int32_t end,
                                      int32_t block_size, int32_t k, int32_t* blocks, float* sums) {
    if (begin >= end || k == 0) return 0;
    const int32_t first = begin / block_size, n = (end - 1) / block_size - first + 1;
    if (block_size > 1) {
      // Summing in double makes the ranking independent of the order of the additions.
      for (int32_t i = hw::thread(); i < n; i += kTopkThreads) {
        const int32_t from = (first + i) * block_size;
        double sum = 0;
        for (int32_t j = greater(from, begin); j < end && j - from < block_size; ++j) {
          sum += hw::load(scores + (j - begin));
        }
        hw::store(sums + i, static_cast<float>(sum));
      }
      scores = sums;  // the first barrier of find_threshold publishes them
    }
    TopK topk(scores, n, lesser(k, n));
    topk.find_threshold();
    topk.collect(blocks, first);
    return lesser(k, n);
  }

 private:
  // Each warp owns a run of the row.
  SFI_DEVICE TopK(const float* scores, int32_t n, int32_t k) : scores_(scores), ties_(k) {
    const auto run = static_cast<int32_t>(round_up(ceil_div(n, kWarp), kWarp));
    begin_ = warp() * run, end_ = lesser(begin_ + run, n);
  }

  // Integers in the order of the floats, with the two zeros equal and NaN at 1. No key is 0.
  SFI_DEVICE static uint32_t ordered(float x) {
    const uint32_t bits = bit_cast<uint32_t>(x), size = bits & 0x7fffffff;
    return size > 0x7f800000 ? 1 : bits >> 31 ? 0x80000000 - size : 0x80000000 + size;
  }

  // Calls use(place, key) with the whole warp converged; past the run's end the key is 0.
  template <class Use>
  SFI_DEVICE void for_keys(Use use) const {
    for (int32_t base = begin_; base < end_; base += kBatch * kWarp) {
      float values[kBatch];
      SFI_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int32_t place = base + i * kWarp + lane();
        values[i] = place < end_ ? hw::load(scores_ + place) : 0;
      }
      SFI_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int32_t place = base + i * kWarp + lane();
        if (base + i * kWarp < end_) use(place, place < end_ ? ordered(values[i]) : 0);
      }
    }
  }

  // The sums of `total` over all lower warps.
  SFI_DEVICE int2 before_warp(int2 total) const {
    if (lane() == 0) hw::store(&storage_.warp_totals[warp()], total);
    hw::sync_block();  // all warps' totals are there
    const int2 other = lane() < warp() ? hw::load(&storage_.warp_totals[lane()]) : int2{};
    return {warp_sum(other.x), warp_sum(other.y)};
  }

  // Leaves the k-th largest key, and how many of its equals are among the winners.
  SFI_DEVICE void find_threshold() {
    // A thread's bins, in falling order of their keys.
    auto* own_bins = reinterpret_cast<int4*>(storage_.histogram) + hw::thread();
    uint32_t known = 0;  // the bits of the threshold that are settled
    for (int shift = 20; shift >= 0; shift -= 10) {
      hw::store(own_bins, int4{});
      hw::sync_block();  // the histogram is empty
      for_keys([&](int32_t, uint32_t key) {
        if (key == 0 || (key & known) != threshold_) return;
        hw::atomic_add(&storage_.histogram[kBins - 1 - ((key & ~known) >> shift)], 1);
      });
      hw::sync_block();  // the histogram is full

      const int4 four = hw::load(own_bins);
      const int32_t counts[kBinsPerThread] = {four.x, four.y, four.z, four.w};
      const int32_t own = four.x + four.y + four.z + four.w, through = warp_scan(own);
      int32_t above = before_warp({hw::shuffle(through, kWarp - 1), 0}).x + through - own;
      SFI_UNROLL
      for (int i = 0; i < kBinsPerThread; ++i) {
        if (above < ties_ && above + counts[i] >= ties_) {
          hw::store(&storage_.found, {kBins - 1 - (hw::thread() * kBinsPerThread + i), above});
        }
        above += counts[i];
      }
      hw::sync_block();  // the threshold's bin is known
      const int2 found = hw::load(&storage_.found);
      threshold_ |= static_cast<uint32_t>(found.x) << shift;
      ties_ -= found.y;
      known = ~0u << shift;
    }
  }

  SFI_DEVICE void collect(int32_t* places, int32_t offset) const {
    int2 counts{};  // keys above the threshold, and at it
    for_keys([&](int32_t, uint32_t key) {
      counts.x += key > threshold_, counts.y += key == threshold_;
    });
    int2 before = before_warp({warp_sum(counts.x), warp_sum(counts.y)});
    const uint32_t lower_lanes = (1u << lane()) - 1;
    for_keys([&](int32_t place, uint32_t key) {
      const uint32_t above = hw::ballot(key > threshold_), at = hw::ballot(key == threshold_);
      const int32_t earlier_ties = before.y + hw::count_bits(at & lower_lanes);
      if (key > threshold_ || (key == threshold_ && earlier_ties < ties_)) {
        const int32_t rank =
            before.x + hw::count_bits(above & lower_lanes) + lesser(earlier_ties, ties_);
        hw::store(places + rank, place + offset);
      }
      before.x += hw::count_bits(above), before.y += hw::count_bits(at);
    });
  }

  Storage& storage_ = *hw::shared<Storage>();
  const float* scores_;
  int32_t begin_, end_;
  uint32_t threshold_ = 0;
  int32_t ties_;
};

}  // namespace sfi::cuda
