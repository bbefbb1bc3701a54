// Dense attention for a chunk of a prompt. Only the torch binding calls this: an engine that links
// the C API reads its prompts with a kernel of its own.
#pragma once

#include "sfi/sfi.h"

namespace sfi::cpu {

// Query t of every row sees the row's first `cached` tokens in the pages, and then the first
// `seen[t]` tokens of k and v. A query that sees nothing gives zeros.
struct Prefill {
  sfi_tensor q;            // [batch, heads, n, dim]
  sfi_tensor k, v;         // [batch, kv_heads, new tokens, dim or v_dim]
  sfi_tensor seen;         // [n] int32
  sfi_tensor sink_logits;  // optional: [heads] float32
  // Optional, as in sfi_cache, and with at least the channels of k and v. MLA has no v_cache.
  sfi_tensor k_cache, v_cache, scales, block_table;
  int32_t cached;
  float scale, softcap;
  sfi_tensor out;  // [batch, heads, n, v_dim]
};

// It checks all arguments before it writes. The result does not depend on the number of threads.
void prefill(const sfi_context& context, const Prefill& p);

}  // namespace sfi::cpu
