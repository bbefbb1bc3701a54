// Finishes one query: combines the partial results of a unit that was split among blocks, and in a
// fast row mixes the extra key in.
#pragma once

#include "cuda/decode/params.h"
#include "cuda/unread/estimate.h"

namespace sfi::cuda {

constexpr int kFinishThreads = 256, kFinishWarps = kFinishThreads / kWarp;

struct MergeStorage {
  float4 parts[kFinishWarps][SFI_MAX_MLA_V_DIM / 4];
  UnreadLogit<kFinishThreads>::Storage unread;
};

// Leaves each warp's share of the parts in `storage`, weighted against the maximum that it returns.
SFI_DEVICE Softmax add_parts(const DecodeParams& p, Split split, int query, MergeStorage& storage) {
  const auto slot = [&](int i) { return split.slot(i) * kUnitQueries + query % kUnitQueries; };
  Softmax total;
  for (int i = lane(); i < split.count; i += kWarp) total.add(hw::load(p.partial_sums + slot(i)));
  total = total.across_lanes();
  for (int c = lane(); c < p.v_dim / 4; c += kWarp) {
    float4 sum{};
    SFI_UNROLL_BY(4)
    for (int i = warp(); i < split.count; i += kFinishWarps) {
      const float w = fast_exp(hw::load(p.partial_sums + slot(i)).max - total.max);
      const float4 x = hw::load(reinterpret_cast<float4*>(p.partial_out + slot(i) * p.v_dim) + c);
      sum = {sum.x + w * x.x, sum.y + w * x.y, sum.z + w * x.z, sum.w + w * x.w};
    }
    hw::store(&storage.parts[warp()][c], sum);
  }
  return total;
}

// `selection` is EstimateParams'.
SFI_DEVICE void merge(const DecodeParams& p, const sfi_tensor& selection, int b, int h, int query) {
  static_assert(2 * kFinishThreads >= SFI_MAX_MLA_V_DIM, "a thread takes two channels");
  const Split split = hw::load(p.splits + p.unit(b, h, query));
  const bool estimates =
      present(p.step.unread_logits) && row_enabled(p.step.fast, b) && !p.reads_all(b);
  if (split.count == 1 && !estimates) return;

  auto& storage = *hw::shared<MergeStorage>();
  const int head = h * p.group + query / p.q_len, c = 2 * hw::thread();
  float* lse = at<float>(p.lse, b, head, query % p.q_len);
  char* out = p.row_of(p.out, b, h, query);
  float2 result{}, value{};
  if (estimates && c < p.v_dim)
    value = hw::load(reinterpret_cast<float2*>(at<float>(p.step.unread_values, b, head, c)));
  Softmax total;
  if (split.count == 1) {  // The main loop has finished it.
    total = {hw::load(lse), 1};
    if (c < p.v_dim)
      result = {load_channel(p.out.dtype, out, c), load_channel(p.out.dtype, out, c + 1)};
  } else {
    total = add_parts(p, split, query, storage);
    hw::sync_block();  // all warps' sums are there
    const float factor = p.complete(head, total);
    for (int w = 0; w < kFinishWarps && c < p.v_dim; ++w) {
      const float2 x = hw::load(reinterpret_cast<float2*>(storage.parts[w]) + hw::thread());
      result = {result.x + x.x, result.y + x.y};
    }
    result = {result.x * factor, result.y * factor};
  }

  if (estimates) {
    const int32_t end = read<int32_t>(p.recent_start, b);
    const int32_t slot = present(selection) ? checked_slot(p.step, selection, b) : 0;
    // Its barriers also keep the store to `lse` behind every thread's load.
    const float logit = UnreadLogit<kFinishThreads>::run(
        p, selection, b, h, query, slot, slot >= 0 && within(end, p.tokens) ? end : 0,
        storage.unread);
    total.add({logit, 1});
    const float share = unread_share(p.cache) * fast_exp(logit - total.max) * total.inverse();
    result = {result.x * (1 - share) + value.x * share, result.y * (1 - share) + value.y * share};
  }
  if (hw::thread() == 0) hw::store(lse, total.lse());
  if (c < p.v_dim) store_pair(p.out.dtype, out, c, result.x, result.y);
}

}  // namespace sfi::cuda
