// What the copies into and out of the paged cache share. Eight lanes move one token of one head.
#pragma once

#include "cuda/common.h"

namespace sfi::cuda {

constexpr int kRowLanes = 8;

template <class Base>
struct CopyParams : Base {
  int32_t* fault;

  SFI_DEVICE int pieces() const {
    return static_cast<int>(this->cache.k.shape[3] * item_bytes(this->cache.k) / 16);
  }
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
