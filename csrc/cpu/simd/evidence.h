// Step 1 of the Selector: from one KV head's logits over J to its evidence.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/math.h"

namespace sfi::cpu {
namespace {

// x^(1/alpha). The paper's alpha makes it a square.
SFI_INLINE Vec unpool(Vec x, float alpha) { return alpha == 0.5f ? x * x : pow(x, 1 / alpha); }

// Replaces logits by numbers proportional to p^alpha, and returns the factor that is missing.
float pooled_softmax(float* row, int32_t n, float alpha) {
  store(row + n, splat(-kInf));
  store(row + n + kLanes, splat(-kInf));
  Vec even = splat(kLowest), odd = even;
  for (int32_t i = 0; i < n; i += 2 * kLanes) {
    even = max(load(row + i), even), odd = max(load(row + i + kLanes), odd);
  }
  const Vec top = lane_max(max(even, odd));
  const float total = sum_over(n, [&](int32_t i) {
    const Vec shifted = load(row + i) - top, pooled = exp(shifted * alpha);
    store(row + i, pooled);
    return alpha == 0.5f ? pooled * pooled : exp(shifted);
  });
  return __builtin_powf(total, -alpha);
}

// sum = (first ? 0 : sum) + factor * row. The two may be the same array.
SFI_INLINE void accumulate(float* sum, const float* row, float factor, bool first, int32_t n) {
  for (int32_t i = 0; i < n; i += kLanes) {
    store(sum + i, load(row + i) * factor + (first ? Vec{} : load(sum + i)));
  }
}

void evidence(const DecodeShape& shape, float* logits, int64_t stride, int32_t n, float alpha,
              float* scores) {
  const auto total_of = [&](const float* pooled) {
    return sum_over(n, [&](int32_t i) { return unpool(load(pooled + i), alpha); });
  };
  for (int head = 0; head < shape.group; ++head) {
    float* pooled = logits + head * shape.q_len * stride;
    float factor = pooled_softmax(pooled, n, alpha);
    if (shape.q_len > 1) {
      // A head's queries are pooled and normalised before the heads are.
      accumulate(pooled, pooled, factor / shape.q_len, true, n);
      for (int t = 1; t < shape.q_len; ++t) {
        float* row = pooled + t * stride;
        accumulate(pooled, row, pooled_softmax(row, n, alpha) / shape.q_len, false, n);
      }
      factor = __builtin_powf(total_of(pooled), -alpha);
    }
    accumulate(logits, pooled, factor / shape.group, head == 0, n);
  }
  const float inverse = 1 / total_of(logits);
  for (int32_t i = 0; i < n; i += kLanes) {
    store_within(scores, i, n, unpool(load(logits + i), alpha) * inverse);
  }
}

}  // namespace
}  // namespace sfi::cpu
