// Combines the chunks' running softmaxes into the output and its log-sum-exp.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/formats.h"
#include "cpu/simd/math.h"

namespace sfi::cpu {
namespace {

// `Format` is the output's, and `Order` the one whose channel order the sums have.
template <class Format, class Order>
void merge_query(const DecodeShape& shape, const Merge& m, int query) {
  const int head = query / shape.q_len, t = query % shape.q_len, lane = query % kQuad;
  const auto state = [&](int chunk) {
    const int64_t number = int64_t{chunk} * shape.quads + query / kQuad;
    return reinterpret_cast<const QuadState*>(m.states + number * shape.quad_bytes);
  };
  const float sink = m.sink_logits ? m.sink_logits[head] : -kInf;
  float top = max(sink, kLowest);
  for (int c = 0; c < m.chunks; ++c) top = max(state(c)->max[lane], top);

  float total = __builtin_expf(sink - top), sums[SFI_MAX_MLA_V_DIM];
  __builtin_memset(sums, 0, shape.padded_dim * sizeof(float));
  for (int c = 0; c < m.chunks; ++c) {
    const float weight = __builtin_expf(state(c)->max[lane] - top);
    total += weight * lane_sum<kQuad>(load(state(c)->sum))[lane];
    const float* part = reinterpret_cast<const float*>(state(c) + 1) + lane * shape.padded_dim;
    for (int i = 0; i < shape.padded_dim; i += kLanes) {
      store(sums + i,
            load(sums + i) + load(part + i) * (kIsScaled<Order> ? weight * kLiftRest : weight));
    }
  }

  auto* out = reinterpret_cast<typename Format::Scalar*>(m.out + t * m.out_token_stride +
                                                         head * m.out_head_stride);
  float inverse = total == 0 ? 0 : 1 / total, lse = top + __builtin_logf(total);
  if (m.unread_logits) {
    const float logit = m.unread_logits[query], peak = max(logit, top);
    const float weight = __builtin_expf(logit - peak);
    const float whole = total * __builtin_expf(top - peak) + weight;
    const float share = m.unread_share * weight / whole;
    const float* value = m.unread_values + query * shape.v_dim;
    for (int i = 0; i < shape.v_dim; ++i) {
      float& sum = sums[Order::place(i)];
      sum = sum * inverse * (1 - share) + value[i] * share;
    }
    inverse = 1, lse = peak + __builtin_logf(whole);
  }
  for (int i = 0; i < shape.v_dim; ++i) out[i] = Format::round(sums[Order::place(i)] * inverse);
  m.lse[head * m.lse_head_stride + t] = lse;
}

void merge(const DecodeShape& shape, const Merge& m) {
  with_format(shape.dtype, [&](auto format) {
    for (int query = 0; query < shape.group * shape.q_len; ++query) {
      using Format = decltype(format);
      (shape.cache_dtype == SFI_FLOAT8_E4M3 ? merge_query<Format, Float8>
                                            : merge_query<Format, Format>)(shape, m, query);
    }
  });
}

}  // namespace
}  // namespace sfi::cpu
