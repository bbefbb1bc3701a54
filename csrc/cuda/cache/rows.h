// What the copies into and out of the paged cache share. Eight lanes move one token of one head.
#pragma once

#include "cuda/common.h"

namespace sfi::cuda {

constexpr int kRowLanes = 8;

// Of 16 bytes, in a row. An absent tensor has none.
SFI_DEVICE int pieces(const sfi_tensor& rows) { return static_cast<int>(row_bytes(rows) / 16); }

// The scale with which a row goes into an fp8 cache. A whole warp calls this, and each eight of its
// lanes name a row, or null.
SFI_DEVICE float scale_for(int32_t dtype, const char* row, int dim) {
  float largest = 0, poison = 0;  // The second is NaN if a channel is not finite.
  for (int c = lane() % kRowLanes * 8; row && c < dim; c += kRowLanes * 8) {
    float eight[8];
    load_eight(dtype, row, c, eight);
    SFI_UNROLL
    for (const float x : eight) largest = fmaxf(largest, fabsf(x)), poison += x * 0.f;
  }
  largest = warp_max<kRowLanes>(largest);
  return fmaxf(largest / kFp8Largest, kLeastScale) + warp_sum<kRowLanes>(poison);
}

template <class Base>
struct CopyParams : Base {
  int32_t* fault;

  SFI_DEVICE int32_t page_size() const { return static_cast<int32_t>(this->cache.k.shape[1]); }
  SFI_DEVICE bool fits(int32_t length) const { return within(length, capacity(this->cache)); }
  // The page of a position, or -1 after a report.
  SFI_DEVICE int32_t page(int64_t b, int32_t position) const {
    const int32_t page = read<int32_t>(this->cache.block_table, b, position / page_size());
    if (within(page, this->cache.k.shape[0] - 1)) return page;
    report(fault, SFI_FAULT_PAGE);
    return -1;
  }
};

}  // namespace sfi::cuda
