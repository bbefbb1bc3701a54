// Combines the chunks' running softmaxes into the output and its log-sum-exp.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/formats.h"
#include "cpu/simd/math.h"

namespace sfi::cpu {
namespace {

template <class Format>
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
      store(sums + i, load(sums + i) + load(part + i) * weight);
    }
  }

  auto* out = reinterpret_cast<typename Format::Scalar*>(m.out + t * m.out_token_stride +
                                                         head * m.out_head_stride);
  const float inverse = total == 0 ? 0 : 1 / total;
  for (int i = 0; i < shape.v_dim; ++i) out[i] = Format::round(sums[Format::place(i)] * inverse);
  m.lse[head * m.lse_head_stride + t] = top + __builtin_logf(total);
}

void merge(const DecodeShape& shape, const Merge& m) {
  with_format(shape.dtype, [&](auto format) {
    for (int query = 0; query < shape.group * shape.q_len; ++query) {
      merge_query<decltype(format)>(shape, m, query);
    }
  });
}

}  // namespace
}  // namespace sfi::cpu
