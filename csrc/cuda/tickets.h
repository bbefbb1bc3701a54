// The counters by which the blocks of one launch hand work to each other. They lie in the
// workspace, which starts as garbage, so an earlier launch must clear them.
#pragma once

#include "cuda/common.h"

namespace sfi::cuda {

class Tickets {
 public:
  static constexpr int kMostResident = 2;  // blocks of Attend on a multiprocessor

  Tickets() = default;  // none, and nothing to clear
  Tickets(int multiprocessors, Arena& arena)
      : size_(2 + kMostResident * multiprocessors), counters_(arena.take<int32_t>(size_)) {}

  // A whole launch calls this.
  template <int Threads>
  SFI_DEVICE void clear() const {
    if (hw::block() != hw::blocks() - 1) return;
    for (int i = hw::thread(); i < size_; i += Threads) hw::store(counters_ + i, 0);
  }

  // Refresh's tasks.
  SFI_DEVICE int32_t* started() const { return counters_; }
  SFI_DEVICE int32_t* finished() const { return counters_ + 1; }
  // The merge has one for each block of Attend.
  SFI_DEVICE int32_t* of_block(int block) const { return counters_ + 2 + block; }

 private:
  int32_t size_ = 0;
  int32_t* counters_ = nullptr;
};

}  // namespace sfi::cuda
