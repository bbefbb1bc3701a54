// One step of a dot product, in the cheapest form that the processor has for each format.
#pragma once

#include "cpu/simd/formats.h"

namespace sfi::cpu {
namespace {

template <class Format>
struct Dot {
  struct Operand {
    Vec parts[2];
  };
  template <class IsHalf>
  SFI_INLINE static Operand read(const char* row, int channel, IsHalf half) {
    const Step step = read_step<Format>(row, channel, half);
    return {{step.first, step.second}};
  }
  SFI_INLINE static Operand of_floats(Vec even, Vec odd) { return {{even, odd}}; }
  SFI_INLINE static Vec add(Vec sum, Vec q, Vec k) { return q * k + sum; }
};

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
template <>
struct Dot<BFloat16> {
  struct Operand {
    Bits parts[1];
  };
  template <class IsHalf>
  SFI_INLINE static Operand read(const char* row, int channel, IsHalf) {
    return {{load_bits<IsHalf::value>(row + 2 * channel)}};
  }
  SFI_INLINE static Vec add(Vec sum, Bits q, Bits k) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)q, (__m512bh)k);
#else
    return (Vec)vbfdotq_f32((float32x4_t)sum, vreinterpretq_bf16_u32((uint32x4_t)q),
                            vreinterpretq_bf16_u32((uint32x4_t)k));
#endif
  }
};

// fp8 keys, for queries that are bf16.
template <class Format>
struct Paired : Format {};

template <class Format>
struct Dot<Paired<Format>> : Dot<BFloat16> {
  template <class IsHalf>
  SFI_INLINE static Operand read(const char* row, int channel, IsHalf half) {
    if constexpr (kIsWidened<Format>) return Dot<BFloat16>::read(row, channel, half);
    return {{Float8::as_bfloat16<IsHalf::value>(row + channel)}};
  }
  SFI_INLINE static Operand of_floats(Vec even, Vec odd) {
    return {{(Bits)even >> 16 | (Bits)odd}};
  }
};
#else
template <class Format>
using Paired = Format;
#endif

template <class Format>
constexpr int kStepBytes = kStep * sizeof(typename Format::Scalar);

}  // namespace
}  // namespace sfi::cpu
