// Exact top-k of a list by many blocks, in one launch.
//
// Every block ranks the same sample of the list, which gives all of them the same cut, a little
// below the k-th score. Each keeps the candidates of its own piece that pass, and the last block to
// finish ranks those. A piece has room for all of its scores, so nothing can overflow. If the cut
// lets fewer than k pass, that block ranks the whole list: the sample decides only the speed.
#pragma once

#include <algorithm>

#include "cuda/scratch.h"
#include "cuda/select/ranking.h"

namespace sfi::cuda {

// The aligned blocks that meet positions [begin, end), where scores[0] belongs to `begin`.
struct ScoredBlocks {
  const float* scores;
  int32_t begin, end, block_size;

  SFI_DEVICE int32_t size() const {
    return begin < end ? (end - 1) / block_size - begin / block_size + 1 : 0;
  }

  SFI_DEVICE Candidate operator()(int32_t i) const {
    if (block_size == 1) return {hw::load(scores + i), begin + i};
    // Summing in double makes the ranking independent of the order of the additions.
    const int32_t block = begin / block_size + i, from = block * block_size;
    double sum = 0;
    SFI_UNROLL_BY(1)
    for (int32_t j = greater(from, begin); j < end && j - from < block_size; ++j)
      sum += hw::load(scores + (j - begin));
    return {static_cast<float>(sum), block};
  }
};

class TopK {
  static constexpr int kBatch = 16, kSamples = 2 * kTopkThreads;
  static constexpr int kOneBlock = kBatch * kTopkThreads;  // scores that a block holds at once

 public:
  int32_t pieces = 0;  // blocks for each list

  TopK() = default;
  TopK(int multiprocessors, const Scratch& scratch, int64_t batch, int64_t heads, int64_t longest,
       Arena& arena)
      : scratch_(scratch), heads_(heads), filters_(longest > kOneBlock) {
    const int64_t lists = batch * heads;
    const int64_t room = multiprocessors / std::max<int64_t>(lists, 1);
    pieces = filters_ ? static_cast<int32_t>(std::clamp<int64_t>(room, 1, kWarp)) : 1;
    tickets_ = arena.take<int32_t>(lists);
    counts_ = arena.take<int32_t>(lists * pieces);
    candidates_ = arena.take<Candidate>(filters_ ? scratch.size(heads) : 0);
  }

  bool needs_reset() const { return filters_; }

  // One thread must call this, in an earlier launch or phase.
  SFI_DEVICE void reset(int64_t list) const { hw::store(tickets_ + list, 0); }

  // Writes the best k in ascending order, where k is at most their number. Only one of the list's
  // blocks does so, and only there it returns true. A smaller `Batch` saves registers.
  template <int Batch = kBatch>
  SFI_DEVICE bool run(const ScoredBlocks& all, int32_t k, int b, int h, int piece,
                      int32_t* places) const {
    if (k == 0) return piece == 0;
    const int32_t n = all.size();
    // So many samples are among the best k on average. A Poisson count exceeds `rank` about once in
    // a million times.
    const float expected = static_cast<float>(k) * kSamples / static_cast<float>(n);
    const auto rank = static_cast<int32_t>(expected + 4.5f * sqrtf(expected)) + 5;
    Survivors survivors{all, nullptr, 0, 0};
    int32_t count = n;
    if (n > kOneBlock && rank <= kSamples / 2) {
      const int32_t share = (n + pieces - 1) / pieces;
      const int64_t list = b * heads_ + h;
      Candidate* kept = candidates_ + scratch_.offset(b, h);
      filter<Batch>(all, n, rank, piece * share, share, kept, counts_ + list * pieces + piece);
      if (!finishes_last(tickets_ + list, pieces, &hw::shared<RankingStorage>()->is_last))
        return false;
      const int32_t own = lane() < pieces ? hw::load(counts_ + list * pieces + lane()) : 0;
      const int32_t through = warp_scan(own), total = hw::shuffle(through, kWarp - 1);
      if (total >= k) count = total, survivors = {all, kept, share, through - own};
    } else if (piece != 0) {
      return false;
    }
    Ranking<Survivors, Batch> ranking(survivors, count);
    ranking.collect(ranking.threshold(k),
                    [&](int32_t i, Candidate c) { hw::store(places + i, c.place); });
    return true;
  }

 private:
  // What the pieces have kept, end to end. Without `kept`, it is the whole list.
  struct Survivors {
    ScoredBlocks all;
    const Candidate* kept;
    int32_t share, start;  // Lane i holds where the candidates of piece i start.

    SFI_DEVICE Candidate operator()(int32_t i) const {
      if (!kept) return all(i);
      int piece = 0;
      SFI_UNROLL
      for (int step = kWarp / 2; step > 0; step /= 2)
        piece += hw::shuffle(start, piece + step) <= i ? step : 0;
      return hw::load(kept + int64_t{piece} * share + (i - hw::shuffle(start, piece)));
    }
  };

  template <int Batch>
  SFI_DEVICE static void filter(const ScoredBlocks& all, int32_t n, int32_t rank, int32_t first,
                                int32_t share, Candidate* kept, int32_t* count) {
    // One score from each stretch, at an uneven place in it, so that no period in the list can
    // hide.
    const auto sampled = [&](int32_t i) {
      const auto offset = static_cast<uint32_t>(i) * 0x9e3779b1u >> 16;
      return all(static_cast<int32_t>(((int64_t{i} << 16) + offset) * n / kSamples >> 16));
    };
    const auto owned = [&](int32_t i) { return all(first + i); };
    Ranking<decltype(sampled), kSamples / kTopkThreads> sample(sampled, kSamples);
    Ranking<decltype(owned), Batch> own(owned, greater(lesser(share, n - first), 0));
    const uint32_t cut = greater(sample.threshold(rank, 2).key, 1u);
    const int32_t passed =
        own.collect({cut - 1, 0}, [&](int32_t i, Candidate c) { hw::store(kept + first + i, c); });
    if (hw::thread() == kTopkThreads - 1) hw::store(count, passed);
  }

  Scratch scratch_{};
  int64_t heads_ = 0;
  bool filters_ = false;
  int32_t *tickets_ = nullptr, *counts_ = nullptr;
  Candidate* candidates_ = nullptr;
};

}  // namespace sfi::cuda
