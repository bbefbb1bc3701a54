// Combines the partial results of one query whose unit was split among blocks.
#pragma once

#include "cuda/decode/params.h"

namespace sfi::cuda {

constexpr int kFinishThreads = 256, kFinishWarps = kFinishThreads / kWarp;

struct MergeStorage {
  float4 parts[kFinishWarps][SFI_MAX_MLA_V_DIM / 4];
};

SFI_DEVICE void merge(const DecodeParams& p, int b, int h, int query) {
  const Split split = hw::load(p.splits + p.unit(b, h, query));
  if (split.count == 1) return;
  const auto slot = [&](int i) { return split.slot(i) * kUnitQueries + query % kUnitQueries; };
  Softmax total;
  for (int i = lane(); i < split.count; i += kWarp) total.add(hw::load(p.partial_sums + slot(i)));
  total = total.across_lanes();

  // Each warp adds up its share of the parts.
  auto& storage = *hw::shared<MergeStorage>();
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
  hw::sync_block();  // all warps' sums are there

  const float factor = p.finish(b, h, query, total, hw::thread() == 0);
  for (int pair = hw::thread(); pair < p.v_dim / 2; pair += kFinishThreads) {
    float2 sum{};
    SFI_UNROLL
    for (int w = 0; w < kFinishWarps; ++w) {
      const float2 x = hw::load(reinterpret_cast<float2*>(storage.parts[w]) + pair);
      sum = {sum.x + x.x, sum.y + x.y};
    }
    store_pair(p.out.dtype, p.row_of(p.out, b, h, query), 2 * pair, sum.x * factor, sum.y * factor);
  }
}

// Adds the extra key to a finished query of a fast row.
SFI_DEVICE void add_unread(const DecodeParams& p, int b, int head) {
  if (!present(p.step.unread_logits) || !row_enabled(p.step.fast, b) || p.reads_all(b)) return;
  hw::sync_block();  // the merge has written lse
  const float logit = read<float>(p.step.unread_logits, b, head);
  Softmax total{read<float>(p.lse, b, head), 1};
  total.add({logit, 1});
  hw::sync_block();  // all have read it
  if (hw::thread() == 0) hw::store(at<float>(p.lse, b, head), total.lse());
  const float share = unread_share(p.cache) * fast_exp(logit - total.max) * total.inverse();
  char* out = at(p.out, b, 0, head);
  for (int c = 2 * hw::thread(); c < p.v_dim; c += 2 * kFinishThreads) {
    const auto mixed = [&](int i) {
      return load_channel(p.out.dtype, out, i) * (1 - share) +
             read<float>(p.step.unread_values, b, head, i) * share;
    };
    store_pair(p.out.dtype, out, c, mixed(c), mixed(c + 1));
  }
}

}  // namespace sfi::cuda
