// Where a row's tokens lie in the workspace's arrays, which have a plane for each head or query.
#pragma once

#include <algorithm>

#include "cuda/common.h"

namespace sfi::cuda {

class Scratch {
 public:
  Scratch() = default;
  // No row has more than `tokens`.
  Scratch(const StepInfo& step, int64_t batch, int64_t tokens)
      : starts_(present(step.scratch_starts) ? at<int32_t>(step.scratch_starts, 0) : nullptr),
        width_(round_up(tokens, SFI_SKETCH_TOKENS)),
        plane_(starts_ ? step.scratch_tokens : batch * width_) {}

  // The room after the last plane keeps a row with a wrong start inside the array.
  int64_t size(int64_t planes) const { return planes * plane_ + (starts_ ? width_ : 0); }

  // How many blocks each of `lists` gets, where one of the greatest length would want `wanted`.
  // Rows that share the room are mostly far shorter, and an idle block is not free.
  int32_t pieces(int64_t lists, int64_t wanted) const {
    constexpr int64_t kMostBlocks = 4096;
    const int64_t most = std::max<int64_t>(kMostBlocks / std::max<int64_t>(lists, 1), 1);
    return static_cast<int32_t>(starts_ ? std::min(wanted, most) : wanted);
  }

  SFI_DEVICE int64_t offset(int b, int plane) const {
    return plane * plane_ + (starts_ ? start(b) : b * width_);
  }

  SFI_DEVICE float* scores_of(const sfi_tensor& scores, int b, int h) const {
    return at<float>(scores, b, h) + (starts_ ? start(b) : 0);
  }

 private:
  SFI_DEVICE uint32_t start(int b) const {
    const auto given = static_cast<uint32_t>(hw::load(starts_ + b));
    return lesser(given, static_cast<uint32_t>(plane_)) / SFI_SKETCH_TOKENS * SFI_SKETCH_TOKENS;
  }

  const int32_t* starts_;
  int64_t width_, plane_;
};

}  // namespace sfi::cuda
