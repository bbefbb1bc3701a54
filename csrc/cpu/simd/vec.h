// Vectors of SFI_LANES floats, in the compiler's own notation, which serves x86 and Arm alike.
#pragma once

#include <cstdint>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#endif

#define SFI_INLINE [[gnu::always_inline]] inline
#define SFI_UNROLL _Pragma("GCC unroll 16")

namespace sfi::cpu {
namespace {

constexpr int kLanes = SFI_LANES;
constexpr int kLine = 64;  // bytes
constexpr float kInf = __builtin_inff();
constexpr float kLowest = -__FLT_MAX__;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

template <class V = Vec>
SFI_INLINE V load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
SFI_INLINE void store(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

SFI_INLINE void prefetch(const char* address) { __builtin_prefetch(address); }

// Keeps a value in a register. Left alone, the compiler loads it again for each use, and the loop
// runs out of load ports.
template <class V>
SFI_INLINE V held(V v) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(v));
#elif defined(__ARM_NEON)
  asm("" : "+w"(v));
#endif
  return v;
}

SFI_INLINE Vec splat(float x) { return x - Vec{}; }
SFI_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & INT32_MAX); }

template <class T>
SFI_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

// Gives b if either is NaN.
template <class T>
SFI_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

template <int... I>
SFI_INLINE Ints lane_numbers(std::integer_sequence<int, I...>) {
  return Ints{I...};
}
SFI_INLINE Ints iota() { return lane_numbers(Lanes{}); }

// Bit i says whether lane i of a comparison's result is set.
SFI_INLINE uint32_t lane_bits(Ints flags) {
#if defined(__AVX512DQ__)
  return _mm512_movepi32_mask((__m512i)flags);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)flags);
#elif defined(__ARM_NEON)
  return vaddvq_u32((uint32x4_t)(flags & Ints{1, 2, 4, 8}));
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= flags[lane] & 1 << lane;
  return bits;
#endif
}

// Lane i of the result is lane Pattern::source(i) of a and b, set end to end.
template <class Pattern, int... I>
SFI_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::source(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pattern::source(I)...});
#endif
}

template <int Distance>
struct Swap {
  static constexpr int source(int i) { return i ^ Distance; }
};

// Combines all lanes whose numbers are equal modulo `Keep`.
template <int Keep, int Distance = kLanes / 2, class Op>
SFI_INLINE Vec fold(Vec v, Op op) {
  if constexpr (Distance < Keep) {
    return v;
  } else {
    return fold<Keep, Distance / 2>(op(v, shuffle<Swap<Distance>>(v, v, Lanes{})), op);
  }
}

template <int Keep = 1>
SFI_INLINE Vec lane_sum(Vec v) {
  return fold<Keep>(v, [](Vec a, Vec b) { return a + b; });
}

template <int Keep = 1>
SFI_INLINE Vec lane_max(Vec v) {
  return fold<Keep>(v, [](Vec a, Vec b) { return max(a, b); });
}

// The even or odd lanes of a, then of b, within each span of lanes.
template <int Span, int Odd>
struct Unzip {
  static constexpr int source(int i) {
    const int twice = i % Span * 2 + Odd;
    return i / Span * Span + twice % Span + twice / Span * kLanes;
  }
};

// The even or odd runs of four lanes of a, then of b.
template <int Odd>
struct UnzipQuads {
  static constexpr int source(int i) { return (i / 4 * 2 + Odd) * 4 + i % 4; }
};

// Lane i of the result is the sum of all lanes of v[i]. The first two rounds stay within 128 bits,
// where shuffles are cheapest.
template <int Count = kLanes>
SFI_INLINE Vec sum_each(const Vec* v) {
  if constexpr (Count == 1) {
    return v[0];
  } else {
    const Vec a = sum_each<Count / 2>(v), b = sum_each<Count / 2>(v + Count / 2);
    if constexpr (Count <= 4) {
      return shuffle<Unzip<4, 0>>(a, b, Lanes{}) + shuffle<Unzip<4, 1>>(a, b, Lanes{});
    } else {
      return shuffle<UnzipQuads<0>>(a, b, Lanes{}) + shuffle<UnzipQuads<1>>(a, b, Lanes{});
    }
  }
}

// Lane i of the result combines all lanes of v[i % 4].
template <class Op>
SFI_INLINE Vec fold_quad(const Vec* v, Op op) {
  const auto pair = [&](Vec a, Vec b) {
    return op(shuffle<Unzip<4, 0>>(a, b, Lanes{}), shuffle<Unzip<4, 1>>(a, b, Lanes{}));
  };
  return fold<4>(pair(pair(v[0], v[1]), pair(v[2], v[3])), op);
}

SFI_INLINE Vec sum_quad(const Vec* v) {
  return fold_quad(v, [](Vec a, Vec b) { return a + b; });
}

// Turns four vectors of [kLanes, 4] into [4, kLanes].
SFI_INLINE void transpose_quads(const Vec* in, Vec* out) {
  const auto even = [](Vec a, Vec b) { return shuffle<Unzip<kLanes, 0>>(a, b, Lanes{}); };
  const auto odd = [](Vec a, Vec b) { return shuffle<Unzip<kLanes, 1>>(a, b, Lanes{}); };
  const Vec e0 = even(in[0], in[1]), e1 = even(in[2], in[3]);
  const Vec o0 = odd(in[0], in[1]), o1 = odd(in[2], in[3]);
  out[0] = even(e0, e1), out[1] = even(o0, o1), out[2] = odd(e0, e1), out[3] = odd(o0, o1);
}

// Entries [i, i + kLanes) of an array of n that has no slack; `fill` stands in past its end.
SFI_INLINE Vec load_within(const float* array, int32_t i, int32_t n, float fill) {
  if (__builtin_expect(i + kLanes <= n, 1)) return load(array + i);
  float part[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) part[lane] = i + lane < n ? array[i + lane] : fill;
  return load(part);
}

SFI_INLINE void store_within(float* array, int32_t i, int32_t n, Vec v) {
  if (__builtin_expect(i + kLanes <= n, 1)) return store(array + i, v);
  float part[kLanes];
  store(part, v);
  for (int lane = 0; i + lane < n; ++lane) array[i + lane] = part[lane];
}

// Adds up term(i) for i = 0, kLanes, ... below n. Two levels keep long sums accurate.
template <class Term>
SFI_INLINE float sum_over(int32_t n, Term term) {
  constexpr int32_t kRun = 32 * kLanes;
  double total = 0;
  for (int32_t begin = 0; begin < n; begin += kRun) {
    Vec sum{};
    for (int32_t i = begin, end = min(n, begin + kRun); i < end; i += kLanes) sum += term(i);
    total += lane_sum(sum)[0];
  }
  return static_cast<float>(total);
}

}  // namespace
}  // namespace sfi::cpu
