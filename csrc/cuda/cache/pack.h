// Copies a list's tokens to the front of a compact buffer.
#pragma once

#include <algorithm>

#include "cuda/cache/rows.h"

namespace sfi::cuda {

using PackParams = CopyParams<sfi_pack_params>;

// The blocks that share a list. Few enough that a call without a slow row starts few blocks, and
// enough to fill a chip with one.
template <int Threads>
int32_t pack_pieces(const sfi_pack_params& p) {
  return static_cast<int32_t>(std::min<int64_t>(p.indices.shape[2] * kRowLanes / Threads + 1, 32));
}

// Where the padding begins. A bad list may have several such places, and this names one of them.
SFI_DEVICE int32_t first_padding(const int32_t* list, int32_t n) {
  int32_t low = 0;
  while (low < n) {
    const int32_t middle = low + (n - low) / 2;
    if (hw::load(list + middle) == -1) {
      n = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Eight lanes take each entry, and the list's `blocks` take turns.
template <int Threads>
SFI_DEVICE void pack_entries(const PackParams& p, const StepInfo& step, int b, int h, int block,
                             int blocks) {
  const int first = (block * Threads + hw::thread()) / kRowLanes,
            stride = blocks * Threads / kRowLanes;
  const auto n = static_cast<int>(p.indices.shape[2]);
  const int32_t length = read<int32_t>(p.cache.seq_lens, b);
  if (!p.fits(length)) report(p.fault, SFI_FAULT_LENGTH);
  const int32_t entry = checked_slot(step, p.indices, b);
  if (entry < 0) return report(p.fault, SFI_FAULT_PAGE);
  const int32_t* list = at<int32_t>(p.indices, entry, h);

  // Entry n, past the list, counts as padding. The first padding gives the length.
  for (int32_t i = first; i <= n; i += stride) {
    const int32_t index = i < n ? hw::load(list + i) : -1,
                  previous = i ? hw::load(list + i - 1) : 0;
    if (index == -1) {
      if (previous != -1 && lane() % kRowLanes == 0 && i == first_padding(list, n)) {
        hw::store(at<int32_t>(p.packed_lens, entry, h), i);
        count(step, SFI_BYTES_READ, i * token_bytes(p.cache));
      }
      continue;
    }
    const bool good = index_is_good(index, previous, i == 0, length);
    if (!good && p.fits(length)) report(p.fault, SFI_FAULT_INDEX);
    const int32_t page = good && p.fits(length) ? p.page(b, index) : -1,
                  slot = index % p.page_size();
    const int k_pieces = pieces(p.cache.k), v_pieces = pieces(p.cache.v);
    for (int piece = lane() % kRowLanes; piece < greater(k_pieces, v_pieces); piece += kRowLanes) {
      uint4 k{~0u, ~0u, ~0u, ~0u}, v = k;  // NaN in every format
      if (page >= 0 && piece < k_pieces) k = hw::load(at<uint4>(p.cache.k, page, slot, h) + piece);
      if (page >= 0 && piece < v_pieces) v = hw::load(at<uint4>(p.cache.v, page, slot, h) + piece);
      if (piece < k_pieces) hw::store(at<uint4>(p.k_packed, entry, i, h) + piece, k);
      if (piece < v_pieces) hw::store(at<uint4>(p.v_packed, entry, i, h) + piece, v);
    }
    if (const int own = lane() % kRowLanes; present(p.scales) && own < p.scales.shape[3]) {
      hw::store(at<float>(p.packed_scales, entry, i, h) + own,
                page >= 0 ? hw::load(at<float>(p.scales, page, slot, h) + own) : kNan);
    }
  }
}

}  // namespace sfi::cuda
