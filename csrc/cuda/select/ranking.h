// One block ranks a row of scores. Radix select finds the k-th key with up to three histograms, and
// votes then collect the winners in their order. No result depends on the order of the atomics.
#pragma once

#include "cuda/common.h"

namespace sfi::cuda {

constexpr int kTopkThreads = 512, kTopkWarps = kTopkThreads / kWarp;

struct alignas(8) Candidate {
  float score;
  int32_t place;
};

// The winners are the keys above `key`, and the first `ties` of those that equal it.
struct Threshold {
  uint32_t key;
  int32_t ties;
};

struct RankingStorage {
  static constexpr int kBits = 11, kBins = 1 << kBits, kBinsPerThread = 4;
  static_assert(kBins == kBinsPerThread * kTopkThreads);

  int32_t histogram[kBins];
  int2 warp_totals[kTopkWarps];
  int2 found;  // the threshold's bin, and how many of its keys win
  int32_t is_last;
};

// `source(i)` gives the i-th of n candidates, and is called by whole warps. Each warp owns a run of
// the row, and holds `Batch` candidates in each lane: a row that fits is read only once.
template <class Source, int Batch>
class Ranking {
  using Storage = RankingStorage;

 public:
  SFI_DEVICE Ranking(const Source& source, int32_t n) : source_(source) {
    const int32_t run = (n + kTopkThreads - 1) / kTopkThreads * kWarp;
    begin_ = warp() * run, end_ = lesser(begin_ + run, n);
    fetch(begin_);
  }

  // Of the k best, for k from 1 to n. After only two passes, a few more may win.
  SFI_DEVICE Threshold threshold(int32_t k, int passes = 3) {
    // A thread's bins, in falling order of their keys.
    auto* own_bins = reinterpret_cast<int4*>(storage_.histogram) + hw::thread();
    Threshold result{0, k};
    uint32_t known = 0;  // the bits of the key that are settled
    SFI_UNROLL_BY(1)
    for (int pass = 1; pass <= passes && result.ties > 0; ++pass) {
      const int shift = greater(32 - pass * Storage::kBits, 0);
      hw::store(own_bins, int4{});
      hw::sync_block();  // the histogram is empty
      for_keys([&](int32_t, uint32_t key) {
        if (key == 0 || (key & known) != result.key) return;
        hw::atomic_add(&storage_.histogram[Storage::kBins - 1 - ((key & ~known) >> shift)], 1);
      });
      hw::sync_block();  // the histogram is full

      const int4 four = hw::load(own_bins);
      const int32_t counts[Storage::kBinsPerThread] = {four.x, four.y, four.z, four.w};
      const int32_t own = four.x + four.y + four.z + four.w;
      const int32_t total = hw::sum_lanes(own);
      int32_t above = before_warp({total, 0}).x;
      if (above < result.ties && above + total >= result.ties) {
        above += warp_scan(own) - own;
        SFI_UNROLL
        for (int i = 0; i < Storage::kBinsPerThread; ++i) {
          const int bin = Storage::kBins - 1 - (hw::thread() * Storage::kBinsPerThread + i);
          const int32_t wanted = result.ties - above;
          if (wanted > 0 && counts[i] >= wanted)  // If the whole bin wins, nothing is left to find.
            hw::store(&storage_.found, {bin, counts[i] > wanted ? wanted : 0});
          above += counts[i];
        }
      }
      hw::sync_block();  // the threshold's bin is known
      const int2 found = hw::load(&storage_.found);
      result = {result.key | static_cast<uint32_t>(found.x) << shift, found.y};
      known = ~0u << shift;
    }
    return result.ties > 0 && known == ~0u ? result : Threshold{greater(result.key, 1u) - 1, 0};
  }

  // Calls emit(rank, candidate) for the winners, ranked by place. In the last warp, it returns how
  // many there are.
  template <class Emit>
  SFI_DEVICE int32_t collect(Threshold threshold, Emit emit) {
    const uint32_t least = threshold.key;
    const int32_t ties = threshold.ties;
    int2 counts{};  // keys above the threshold, and at it
    for_keys([&](int32_t, uint32_t key) { counts.x += key > least, counts.y += key == least; });
    int2 before = before_warp({hw::sum_lanes(counts.x), hw::sum_lanes(counts.y)});
    const uint32_t lower_lanes = (1u << lane()) - 1;
    int32_t rank = before.x + lesser(before.y, ties);
    for_keys([&](int32_t i, uint32_t key) {
      bool wins = key > least;
      if (const uint32_t tied = ties > 0 ? hw::ballot(key == least) : 0) {
        wins |= key == least && before.y + hw::count_bits(tied & lower_lanes) < ties;
        before.y += hw::count_bits(tied);
      }
      const uint32_t winners = hw::ballot(wins);
      if (wins) emit(rank + hw::count_bits(winners & lower_lanes), held_[i]);
      rank += hw::count_bits(winners);
    });
    return rank;
  }

 private:
  // Integers in the order of the floats, with the two zeros equal and NaN at 1. No key is 0.
  SFI_DEVICE static uint32_t ordered(float x) {
    const uint32_t bits = bit_cast<uint32_t>(x), size = bits & 0x7fffffff;
    return size > 0x7f800000 ? 1 : bits >> 31 ? 0x80000000 - size : 0x80000000 + size;
  }

  SFI_DEVICE void fetch(int32_t base) {
    SFI_UNROLL
    for (int i = 0; i < Batch; ++i) {
      if (base + i * kWarp < end_) held_[i] = source_(lesser(base + i * kWarp + lane(), end_ - 1));
    }
    base_ = base, has_keys_ = false;
  }

  // Calls use(i, key) for each held_[i], with the whole warp converged. Past the run the key is 0.
  template <class Use>
  SFI_DEVICE void for_keys(Use use) {
    SFI_UNROLL_BY(1)
    for (int32_t base = begin_; base < end_; base += Batch * kWarp) {
      if (base != base_) fetch(base);
      if (!has_keys_) {  // Not in `fetch`, which must not wait for its loads.
        SFI_UNROLL
        for (int i = 0; i < Batch; ++i)
          keys_[i] = base + i * kWarp + lane() < end_ ? ordered(held_[i].score) : 0;
        has_keys_ = true;
      }
      SFI_UNROLL
      for (int i = 0; i < Batch; ++i) {
        if (base + i * kWarp >= end_) break;
        use(i, keys_[i]);
      }
    }
  }

  // The sums of `total` over all lower warps.
  SFI_DEVICE int2 before_warp(int2 total) const {
    if (lane() == 0) hw::store(&storage_.warp_totals[warp()], total);
    hw::sync_block();  // all warps' totals are there
    const int2 other = lane() < warp() ? hw::load(&storage_.warp_totals[lane()]) : int2{};
    return {hw::sum_lanes(other.x), hw::sum_lanes(other.y)};
  }

  Storage& storage_ = *hw::shared<Storage>();
  const Source& source_;
  int32_t begin_, end_, base_;
  bool has_keys_;
  Candidate held_[Batch] = {};
  uint32_t keys_[Batch];
};

}  // namespace sfi::cuda
