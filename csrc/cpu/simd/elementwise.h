// The small arithmetic between a model's layers. It computes in fp32 and rounds once, as torch
// does, so the two give the same bits.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/panel.h"

namespace sfi::cpu {
namespace {

SFI_INLINE Vec read_operand(const Strided& x, const char* row, int64_t i, int64_t n) {
  return with_format(x.dtype, [&](auto format) __attribute__((always_inline)) {
    using Format = decltype(format);
    if (x.strides[0]) return read_words<Singles, Format>(row, i, n);
    return splat(read_words<Singles, Format>(row, 0, 1)[0]);
  });
}

SFI_INLINE Vec combine(Arithmetic op, Vec a, Vec b) {
  switch (op) {
    case Arithmetic::kAdd:
      return a + b;
    case Arithmetic::kSubtract:
      return a - b;
    case Arithmetic::kMultiply:
      return a * b;
    case Arithmetic::kDivide:
      return a / b;
    default:
      return a;
  }
}

void elementwise(const Elementwise& p) {
  const int64_t n = p.shape[0];
  const bool is_raw = p.op == Arithmetic::kCopy && p.a.dtype == p.out.dtype && p.a.strides[0];
  int64_t index[kStridedDims] = {};
  char *out = p.out.data, *a = p.a.data, *b = p.b.data;
  for (int dim = 0; dim < kStridedDims;) {
    if (is_raw) {
      __builtin_memmove(out, a, n * p.out.strides[0]);
    } else {
      for (int64_t i = 0; i < n; i += kLanes) {
        const Vec other = b ? read_operand(p.b, b, i, n) : splat(p.number);
        const Vec result = combine(p.op, read_operand(p.a, a, i, n), other);
        with_format(p.out.dtype, [&](auto format) __attribute__((always_inline)) {
          write_at_most<decltype(format)>(out + i * p.out.strides[0], result, n - i);
        });
      }
    }
    // The next row, as an odometer counts.
    for (dim = 1; dim < kStridedDims; ++dim) {
      const int64_t step = ++index[dim] < p.shape[dim] ? 1 : 1 - p.shape[dim];
      out += step * p.out.strides[dim], a += step * p.a.strides[dim], b += step * p.b.strides[dim];
      if (step == 1) break;
      index[dim] = 0;
    }
  }
}

}  // namespace
}  // namespace sfi::cpu
