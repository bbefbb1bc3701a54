// What each back end implements. Arguments have passed the validation of shapes and settings.
#pragma once

#include <optional>

#include "common/exact.h"
#include "common/tensor.h"
#include "common/unread.h"

namespace sfi {

// What sfi_layer_step tells the ops that it is made of. An op that is called alone leaves it empty.
struct StepInfo {
  sfi_tensor slots;      // row b's selection and packed copy are entry slots[b] of their tensors
  sfi_tensor counts;     // a row with no new token is neither sketched nor counted
  sfi_tensor fast;       // only these rows have a selection that decode may read
  sfi_tensor counters;   // indexed by sfi_counter
  bool indices_by_slot;  // decode's `indices` is the selection, and not the scout's picks

  sfi_tensor scratch_starts;  // as in sfi_plan; a row's `scores` begin that much later too
  int32_t scratch_tokens;

  // The extra key, for fast rows. All are fp32 and contiguous.
  sfi_tensor group_logits;  // the scout's: [batch * kv_heads, queries / 4, groups, 4], of the means
  sfi_tensor unread_logits,
      unread_values;  // decode's: [batch, q_heads] and [batch, q_heads, v_dim]

  // What decode adds to q k for each row's last tokens, before the scale. It is fp32 and
  // contiguous: [batch, kv_heads, queries, kExactTokens].
  sfi_tensor corrections;
};

constexpr int64_t kGroupPadding = 4;  // group_logits has a multiple of this many groups

template <class Params>
struct Args : Params {
  StepInfo step;
};

// An sfi_layer_step call, with its structs at hand and its phases spelled out.
struct LayerStep : sfi_layer_step_params {
  sfi_config settings;
  sfi_plan rows;
  sfi_layer buffers;
  bool stores, attends, refreshes;

  sfi_cache cache() const { return {buffers.k, buffers.v, rows.block_table, rows.seq_lens}; }
  sfi_sketch sketch() const { return {buffers.sketch, rows.sketch_table}; }
  bool is_scheduled() const { return present(rows.slow); }
};

// The ops of a layer's step, wired to each other and in their order. A back end may fuse them.
struct StepOps {
  std::optional<Args<sfi_append_params>> append;
  std::optional<Args<sfi_sketch_params>> sketch;
  std::optional<Args<sfi_scout_params>> scout;
  std::optional<Args<EstimateParams>> estimate;
  std::optional<Args<ExactParams>> exact;
  std::optional<Args<sfi_decode_params>> decode;
  std::optional<Args<sfi_select_params>> select;
  std::optional<Args<sfi_pack_params>> pack;
  std::optional<Args<FitParams>> fit;
  bool returns_scores;  // Otherwise only `select` reads what `decode` leaves in them.
};

// `check` throws for whatever would make `run` fail halfway. The CPU looks at the data there. CUDA
// checks alignment, and leaves the data to its kernels.
#define SFI_DECLARE_OP(Params)                                     \
  void check(const Params&);                                       \
  size_t workspace_bytes(const sfi_context&, const Args<Params>&); \
  void run(const sfi_context&, const Args<Params>&);

#define SFI_DECLARE_BACKEND(name)                                                 \
  namespace name {                                                                \
  SFI_DECLARE_OP(sfi_schedule_params)                                             \
  SFI_DECLARE_OP(sfi_append_params)                                               \
  SFI_DECLARE_OP(sfi_sketch_params)                                               \
  SFI_DECLARE_OP(sfi_scout_params)                                                \
  SFI_DECLARE_OP(sfi_decode_params)                                               \
  SFI_DECLARE_OP(sfi_select_params)                                               \
  SFI_DECLARE_OP(sfi_topk_params)                                                 \
  SFI_DECLARE_OP(sfi_pack_params)                                                 \
  SFI_DECLARE_OP(ExactParams)                                                     \
  void check(const LayerStep&);                                                   \
  size_t workspace_bytes(const sfi_context&, const StepOps&);                     \
  void run(const sfi_context&, const StepOps&);                                   \
  /* False only if the back end can see, without waiting, that no flag is set. */ \
  bool may_have_any(const sfi_tensor& flags);                                     \
  }

SFI_DECLARE_BACKEND(cpu)
SFI_DECLARE_BACKEND(cuda)

namespace cpu {
SFI_DECLARE_OP(sfi_prefill_params)
SFI_DECLARE_OP(sfi_key_norms_params)
// On CUDA these two have no launch of their own.
SFI_DECLARE_OP(FitParams)
SFI_DECLARE_OP(EstimateParams)
}  // namespace cpu

}  // namespace sfi
