// Rows in shared memory, each made of `Pieces` pieces of 16 bytes, as ldmatrix wants them.
#pragma once

#include "cuda/common.h"

namespace sfi::cuda {

// Spreads the same piece of eight neighbouring rows over all banks.
template <uint32_t Pieces>
SFI_DEVICE uint32_t swizzle(uint32_t row, uint32_t piece) {
  constexpr uint32_t kSpan = Pieces % 8 == 0 ? 8 : 4;
  return row * Pieces + piece / kSpan * kSpan + (piece ^ row * kSpan / 8) % kSpan;
}

// `Lanes` lanes copy the first `given` pieces of a row. Hazard: the others must become zeros, since
// a weight of 0 times a stale NaN would be NaN.
template <int Pieces, int Lanes = 8>
SFI_DEVICE void request_row(uint4* tile, int row, const char* from, int given) {
  static_assert(Lanes == 8 || Lanes == Pieces, "eight pieces on, the swizzle is the same");
  const uint4* own = reinterpret_cast<const uint4*>(from) + lane() % Lanes;
  uint4* to = tile + swizzle<Pieces>(row, lane() % Lanes);
  const int left = given - lane() % Lanes;
  SFI_UNROLL
  for (int first = 0; first < Pieces; first += Lanes) {
    if (first + lane() % Lanes < Pieces) hw::copy_async(to + first, own + first, first < left);
  }
}

}  // namespace sfi::cuda
