// Elementary functions on vectors, within a few units in the last place. All pass NaN on.
#pragma once

#include "cpu/simd/vec.h"

namespace sfi::cpu {
namespace {

// ln 2 in two parts; small multiples of the first are exact.
constexpr float kLn2High = 355.f / 512,
                kLn2Low = static_cast<float>(0.6931471805599453 - 355. / 512);

// For x up to 88. Gives 0 below -87, where the result would not be a normal number.
SFI_INLINE Vec exp(Vec x) {
  constexpr float kRound = 3 << 22;  // adding it leaves the nearest integer in the low bits
  const Vec shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const Vec r = x - n * kLn2High - n * kLn2Low;
  Vec p = r * (1.f / 720) + 1.f / 120;
  p = p * r + 1.f / 24;
  p = p * r + 1.f / 6;
  p = p * r + 0.5f;
  p = p * r + 1.f;
  p = p * r + 1.f;
  const Vec y = p * (Vec)(((Bits)shifted + 127) << 23);
  return (Vec)((Ints)y & ~(x < -87.f));
}

// For positive normal x. Gives about -88 for 0.
SFI_INLINE Vec log(Vec x) {
  constexpr int32_t kRootHalf = 0x3f3504f3;
  const Ints exponent = (Ints)((Bits)x - kRootHalf) >> 23;
  const Vec m = (Vec)((Bits)x - ((Bits)exponent << 23));  // within a factor of sqrt(2) of 1
  const Vec s = (m - 1.f) / (m + 1.f), s2 = s * s;        // ln m = 2 atanh s
  const Vec series = (((s2 * (2.f / 9) + 2.f / 7) * s2 + 2.f / 5) * s2 + 2.f / 3) * s2 + 2.f;
  return __builtin_convertvector(exponent, Vec) * 0.693147181f + (s * series + x * 0.f);
}

SFI_INLINE Vec pow(Vec x, float y) { return x == 0.f ? Vec{} : exp(log(x) * y); }

SFI_INLINE Vec tanh(Vec x) {
  const Vec x2 = x * x;  // the series avoids the cancellation near 0
  Vec series = x2 * (-1382.f / 155925) + 62.f / 2835;
  series = ((series * x2 - 17.f / 315) * x2 + 2.f / 15) * x2 - 1.f / 3;
  return x2 < 0.125f ? x + x * x2 * series : 1.f - 2.f / (exp(min(splat(80.f), x + x)) + 1.f);
}

}  // namespace
}  // namespace sfi::cpu
