// The scout's rules, which both back ends follow.
#pragma once

#include "common/sketch.h"
#include "common/tensor.h"

namespace sfi {

// The channels of a record, the fine ones included.
SFI_ANYWHERE int32_t record_channels(const sfi_sketch& sketch) {
  return static_cast<int32_t>((sketch.records.shape[2] - SFI_SKETCH_WORDS(0)) / 5);
}

struct Groups {
  int32_t begin, end;
};

// The groups that hold a row's `last` tokens, but for an incomplete one that the window covers.
SFI_ANYWHERE Groups groups_to_build(int32_t length, int32_t last, int32_t recent) {
  if (last <= 0) return {0, 0};
  const int32_t first = last < length ? length - last : 0;
  return {first / kGroup, length / kGroup + (length % kGroup > recent)};
}

// The position of a row's i-th anchor, for i below min(length, kAnchors).
SFI_ANYWHERE int32_t anchor_position(int32_t i, int32_t length) {
  return i < kFirstAnchors || length < kAnchors ? i : length - kAnchors + i;
}

// How many new tokens a list has room for.
SFI_ANYWHERE int32_t scouted(const sfi_scout_params& p) {
  return static_cast<int32_t>(p.indices.shape[2] - (p.keep_selected ? p.selected.shape[2] : 0));
}

}  // namespace sfi
