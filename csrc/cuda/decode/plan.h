// The planner. All tiles of the batch stand in one line, by row, then unit, and each block takes an
// equal stretch of it. Every block works out its own stretch from the lengths on the device, which
// costs about as much as reading a stored plan and saves the launch that would write one. The grid
// never depends on the lengths, so one CUDA graph replays any step.
#pragma once

#include "cuda/decode/params.h"

namespace sfi::cuda {

// A row's three lists, in the order of their tiles: window, indices, packed. The work on its extra
// key counts as a few more tiles.
template <int Tile>
struct Row {
  int32_t length, start;
  static constexpr int kExtraKeyTiles = 3;
  int32_t window_end, indices_end, tiles;  // in tiles, for each unit
  int32_t slot;                            // of its selection
  bool reads_all, bad;

  // These two are computed, since the main loop has no register to spare. The picks are `indices`.
  SFI_DEVICE bool has_extra_key(const DecodeParams& p) const {
    return present(p.value_fit) && indices_end > window_end;
  }
  SFI_DEVICE int32_t packed_end(const DecodeParams& p) const {
    return tiles - (has_extra_key(p) ? kExtraKeyTiles : 0);
  }

  SFI_DEVICE Row(const DecodeParams& p, int b) {
    const auto tiles_of = [](int64_t tokens) {
      return static_cast<int32_t>(ceil_div(tokens, Tile));
    };
    length = read<int32_t>(p.cache.seq_lens, b);
    start = present(p.recent_start) ? read<int32_t>(p.recent_start, b) : 0;
    reads_all = p.reads_all(b);
    if (reads_all) start = 0;
    bad = !within(length, p.tokens) || !within(start, length);
    const bool has_lists = start > 0 && row_enabled(p.step.fast, b);
    const sfi_tensor& selection =
        p.step.indices_by_slot && present(p.indices) ? p.indices : p.k_packed;
    slot = has_lists && present(selection) ? checked_slot(p.step, selection, b) : b;
    bad |= slot < 0;
    if (bad) length = start = 0;
    // Even an empty row has a tile, so that some block writes its result.
    tiles = indices_end = window_end = greater(tiles_of(length - start), 1);
    if (bad || !has_lists) return;
    if (present(p.indices)) tiles = indices_end += tiles_of(p.indices.shape[2]);
    if (present(p.k_packed)) tiles += tiles_of(p.k_packed.shape[1]);
    if (has_extra_key(p)) tiles += kExtraKeyTiles;
  }
};

struct alignas(8) Stretch {
  int64_t share;      // tiles for each block
  int64_t row_begin;  // where `row` starts in the line
  int64_t row;        // that holds this block's first tile; the batch size if it has none
};

// Run by one warp.
template <int Tile>
SFI_DEVICE Stretch plan_stretch(const DecodeParams& p) {
  // Below this, a block's start and its share of the merge cost more than it saves.
  constexpr int64_t kLeastShare = 128 / Tile;
  const auto tiles_of = [&](int b) -> int64_t {
    return b < p.batch ? int64_t{Row<Tile>(p, b).tiles} * p.heads * p.units_per_head : 0;
  };
  const int64_t first_rows = tiles_of(lane());
  int64_t total = first_rows;
  for (int b = kWarp + lane(); b < p.batch; b += kWarp) total += tiles_of(b);
  const int64_t share = greater(ceil_div(warp_sum(total), p.blocks), kLeastShare);

  const int64_t target = share * hw::block();
  int64_t passed = 0;
  for (int base = 0; base < p.batch; base += kWarp) {
    const int64_t own = base == 0 ? first_rows : tiles_of(base + lane());
    const int64_t end = passed + warp_scan(own);
    const int before = hw::count_bits(hw::ballot(end <= target));
    if (before < kWarp) return {share, hw::shuffle(end - own, before), base + before};
    passed = hw::shuffle(end, kWarp - 1);
  }
  return {share, passed, p.batch};
}

}  // namespace sfi::cuda
