// A layer's step: first the check of all the data that it will follow, then its ops in turn.
#include "common/backend.h"
#include "cpu/paging.h"

namespace sfi::cpu {
namespace {

bool selects(const LayerStep& s, int64_t b) {
  return s.is_scheduled() && (*at(s.rows.slow, b) || *at(s.rows.fast, b));
}

bool uses_slot(const LayerStep& s, int64_t b) {
  if (present(s.buffers.exact_keys) &&
      (!present(s.rows.counts) || *at<int32_t>(s.rows.counts, b) > 0))
    return true;
  return selects(s, b);
}

void check_slot(const LayerStep& s, int64_t b) {
  if (!present(s.rows.slots) || !uses_slot(s, b)) return;
  const int32_t* slots = at<int32_t>(s.rows.slots, 0);
  int64_t count = present(s.buffers.exact_keys) ? s.buffers.exact_keys.shape[0] : INT32_MAX;
  if (selects(s, b)) count = std::min(count, s.buffers.selection.shape[0]);
  require(slots[b] >= 0 && slots[b] < count, "slots[", b, "] is ", slots[b], ", but the layer has ",
          count, " slots");
  for (int64_t other = 0; other < b; ++other) {
    require(slots[other] != slots[b] || !uses_slot(s, other), "slots[", b, "] is ", slots[b],
            ", and so is slots[", other, "]");
  }
}

void check_schedule(const LayerStep& s, int64_t b, int32_t length) {
  const bool slow = *at(s.rows.slow, b), fast = *at(s.rows.fast, b);
  require(!(slow && fast), "slow[", b, "] and fast[", b, "] are both set");
  const int32_t start = *at<int32_t>(s.rows.recent_start, b), window = length - s.settings.recent;
  require((start == 0 && !fast) || (start == window && start > 0), "recent_start[", b, "] is ",
          start, ", but the row's recent window starts at ", window);
  const bool sits_out = present(s.rows.counts) && *at<int32_t>(s.rows.counts, b) == 0;
  require(!s.attends || start == 0 || slow || fast || sits_out, "recent_start[", b, "] is ", start,
          ", but the row has a token and is neither slow nor fast");
  check_slot(s, b);
  if (!fast || !s.attends) return;

  const sfi_layer& layer = s.buffers;
  const int64_t slot = slot_of(s.rows.slots, b);
  // A token that is selected and also in the window would be attended to twice.
  check_indices("selection", layer.selection, slot, start, "the row's window starts after");
  if (s.settings.pack)
    check_packed_lens("selection_lens", layer.selection_lens, slot, layer.k_packed);
}

void check_scratch(const LayerStep& s) {
  int64_t end = 0;
  for (int64_t b = 0; b < s.rows.seq_lens.shape[0]; ++b) {
    if (!selects(s, b)) continue;
    const int64_t start = *at<int32_t>(s.rows.scratch_starts, b);
    require(start >= end && start % SFI_SKETCH_TOKENS == 0, "scratch_starts[", b, "] is ", start,
            ", but must be a multiple of ", SFI_SKETCH_TOKENS, " from ", end, " on");
    end = start + *at<int32_t>(s.rows.seq_lens, b);
    require(end <= s.rows.scratch_tokens, "scratch_starts[", b, "] makes the row end at ", end,
            ", but scratch_tokens is ", s.rows.scratch_tokens);
  }
}

template <class Use>
void for_each_op(const StepOps& ops, Use use) {
  const auto each = [&](const auto&... op) { ((op ? use(*op) : void()), ...); };
  each(ops.append, ops.sketch, ops.scout, ops.estimate, ops.exact, ops.decode, ops.select, ops.pack,
       ops.fit);
}

}  // namespace

size_t workspace_bytes(const sfi_context& context, const StepOps& ops) {
  size_t most = 0;
  for_each_op(ops, [&](const auto& op) { most = std::max(most, workspace_bytes(context, op)); });
  return most;
}

void run(const sfi_context& context, const StepOps& ops) {
  for_each_op(ops, [&](const auto& op) { run(context, op); });
}

void check(const LayerStep& s) {
  const sfi_cache cache = s.cache();
  for (int64_t b = 0; b < cache.seq_lens.shape[0]; ++b) {
    const int32_t length = checked_seq_len(cache.k, cache.block_table, cache.seq_lens, b);
    check_pages(cache.k, cache.block_table, b, 0, length);
    if (present(s.buffers.sketch))
      check_records(s.sketch(), b, 0, ceil_div(length, SFI_SKETCH_TOKENS));
    if (s.stores) check_count(s.rows.counts, b, s.k.shape[1], length);
    if (s.is_scheduled())
      check_schedule(s, b, length);
    else
      check_slot(s, b);
  }
  if (present(s.rows.scratch_starts)) check_scratch(s);
}

bool may_have_any(const sfi_tensor& flags) {
  const char* first = at(flags, 0);
  return std::any_of(first, first + flags.shape[0], [](char flag) { return flag != 0; });
}

}  // namespace sfi::cpu
