// A linear layer for a few rows. The weights stream from memory once, in their stored type.
//
// `Products` is the arithmetic, from float_products.h or integer_products.h. Its `multiply` gives
// the dot products of every row of x with kStreams rows of weights, as [row, stream].
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/formats.h"

namespace sfi::cpu {
namespace {

template <class Format>
SFI_INLINE float read_one(const char* array, int64_t i) {
  using Scalar = typename Format::Scalar;
  Scalar copies[kStep];
  for (Scalar& copy : copies) copy = load<Scalar>(array + i * sizeof(Scalar));
  return Format::template read<false>(reinterpret_cast<const char*>(copies)).first[0];
}

constexpr int kStreams = 4;

// One row is faster at half the distance with AVX2, and narrower vectors do the same.
constexpr int64_t prefetch_bytes(int rows) { return kLanes < 16 && rows == 1 ? 512 : 1024; }

// Each turn takes one output from each of `kStreams` stretches, so that each of its rows of weights
// continues a long stream: memory delivers more from several of those than from one.
template <class Format, class Products>
void linear_as(const Linear& p, const float* operands, int64_t begin, int64_t end) {
  const auto* x = reinterpret_cast<const typename Products::Operand*>(operands);
  auto* out = reinterpret_cast<typename Format::Scalar*>(p.out);
  const int64_t row_bytes = p.in_features * Products::kBytes;
  const int64_t stretch = (end - begin + kStreams - 1) / kStreams;
  for (int64_t i = 0; i < stretch; ++i) {
    int64_t outputs[kStreams];
    const char* weights[kStreams];
    for (int o = 0; o < kStreams; ++o) {
      outputs[o] = min(begin + o * stretch + i, end - 1);  // The last one may be computed again.
      weights[o] = p.weight + outputs[o] * row_bytes;
    }
    float sums[kStreamedRows * kStreams];
    Products::multiply(weights, x, p.rows, p.in_features, sums);
    for (int o = 0; o < kStreams; ++o) {
      const float scale = p.scale ? p.scale[outputs[o]] : 1;
      const float bias = p.bias ? read_one<Format>(p.bias, outputs[o]) : 0;
      for (int r = 0; r < p.rows; ++r)
        out[r * p.out_features + outputs[o]] = Format::round(sums[r * kStreams + o] * scale + bias);
    }
  }
}

}  // namespace
}  // namespace sfi::cpu
