// Exact top-k by bisection on the threshold: counting is so cheap on vectors that twenty passes
// beat one scalar histogram. When few scores win, a sample first rules most of them out.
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

constexpr int kRun = 64;

// Writes the places i in [first, first + kRun) at which test(i), a vector, holds. Counts them.
template <class Test>
SFI_INLINE int32_t collect(int32_t first, int32_t* places, Test test) {
  int32_t count = 0;
#if defined(__AVX512F__)
  SFI_UNROLL
  for (int j = 0; j < kRun; j += kLanes) {
    const uint32_t bits = lane_bits(test(first + j)), found = __builtin_popcount(bits);
    const __m512i packed = _mm512_maskz_compress_epi32(bits, (__m512i)(iota() + (first + j)));
    _mm512_mask_storeu_epi32(places + count, (1 << found) - 1, packed);
    count += found;
  }
#else
  uint64_t bits = 0;
  SFI_UNROLL
  for (int j = 0; j < kRun; j += kLanes) bits |= uint64_t{lane_bits(test(first + j))} << j;
  for (; bits; bits &= bits - 1) places[count++] = first + __builtin_ctzll(bits);
#endif
  return count;
}

// As `collect`, where few places hold, and `places` has room for a whole run. It writes four
// without asking how many there are, since that branch would be mispredicted in every run.
template <class Test>
SFI_INLINE int32_t collect_few(int32_t first, int32_t* places, Test test) {
  uint64_t bits = 0;
  SFI_UNROLL
  for (int j = 0; j < kRun; j += kLanes) bits |= uint64_t{lane_bits(test(first + j))} << j;
  const int32_t count = __builtin_popcountll(bits);
  do {
    SFI_UNROLL
    for (int j = 0; j < 4; ++j, bits &= bits - 1)
      *places++ = first + __builtin_ctzll(bits | 1ull << 63);
  } while (bits);
  return count;
}

// For 0 < k <= n. `keys` may be the scores' own memory.
void bisect(const float* scores, int32_t n, int32_t k, int32_t* places, int32_t* keys) {
  static_assert(kRun <= kSlack);
  const float any = scores[0];
  Ints lowest = Ints{} + INT32_MAX, highest = Ints{} + kNanKey;
  for (int32_t i = 0; i < n; i += kLanes) {
    const Ints key = ordered(load_within(scores, i, n, any));
    lowest = min(key, lowest), highest = max(key, highest);
    store(keys + i, key);
  }
  for (int j = 0; j < kRun; j += kLanes) store(keys + n + j, Ints{} + kPaddingKey);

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
  const auto wins = [&](int32_t j) { return load<Ints>(keys + j) > static_cast<int32_t>(high); };
  for (; taken < k; i += kRun) taken += collect(i, places + taken, wins);
}

// A score that a few more than k of the n reach, most likely. It is NaN if too many are.
float likely_floor(const float* scores, int32_t n, int32_t k, int32_t* scratch) {
  constexpr int32_t kEvery = 16;
  const auto place = [](int32_t i) { return i * kEvery + i * 7 % kEvery; };
  const int32_t size = n / kEvery, expected = k / kEvery + 1;
  const int32_t rank = min(size, expected + static_cast<int32_t>(3.5f * __builtin_sqrtf(expected)));
  auto* sample = reinterpret_cast<float*>(scratch);
  for (int32_t i = 0; i < size; ++i) sample[i] = scores[place(i)];
  int32_t* best = scratch + size + kSlack;
  bisect(sample, size, rank, best, scratch);
  float floor = kInf;
  for (int32_t i = 0; i < rank && floor == floor; ++i) floor = min(floor, scores[place(best[i])]);
  return floor;
}

// Returns false if the sample has misled it, and fewer than k or too many scores are left.
bool topk_of_few(const float* scores, int32_t n, int32_t k, int32_t* places, int32_t* scratch) {
  const float floor = likely_floor(scores, n, k, scratch);
  const int32_t room = n / 2 - kSlack - kRun;
  int32_t *origins = scratch + n / 2, count = 0, i = 0;
  const auto reaches = [&](int32_t j) { return load(scores + j) >= floor; };
  for (; i + kRun <= n && count <= room; i += kRun)
    count += collect_few(i, origins + count, reaches);
  if (count > room) return false;
  for (; i < n; ++i) origins[count] = i, count += scores[i] >= floor;
  if (count < k) return false;
  auto* left = reinterpret_cast<float*>(scratch);
  for (int32_t j = 0; j < count; ++j) left[j] = scores[origins[j]];
  bisect(left, count, k, places, scratch);
  for (int32_t j = 0; j < k; ++j) places[j] = origins[places[j]];
  return true;
}

void topk(const float* scores, int32_t n, int32_t k, int32_t* places, int32_t* scratch) {
  k = min(k, n);
  if (k == 0 || (n >= 2048 && k < n / 4 && topk_of_few(scores, n, k, places, scratch))) return;
  bisect(scores, n, k, places, scratch);
}

}  // namespace
}  // namespace sfi::cpu
