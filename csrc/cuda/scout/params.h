// What the kernels of one scout call share. A list is one KV head of one row.
#pragma once

#include "common/scout.h"
#include "cuda/common.h"

namespace sfi::cuda {

struct ScoutParams : Args<sfi_scout_params> {
  static constexpr int32_t kBad = -1;

  int32_t heads, queries, dim, selected_size;
  int32_t channels;  // of a record
  int32_t* fault;

  // The workspace.
  int32_t* ends;   // [lists]: the checked end of the candidates, or kBad
  float* anchors;  // [lists, queries]
  float* scores;   // [lists, stride]
  int64_t stride;

  ScoutParams(const sfi_context& context, const Args<sfi_scout_params>& params, Arena& arena)
      : Args(params), fault(context.fault) {
    heads = static_cast<int32_t>(cache.k.shape[2]);
    queries = static_cast<int32_t>(q.shape[2] / heads);
    dim = static_cast<int32_t>(q.shape[3]);
    channels = record_channels(sketch);
    selected_size = present(selected) ? static_cast<int32_t>(selected.shape[2]) : 0;
    stride = round_up(capacity(cache), kGroup);
    ends = arena.take<int32_t>(lists());
    anchors = arena.take<float>(lists() * queries);
    scores = arena.take<float>(lists() * stride);
  }

  int64_t lists() const { return q.shape[0] * heads; }
};

}  // namespace sfi::cuda
