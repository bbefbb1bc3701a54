// sfi_select.
#include "common/backend.h"
#include "cuda/launch.h"
#include "cuda/select/selector.h"

namespace sfi::cuda {

void check(const sfi_select_params&) {}

size_t workspace_bytes(const sfi_context& context, const Args<sfi_select_params>& params) {
  Arena arena;
  SelectParams(context, params, arena);
  return arena.bytes();
}

void run(const sfi_context& context, const Args<sfi_select_params>& params) {
  const Scope scope(context, "sfi_cuda::select_tokens");
  Arena arena(context);
  const SelectParams p(context, params, arena);
  const int64_t batch = p.scores.shape[0];
  launch<SelectPrior>(context, batch * p.heads * p.pieces, SelectPrior::kSharedBytes, p);
  launch<SelectFuse>(context, batch * SelectFuse::blocks_per_row(p), SelectFuse::shared_bytes(p),
                     p);
  launch<SelectChoose>(context, batch * p.heads, sizeof(TopK::Storage), p);
}

}  // namespace sfi::cuda
