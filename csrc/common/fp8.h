// The constants of the fp8 cache, which sfi.h describes. sfi_cuda/reference/_cache.py has the same.
#pragma once

namespace sfi {

constexpr float kFp8Largest = 448, kFp8LeastNormal = 0x1p-6f;
// A row of zeros still needs a scale with an inverse.
constexpr float kLeastScale = 0x1p-100f;
// A code's exponent and mantissa, moved to the low end of bf16's or fp32's own, are its value
// divided by this. So widening needs no fp8 instruction.
constexpr float kFp8Shortfall = 0x1p120f;
// Rounding moves a number by at most a sixteenth of its code, or to zero from below
// kFp8LeastNormal. These bounds have a little to spare.
constexpr float kRoundingShare = 1.f / 15, kRoundingFloor = 2 * kFp8LeastNormal;

}  // namespace sfi
