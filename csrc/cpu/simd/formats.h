// The number formats. A row is read in steps of two vectors, in whatever channel order is
// cheapest to decode: queries are read the same way, so dot products do not notice. `widen` reads
// one vector in the channels' own order, and `narrow` is its inverse.
#pragma once

#include <type_traits>

#include "common/fp8.h"
#include "cpu/simd/vec.h"
#include "sfi/sfi.h"

namespace sfi::cpu {
namespace {

constexpr int kStep = 2 * kLanes;  // channels
// Head sizes are multiples of 16, so only the widest vectors can end a row on half a step.
constexpr bool kHalfSteps = kStep > 16;

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

struct Step {
  Vec first, second;
};

// One vector of bytes, or half of one followed by zeros.
template <bool Half>
SFI_INLINE Bits load_bits(const char* from) {
  if constexpr (!Half) return load<Bits>(from);
  Bits bits{};
  __builtin_memcpy(&bits, from, sizeof bits / 2);
  return bits;
}

struct Float32 {
  using Scalar = float;
  SFI_INLINE static Vec widen(const char* from) { return load(from); }
  template <bool Half>
  SFI_INLINE static Step read(const char* from) {
    return {load(from), Half ? Vec{} : load(from + sizeof(Vec))};
  }
  static int place(int channel) { return channel; }
  static Scalar round(float x) { return x; }
  SFI_INLINE static Vec narrow(Vec x) { return x; }
};

struct BFloat16 {
  using Scalar = uint16_t;
  SFI_INLINE static Vec widen(const char* from) {
#if defined(__AVX512F__)
    return (Vec)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)) << 16);
#elif defined(__AVX2__)
    return (Vec)((Bits)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);
#elif defined(__ARM_NEON)
    return (Vec)vshll_n_u16(load<uint16x4_t>(from), 16);
#else
    return (Vec)(__builtin_convertvector(load<Halves>(from), Bits) << 16);
#endif
  }
  // Even channels, then odd ones: one instruction for each vector.
  template <bool Half>
  SFI_INLINE static Step read(const char* from) {
    const Bits pairs = load_bits<Half>(from);
    return {(Vec)(pairs << 16), (Vec)(pairs & 0xffff0000u)};
  }
  static int place(int channel) {
    return channel / kStep * kStep + channel % 2 * kLanes + channel % kStep / 2;
  }
  static Scalar round(float x) {
    const auto bits = load<uint32_t>(&x);
    return static_cast<Scalar>(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
  SFI_INLINE static Halves narrow(Vec x) {
    const Bits rounded = ((Bits)x + 0x7fff + ((Bits)x >> 16 & 1)) >> 16;
    return __builtin_convertvector(x != x ? Bits{} + 0x7fc0 : rounded, Halves);
  }
};

struct Float16 {
  using Scalar = uint16_t;
  SFI_INLINE static Vec widen(const char* from) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__F16C__)
    return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__ARM_NEON)
    return (Vec)vcvt_f32_f16(load<float16x4_t>(from));
#else
    const Bits h = __builtin_convertvector(load<Halves>(from), Bits), rest = h & 0x7fff;
    const Bits normal = (rest << 13) + (112u << 23);
    const Bits tiny = (Bits)(__builtin_convertvector((Ints)rest, Vec) * 0x1p-24f);
    const Bits size = (Ints)rest < 0x400    ? tiny
                      : (Ints)rest < 0x7c00 ? normal
                                            : normal | 0xffu << 23;
    return (Vec)(size | (h ^ rest) << 16);
#endif
  }
  template <bool Half>
  SFI_INLINE static Step read(const char* from) {
    return {widen(from), Half ? Vec{} : widen(from + sizeof(Vec) / 2)};
  }
  static int place(int channel) { return channel; }
  static Scalar round(float x) {
    const uint32_t sign = load<uint32_t>(&x) >> 16 & 0x8000, rest = load<uint32_t>(&x) & 0x7fffffff;
    const float aligned = __builtin_fabsf(x) + 0.5f;  // its last bit is worth 2^-24
    const uint32_t tiny = load<uint32_t>(&aligned) - 0x3f000000;
    const uint32_t normal = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    const uint32_t size = x != x ? 0x7e00 : rest < 113u << 23 ? tiny : min(normal, 0x7c00u);
    return static_cast<Scalar>(sign | size);
  }
  SFI_INLINE static Halves narrow(Vec x) {
#if defined(__AVX512F__)
    return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__)
    return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__ARM_NEON)
    return (Halves)vcvt_f16_f32((float32x4_t)x);
#else
    Halves halves;
    for (int lane = 0; lane < kLanes; ++lane) halves[lane] = round(x[lane]);
    return halves;
