// The integer linear kernels for any x86 instruction set, with its integer products in plain C++.
// The compiler itself splits vectors that are too wide for this processor.
#include <algorithm>

#include "cpu/simd/vec.h"

namespace {

using sfi::cpu::Ints;

// Each lane gets the sum of its items' products. Like the instructions, it wraps around.
template <class A, class B>
Ints add_products(Ints sums, Ints a, Ints b) {
  constexpr int kItems = 4 / sizeof(A);
  for (int i = 0; i < SFI_LANES * kItems; ++i) {
    const int product = reinterpret_cast<const A*>(&a)[i] * reinterpret_cast<const B*>(&b)[i];
    sums[i / kItems] = static_cast<int32_t>(int64_t{sums[i / kItems]} + product);
  }
  return sums;
}

// Each pair of products is added in 16 bits, and saturates.
Ints add_pairs(Ints a, Ints b) {
  const auto product = [&](int i) {
    return reinterpret_cast<uint8_t*>(&a)[i] * reinterpret_cast<int8_t*>(&b)[i];
  };
  int16_t sums[2 * SFI_LANES];
  for (int i = 0; i < 2 * SFI_LANES; ++i)
    sums[i] = static_cast<int16_t>(std::clamp(product(2 * i) + product(2 * i + 1), -32768, 32767));
  return sfi::cpu::load<Ints>(sums);
}

}  // namespace

#define __m256i Ints
#define __m512i Ints
#define _mm512_dpbusd_epi32 add_products<uint8_t, int8_t>
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 add_products<uint8_t, int8_t>
#define _mm512_madd_epi16(a, b) add_products<int16_t, int16_t>(Ints{}, a, b)
#define _mm512_maddubs_epi16 add_pairs
#define SFI_ISA_TABLE emulated

#include "cpu/linear.cpp"
#include "cpu/simd/integer.cpp"

namespace sfi::cpu {

const Isa& isa() {
  static const Isa own = {"emulated", nullptr, &emulated};
  return own;
}

extern "C" void run(int32_t dtype, int32_t rows, int32_t inputs, int32_t outputs, const char* x,
                    const char* weight, const float* scale, const char* bias, char* out) {
  const Linear layer = {
      WeightFormat::kInt8Dynamic, dtype, rows, inputs, outputs, x, weight, scale, bias, out};
  linear(sfi_context{}, &layer, 1);
}

}  // namespace sfi::cpu
