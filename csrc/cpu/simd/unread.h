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

// Adds to out[r] the sum over i < depth of left[r, i] * right[i], for one vector of columns.
template <int Rows>
SFI_INLINE void multiply(const float* left, int64_t row_step, int64_t depth_step,
                         const float* right, int64_t stride, int depth, Vec (&out)[Rows]) {
  for (int i = 0; i < depth; ++i, left += depth_step, right += stride) {
    const Vec x = held(load(right));
    SFI_UNROLL
    for (int r = 0; r < Rows; ++r) out[r] += x * left[r * row_step];
  }
}

void covariance(const float* keys, const float* values, int32_t count, int32_t dim, int32_t v_dim,
                float* out, int64_t out_stride) {
  constexpr int kSamples = 32, kRows = 8;  // A run of samples stays in the first-level cache.
  const float inverse = count ? 1.f / count : 0;
  for (int row = 0; row < dim; ++row) __builtin_memset(out + row * out_stride, 0, 4 * v_dim);
  for (int first = 0; first < count;
       first += kSamples, keys += kSamples * dim, values += kSamples * v_dim) {
    for (int column = 0; column < v_dim; column += kLanes) {
      for (int row = 0; row < dim; row += kRows) {
        Vec sums[kRows] = {};
        multiply(keys + row, 1, dim, values + column, v_dim, min(count - first, kSamples), sums);
        SFI_UNROLL
        for (int r = 0; r < kRows; ++r) {
          float* to = out + (row + r) * out_stride + column;
          store(to, load(to) + sums[r] * inverse);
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
  for (int c = 0; c < e.v_dim; c += kLanes) {
    Vec shifts[kQuad] = {};
    if (e.slope) {
      multiply(e.q, e.head_dim, 1, e.slope + c, e.slope_stride, e.head_dim, shifts);
      const Vec bound = load(e.value_deviation + c);
      for (Vec& shift : shifts) shift = min(bound, max(-bound, shift * e.slope_share));
    }
    for (int r = 0; r < e.queries; ++r)
      store(e.values + r * e.v_dim + c, load(e.value_mean + c) + shifts[r]);
  }
}

}  // namespace
}  // namespace sfi::cpu