#endif
  }
};

// One vector of signed bytes.
SFI_INLINE Ints sign_extended(const char* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from));
#elif defined(__ARM_NEON)
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
#else
  using Signed = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Signed>(from), Ints);
#endif
}

// Quantized weights.
struct Int8 {
  using Scalar = int8_t;
  SFI_INLINE static Vec widen(const char* from) {
    return __builtin_convertvector(sign_extended(from), Vec);
  }
  template <bool Half>
  SFI_INLINE static Step read(const char* from) {
    return {widen(from), widen(from + kLanes)};
  }
};

// e4m3. `read` leaves its values kFp8Shortfall too small, which the other factor makes up for.
struct Float8 {
  using Scalar = int8_t;
  using Codes = int8_t __attribute__((vector_size(kLanes)));
  static constexpr uint32_t kFields = 0x87f00000;  // of a sign-extended code, 20 bits up

  SFI_INLINE static Vec widen(const char* from) {
    return (Vec)((Bits)sign_extended(from) << 20 & kFields) * kFp8Shortfall;
  }
  // A step's codes, each sign-extended to 16 bits.
  template <bool Half>
  SFI_INLINE static Bits pairs(const char* from) {
#if defined(__AVX512F__)
    return (Bits)_mm512_maskz_cvtepi8_epi16(
        ~0u, Half ? _mm256_zextsi128_si256(load<__m128i>(from)) : load<__m256i>(from));
#elif defined(__AVX2__)
    return (Bits)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(__ARM_NEON)
    return (Bits)vmovl_s8(load<int8x8_t>(from));
#else
    using Bytes = int8_t __attribute__((vector_size(kStep)));
    using Shorts = int16_t __attribute__((vector_size(2 * kStep)));
    return (Bits) __builtin_convertvector(load<Bytes>(from), Shorts);
#endif
  }
  template <bool Half>
  SFI_INLINE static Bits as_bfloat16(const char* from) {
    return pairs<Half>(from) << 4 & (kFields | kFields >> 16);
  }
  template <bool Half>
  SFI_INLINE static Step read(const char* from) {
    const Bits both = pairs<Half>(from);
    return {(Vec)(both << 20 & kFields), (Vec)(both << 4 & kFields)};
  }
  static int place(int channel) { return BFloat16::place(channel); }
  // Of numbers up to kFp8Largest. A subnormal code would be a subnormal float after `read`, which
  // Intel's processors multiply a hundred times more slowly.
  SFI_INLINE static Codes round(Vec x) {
    const auto size = (Bits)magnitude(x);
    const Bits code = (size - (120u << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
    return __builtin_convertvector(
        magnitude(x) >= kFp8LeastNormal ? code | ((Bits)x >> 24 & 0x80) : Bits{}, Codes);
  }
};

// Queries and weights that meet fp8 codes make up for most of kFp8Shortfall, and their sums for the
// rest. So neither the factors overflow, nor do the products become subnormal.
constexpr float kLift = 0x1p90f, kLiftRest = kFp8Shortfall / kLift;

// A tile of fp8 that has become bf16 once, for several quads of queries. It has the same shortfall.
struct WidenedFloat8 : BFloat16 {};

template <class Format>
constexpr bool kIsWidened = std::is_base_of_v<WidenedFloat8, Format>;
template <class Format>
constexpr bool kIsScaled = std::is_base_of_v<Float8, Format> || kIsWidened<Format>;

template <bool Value>
struct Flag {
  static constexpr bool value = Value;
};

// Calls body(channel, is_half) for each step of a row.
template <class Body>
SFI_INLINE void for_steps(int head_dim, Body body) {
  int channel = 0;
  for (; channel + kStep <= head_dim; channel += kStep) body(channel, Flag<false>{});
  if constexpr (kHalfSteps) {
    if (channel < head_dim) body(channel, Flag<true>{});
  }
}

template <class Format, class IsHalf>
SFI_INLINE Step read_step(const char* row, int channel, IsHalf) {
  return Format::template read<IsHalf::value>(row + channel * sizeof(typename Format::Scalar));
}

template <class Body>
SFI_INLINE auto with_format(int32_t dtype, Body body) {
  if (dtype == SFI_FLOAT32) return body(Float32{});
  return dtype == SFI_BFLOAT16 ? body(BFloat16{}) : body(Float16{});
}

template <class Body>
SFI_INLINE auto with_cache_format(int32_t dtype, Body body) {
  return dtype == SFI_FLOAT8_E4M3 ? body(Float8{}) : with_format(dtype, body);
}

}  // namespace
}  // namespace sfi::cpu
