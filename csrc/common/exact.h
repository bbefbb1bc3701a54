// The latest keys of an fp8 cache, kept as they were given. Attention reads only the cache, and
// adds to their logits what rounding took from them.
#pragma once

#include "common/counters.h"

namespace sfi {

// The ring is twice as long, so that an engine can take back a draft and still find them all.
constexpr int32_t kExactTokens = SFI_EXACT_KEYS / 2;

// Stores `k` in the ring, and with `q` writes StepInfo's `corrections`. Either may be absent.
struct ExactParams {
  sfi_tensor k, q;
  sfi_cache cache;
  sfi_tensor scales, exact_keys;
  sfi_tensor slow, recent_start;  // Tokens below a fast row's window are not corrected.

  SFI_ANYWHERE int64_t bytes_for(int32_t tokens) const {
    return tokens * (key_bytes(cache) + row_bytes(exact_keys));
  }
};

}  // namespace sfi
