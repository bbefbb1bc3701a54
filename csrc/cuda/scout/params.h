// What the kernels of one scout call share. A list is one KV head of one row.
#pragma once

#include "common/scout.h"
#include "cuda/select/topk.h"

namespace sfi::cuda {

// What the scan tells top-k about a list.
struct alignas(8) ScoutedList {
  static constexpr int32_t kBad = -1;
  int32_t end;    // of the candidates, or kBad
  int32_t count;  // of its picks
};

struct ScoutParams : Args<sfi_scout_params> {
  int32_t heads, queries, dim, selected_size;
  int32_t channels;  // of a record
  int32_t* fault;

  // The workspace.
  ScoutedList* scouted_lists;
  Scratch scratch;
  float* scores;  // a plane for each head
  TopK topk;

  ScoutParams(const sfi_context& context, int multiprocessors, const Args<sfi_scout_params>& params,
              Arena& arena)
      : Args(params), fault(context.fault) {
    heads = static_cast<int32_t>(cache.k.shape[2]);
    queries = static_cast<int32_t>(q.shape[2] / heads);
    dim = static_cast<int32_t>(q.shape[3]);
    channels = record_channels(sketch);
    selected_size = present(selected) ? static_cast<int32_t>(selected.shape[2]) : 0;
    scratch = Scratch(step, q.shape[0], capacity(cache));
    scouted_lists = arena.take<ScoutedList>(lists());
    scores = arena.take<float>(scratch.size(heads));
    topk = TopK(multiprocessors, scratch, q.shape[0], heads, capacity(cache), arena);
  }

  SFI_ANYWHERE int64_t lists() const { return q.shape[0] * heads; }
  SFI_DEVICE float* scores_of(int b, int h) const { return scores + scratch.offset(b, h); }
};

}  // namespace sfi::cuda
