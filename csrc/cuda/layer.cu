// A layer's step. With the default settings it is six launches:
//
//   scout_scan        appends, sketches, anchors and scans
//   scout_choose      picks, and finds the extra key's value
//   attend
//   merge_and_pool    merges and adds the extra key; for slow rows, the evidence and the prior
//   fuse_and_fit      for slow rows
//   choose_and_pack   for slow rows
//
// An fp8 cache adds exact_keys before attend.
#include <algorithm>

#include "cuda/layer.h"

namespace sfi::cuda {
namespace {

template <class Op>
size_t bytes_of(const sfi_context& context, const std::optional<Op>& op) {
  return op ? workspace_bytes(context, *op) : 0;
}

template <class Op>
const Op* address_of(const std::optional<Op>& op) {
  return op ? &*op : nullptr;
}

}  // namespace

// Decode writes the prior into the Selector's workspace, so its own lies behind that.
size_t workspace_bytes(const sfi_context& context, const StepOps& ops) {
  return std::max(bytes_of(context, ops.scout),
                  bytes_of(context, ops.select) + bytes_of(context, ops.decode));
}

void run(const sfi_context& context, const StepOps& ops) {
  const bool scout_stores = ops.scout && ops.append && ops.append->k.shape[1] == 1;
  if (ops.append && !scout_stores) run(context, *ops.append);
  if (ops.sketch && !scout_stores) run(context, *ops.sketch);
  if (ops.scout) {
    scout(context, *ops.scout, scout_stores ? &*ops.append : nullptr,
          scout_stores ? ops.sketch->recent : 0,
          ops.estimate ? ops.estimate->value_fit : sfi_tensor{});
  }

  if (ops.exact) run(context, *ops.exact);

  const bool has_prior = ops.decode && ops.select && !ops.returns_scores;
  if (ops.decode) {
    sfi_context behind = context;
    behind.workspace = static_cast<char*>(context.workspace) + bytes_of(context, ops.select);
    const Prior prior = has_prior ? prior_of(context, *ops.select) : Prior{};
    decode(behind, *ops.decode, ops.estimate ? ops.estimate->selection : sfi_tensor{},
           has_prior ? &prior : nullptr);
  }
  if (ops.select)
    select(context, *ops.select, has_prior, address_of(ops.pack), address_of(ops.fit));
}

void check(const LayerStep& s) {
  require_aligned("q", s.q);
  require_aligned("k", s.k);
  require_aligned("v", s.v);
  require_aligned("out", s.out);
  require_aligned("k_cache", s.buffers.k);
  require_aligned("v_cache", s.buffers.v);
  require_aligned("sketch", s.buffers.sketch);
  require_aligned("k_packed", s.buffers.k_packed);
  require_aligned("v_packed", s.buffers.v_packed);
  require_aligned("exact_keys", s.buffers.exact_keys);
  require_aligned("value_fit", s.buffers.value_fit);
}

// Reading a flag would synchronise, so assume that one is set. The kernels skip unflagged rows.
bool may_have_any(const sfi_tensor&) { return true; }

}  // namespace sfi::cuda
