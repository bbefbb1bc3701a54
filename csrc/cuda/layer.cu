// A layer's step. With the default settings it is four launches:
//
//   scout_scan     appends, sketches, anchors and scans
//   scout_choose   picks, and finds the extra key's value
//   attend         also finds the extra key's logit, and merges
//   refresh        for slow rows: selects, packs and fits
//
// An fp8 cache adds exact_keys before attend. sfi_decode and sfi_select run as steps of one op.
//
// All run on the caller's stream. On a second stream, refresh could overlap the model's small ops,
// but each layer would then need a workspace of its own.
#include <algorithm>

#include "cuda/launch.h"
#include "cuda/layer.h"

namespace sfi::cuda {

struct ClearTickets {
  using Params = Tickets;
  static constexpr const char* kName = "clear_tickets";
  static constexpr int kThreads = 128, kResident = 1;
  SFI_DEVICE static void run(const Tickets& tickets) { tickets.clear<kThreads>(); }
};

namespace {

template <class Op>
const Op* address_of(const std::optional<Op>& op) {
  return op ? &*op : nullptr;
}

// The refresh reads what decode has left, so those two lie side by side. The scout is done by then.
struct Layout {
  Tickets tickets;
  sfi_context front, behind;
  size_t bytes;

  Layout(const sfi_context& context, const StepOps& ops, Arena arena)
      : front(context), behind(context) {
    if (ops.decode || ops.select) tickets = Tickets(Chip(context).multiprocessors, arena);
    const size_t refreshing = ops.select ? refresh_bytes(context, *ops.select) : 0;
    const size_t decoding = ops.decode ? decode_bytes(context, *ops.decode) : 0;
    const size_t scouting = ops.scout ? workspace_bytes(context, *ops.scout) : 0;
    char* rest = arena.take<char>(std::max(scouting, refreshing + decoding));
    front.workspace = rest, behind.workspace = rest + refreshing, bytes = arena.bytes();
  }
};

StepOps alone(const Args<sfi_decode_params>& params) {
  StepOps ops{};
  ops.decode = params, ops.returns_scores = present(params.scores);
  return ops;
}

StepOps alone(const Args<sfi_select_params>& params) {
  StepOps ops{};
  ops.select = params;
  return ops;
}

}  // namespace

size_t workspace_bytes(const sfi_context& context, const StepOps& ops) {
  return Layout(context, ops, Arena()).bytes;
}

void run(const sfi_context& context, const StepOps& ops) {
  const Layout layout(context, ops, Arena(context));
  const int64_t new_tokens = ops.append ? ops.append->k.shape[1] : 0;
  const bool scout_stores = ops.scout && new_tokens == 1;
  if (ops.append && !scout_stores) append(context, *ops.append, layout.tickets);
  if (ops.sketch && !scout_stores) run(context, *ops.sketch);
  if (ops.scout) {
    scout(layout.front, *ops.scout, scout_stores ? &*ops.append : nullptr,
          scout_stores ? ops.sketch->recent : 0,
          ops.estimate ? ops.estimate->value_fit : sfi_tensor{}, layout.tickets);
  } else if (new_tokens == 0 && (ops.decode || ops.select)) {
    const Scope scope(context, "sfi_cuda::clear_tickets");
    launch<ClearTickets>(context, 1, 0, layout.tickets);
  }

  if (ops.exact) run(context, *ops.exact);

  std::optional<Evidence::Params> evidence;
  if (ops.decode)
    evidence = decode(layout.behind, *ops.decode, address_of(ops.estimate), layout.tickets);
  if (evidence && ops.returns_scores) write_scores(context, *evidence), evidence.reset();
  if (ops.select) {
    refresh(layout.front, *ops.select, address_of(evidence), address_of(ops.pack),
            address_of(ops.fit), layout.tickets);
  }
}

size_t workspace_bytes(const sfi_context& context, const Args<sfi_decode_params>& params) {
  return workspace_bytes(context, alone(params));
}

void run(const sfi_context& context, const Args<sfi_decode_params>& params) {
  run(context, alone(params));
}

size_t workspace_bytes(const sfi_context& context, const Args<sfi_select_params>& params) {
  return workspace_bytes(context, alone(params));
}

void run(const sfi_context& context, const Args<sfi_select_params>& params) {
  run(context, alone(params));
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
