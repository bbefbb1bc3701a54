// Exact top-k by bisection on the threshold. Counting is so cheap on vectors that twenty passes
// beat one scalar histogram, and there is no candidate buffer to overflow.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vec.h"

namespace sfi::cpu {
namespace {

constexpr int32_t kNanKey = INT32_MIN + 1, kPaddingKey = INT32_MIN;

// Integers in the order of the floats, with the two zeros equal and NaN below -inf.
SFI_INLINE Ints ordered(Vec x) {
  const Ints size = (Ints)x & INT32_MAX;
  return x != x ? Ints{} + kNanKey : x < 0.f ? -size : size;
}

SFI_INLINE int32_t count_above(const int32_t* keys, int32_t n, int32_t threshold) {
  Ints counts[4] = {};
  for (int32_t i = 0; i < n; i += 4 * kLanes) {
    SFI_UNROLL
    for (int j = 0; j < 4; ++j) counts[j] -= load<Ints>(keys + i + j * kLanes) > threshold;
  }
  const Ints lanes = counts[0] + counts[1] + counts[2] + counts[3];
  int32_t count = 0;
  for (int lane = 0; lane < kLanes; ++lane) count += lanes[lane];
  return count;
}

void topk(const float* scores, int32_t n, int32_t k, int32_t* places, int32_t* keys) {
  static_assert(4 * kLanes <= kSlack);
  k = min(k, n);
  if (k == 0) return;
  Ints lowest = Ints{} + INT32_MAX, highest = Ints{} + kNanKey;
  for (int32_t i = 0; i < n; i += kLanes) {
    const Ints key = ordered(load_within(scores, i, n, scores[0]));
    lowest = min(key, lowest), highest = max(key, highest);
    store(keys + i, key);
  }
  for (int j = 0; j < 4; ++j) store(keys + n + j * kLanes, Ints{} + kPaddingKey);

  // At most k keys lie above `high`, and at least k from `low` up.
  int64_t low = INT32_MAX, high = kNanKey;
  for (int lane = 0; lane < kLanes; ++lane) {
    low = min<int64_t>(low, lowest[lane]), high = max<int64_t>(high, highest[lane]);
  }
  int32_t above = 0;
  while (low < high && above < k) {
    const int64_t middle = low + (high - low) / 2;
    const int32_t count = count_above(keys, n, static_cast<int32_t>(middle));
    if (count > k) {
      low = middle + 1;
    } else {
      high = middle, above = count;
    }
  }

  // The first keys that equal the threshold make up the number.
  int32_t taken = 0, i = 0;
  for (int32_t ties = k - above; ties > 0; ++i) {
    places[taken] = i;
    taken += keys[i] >= high, ties -= keys[i] == high;
  }
  for (; taken < k; ++i) {
    places[taken] = i;
    taken += keys[i] > high;
  }
}

}  // namespace
}  // namespace sfi::cpu
