// The scout's rules, which both back ends follow.
#pragma once

#include "api/sketch.h"
#include "api/tensor.h"

namespace sfi {

struct Groups {
  int32_t begin, end;
};

SFI_ANYWHERE Groups groups_to_build(const sfi_sketch_params& p, int32_t length) {
  const int32_t first = p.last < length ? length - p.last : 0;
  return {first / kGroup, length / kGroup + (length % kGroup > p.recent)};
}

// For i below min(length, kAnchors).
SFI_ANYWHERE int32_t anchor_position(int32_t i, int32_t length) {
  return i < kFirstAnchors || length < kAnchors ? i : length - kAnchors + i;
}

// How many new tokens a list has room for.
SFI_ANYWHERE int32_t scouted(const sfi_scout_params& p) {
  return static_cast<int32_t>(p.indices.shape[2] - (p.keep_selected ? p.selected.shape[2] : 0));
}

}  // namespace sfi
