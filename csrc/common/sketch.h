// The sketch's record, which both back ends share. sfi.h describes it.
#pragma once

#include <cstdint>

#include "sfi/sfi.h"

namespace sfi {

constexpr int32_t kGroup = SFI_SKETCH_TOKENS;
constexpr int32_t kFine = SFI_FINE_CHANNELS;
constexpr float kGainUnit = 1.f / 16;

// A query's guesses are measured against its exact attention to this many of the row's tokens.
constexpr int32_t kAnchors = 32, kFirstAnchors = 4;

}  // namespace sfi
