// The fit of values to keys, and the extra key that a query gets from it.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/math.h"

namespace sfi::cpu {
namespace {

SFI_INLINE Vec square_root(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

void centre(float* rows, int32_t count, int32_t dim, float* mean, float* deviation) {
  const float inverse = count ? 1.f / count : 0;
  for (int c = 0; c < dim; c += kLanes) {
    Vec sum{}, squares{};
    for (int t = 0; t < count; ++t) sum += load(rows + t * dim + c);
    sum *= inverse;
    for (int t = 0; t < count; ++t) {
      const Vec rest = load(rows + t * dim + c) - sum;
      store(rows + t * dim + c, rest);
      squares += rest * rest;
    }
    store(mean + c, sum), store(deviation + c, square_root(squares * inverse));
  }
}

// Adds to out[r] the sum over i < depth of left[r, i] * right[i], for some vectors of columns.
template <int Rows, int Vecs>
SFI_INLINE void multiply(const float* left, int64_t row_step, int64_t depth_step,
                         const float* right, int64_t stride, int depth, Vec (&out)[Rows][Vecs]) {
  for (int i = 0; i < depth; ++i, left += depth_step, right += stride) {
    Vec x[Vecs];
    SFI_UNROLL
    for (int j = 0; j < Vecs; ++j) x[j] = held(load(right + j * kLanes));
    SFI_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(left[r * row_step]);
      SFI_UNROLL
      for (int j = 0; j < Vecs; ++j) out[r][j] += x[j] * factor;
    }
  }
}

// Channels come in multiples of 16. One broadcast serves that many.
constexpr int kColumns = 16, kColumnVecs = kColumns / kLanes;

void covariance(const float* keys, const float* values, int32_t count, int32_t dim, int32_t v_dim,
                float* out, int64_t out_stride) {
  constexpr int kSamples = 32,
                kRows = 8 / kColumnVecs;  // A run of samples stays in the first-level cache.
  const float inverse = count ? 1.f / count : 0;
  for (int row = 0; row < dim; ++row) __builtin_memset(out + row * out_stride, 0, 4 * v_dim);
  for (int first = 0; first < count;
       first += kSamples, keys += kSamples * dim, values += kSamples * v_dim) {
    for (int column = 0; column < v_dim; column += kColumns) {
      for (int row = 0; row < dim; row += kRows) {
        Vec sums[kRows][kColumnVecs] = {};
        multiply(keys + row, 1, dim, values + column, v_dim, min(count - first, kSamples), sums);
        SFI_UNROLL
        for (int r = 0; r < kRows; ++r) {
          float* to = out + (row + r) * out_stride + column;
          SFI_UNROLL
          for (int j = 0; j < kColumnVecs; ++j, to += kLanes)
            store(to, load(to) + sums[r][j] * inverse);
        }
      }
    }
  }
}

// Lane i belongs to query i % 4.
SFI_INLINE Vec unread_logits(const Estimate& e) {
  Vec margins[kQuad] = {};
  for (int c = 0; c < e.head_dim; c += kLanes) {
    for (int r = 0; r < kQuad; ++r)
      margins[r] += magnitude(load(e.q + r * e.head_dim + c)) * load(e.key_size + c);
  }
  const Vec margin = sum_quad(margins) * e.rounding;
  const auto logits = [&](int i) {
    const Vec x = load(e.group_logits + i) - margin;
    const Vec capped = e.softcap > 0 ? tanh(x / e.softcap) * e.softcap : x;
    return load(e.counts + i) > 0.f ? capped : splat(-kInf);
  };
  Vec top = splat(kLowest), sum{};
  for (int i = 0; i < e.groups * kQuad; i += kLanes) top = max(logits(i), top);
  top = lane_max<kQuad>(top);
  for (int i = 0; i < e.groups * kQuad; i += kLanes)
    sum += load(e.counts + i) * exp(logits(i) - top);
  sum = lane_sum<kQuad>(sum);
  return sum == 0.f ? splat(-kInf) : top + log(sum);
}

void estimate(const Estimate& e) {
  const Vec logits = unread_logits(e);
  for (int r = 0; r < e.queries; ++r) e.logits[r] = logits[r] + e.boost;
  for (int first = 0; first < e.v_dim; first += kColumns) {
    Vec shifts[kQuad][kColumnVecs] = {};
    if (e.slope) multiply(e.q, e.head_dim, 1, e.slope + first, e.slope_stride, e.head_dim, shifts);
    for (int j = 0, c = first; j < kColumnVecs; ++j, c += kLanes) {
      const Vec bound = e.slope ? load(e.value_deviation + c) : Vec{};
      for (int r = 0; r < e.queries; ++r) {
        const Vec shift = min(bound, max(-bound, shifts[r][j] * e.slope_share));
        store(e.values + r * e.v_dim + c, load(e.value_mean + c) + shift);
      }
    }
  }
}

}  // namespace
}  // namespace sfi::cpu
