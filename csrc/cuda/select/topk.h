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

// One block's part of a row's list.
struct Piece {
  int b, number, of;
};

class TopK {
  static constexpr int kBatch = 16, kSamples = 4 * kTopkThreads;
  static constexpr int kOneBlock = kBatch * kTopkThreads;  // scores that a block holds at once

 public:
  TopK() = default;
  TopK(int multiprocessors, const Scratch& scratch, int64_t batch, int64_t heads, int64_t longest,
       Arena& arena)
      : scratch_(scratch),
        batch_(static_cast<int32_t>(batch)),
        heads_(static_cast<int32_t>(heads)),
        filters_(longest > kOneBlock) {
    room_ = filters_ ? std::clamp(multiprocessors / std::max(heads_, 1), 1, kWarp * batch_ + 1) : 1;
    tickets_ = arena.take<int32_t>(batch * heads);
    counts_ = arena.take<int32_t>(batch * heads * kWarp);
    candidates_ = arena.take<Candidate>(filters_ ? scratch.size(heads) : 0);
  }

  // The blocks for each head that `deal` needs, whatever the rows' sizes are.
  SFI_ANYWHERE int32_t places() const { return batch_ ? batch_ + room_ - 1 : 0; }

  // The blocks for each list, if only so many rows have one.
  SFI_DEVICE int32_t pieces_for(int32_t rows) const {
    return greater(lesser(room_ / rows, kWarp), 1);
  }

  // Gives each row one block, or its share of the chip if that is more, so that a long row among
  // short ones is not left to a single block. A place that is left over has `of` at 0.
  template <class Size>
  SFI_DEVICE Piece deal(int place, Size size_of) const {
    if (room_ == 1) return {place, 0, 1};
    const auto own_size = [&](int b) { return b < batch_ ? greater(size_of(b), 0) : 0; };
    const int32_t first_rows = own_size(lane());
    // In units, so that the sum fits. Rounding it up keeps the shares within the room.
    constexpr int kUnit = 256;
    int32_t total = (first_rows + kUnit - 1) / kUnit;
    for (int b = kWarp + lane(); b < batch_; b += kWarp) total += (own_size(b) + kUnit - 1) / kUnit;
    total = greater(hw::sum_lanes(total), 1);
    for (int base = 0; base < batch_; base += kWarp) {
      const int32_t size = base ? own_size(base + lane()) : first_rows;
      const int32_t share = size > kOneBlock ? (size + kUnit - 1) / kUnit * room_ / total : 1;
      const int32_t own = base + lane() < batch_ ? greater(lesser(share, kWarp), 1) : 0;
      const int32_t through = warp_scan(own);
      if (const int row = hw::count_bits(hw::ballot(through <= place)); row < kWarp) {
        const int32_t of = hw::shuffle(own, row);
        return {base + row, place - hw::shuffle(through, row) + of, of};
      }
      place -= hw::shuffle(through, kWarp - 1);
    }
    return {};
  }

  bool needs_reset() const { return filters_; }

  // One thread must call this, in an earlier launch or phase.
  SFI_DEVICE void reset(int64_t list) const { hw::store(tickets_ + list, 0); }

  // Writes the best k in ascending order, where k is at most their number. Only one of the list's
  // blocks does so, and only there it returns true. A smaller `Batch` saves registers.
  template <int Batch = kBatch>
  SFI_DEVICE bool run(const ScoredBlocks& all, int32_t k, Piece part, int h,
                      int32_t* places) const {
    const auto [b, piece, pieces] = part;
    if (k == 0) return piece == 0;
    const int32_t n = all.size();
    // So many samples are among the best k on average. A Poisson count exceeds `rank` about once in
    // 5,000 times.
    const float expected = static_cast<float>(k) * kSamples / static_cast<float>(n);
    const auto rank = static_cast<int32_t>(expected + 3.8f * sqrtf(expected)) + 2;
    Survivors survivors{all, nullptr, 0, 0};
    int32_t count = n;
    if (n > kOneBlock && rank <= kSamples / 2) {
      const int32_t share = (n + pieces - 1) / pieces;
      const int64_t list = int64_t{b} * heads_ + h;
      Candidate* kept = candidates_ + scratch_.offset(b, h);
      filter<Batch>(all, n, rank, piece * share, share, kept, counts_ + list * kWarp + piece);
      if (!finishes_last(tickets_ + list, pieces, &hw::shared<RankingStorage>()->is_last))
        return false;
      const int32_t own = lane() < pieces ? hw::load(counts_ + list * kWarp + lane()) : 0;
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
    const int32_t passed = own.collect(
        sample.threshold(rank, 2), [&](int32_t i, Candidate c) { hw::store(kept + first + i, c); });
    if (hw::thread() == kTopkThreads - 1) hw::store(count, passed);
  }

  Scratch scratch_{};
  int32_t batch_ = 0, heads_ = 0;
  int32_t room_ = 1;  // the blocks for each head that fill the chip
  bool filters_ = false;
  int32_t *tickets_ = nullptr, *counts_ = nullptr;
  Candidate* candidates_ = nullptr;
};

}  // namespace sfi::cuda
