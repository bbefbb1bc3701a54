// The bytes that each kernel counts for one KV head of one row.
#pragma once

#include "common/sketch.h"
#include "common/tensor.h"

namespace sfi {

SFI_ANYWHERE int64_t row_bytes(const sfi_tensor& rows) {
  return present(rows) ? rows.shape[3] * item_bytes(rows) : 0;
}

SFI_ANYWHERE int64_t key_bytes(const sfi_cache& cache) {
  return row_bytes(cache.k) + 4 * is_fp8(cache);
}

SFI_ANYWHERE int64_t token_bytes(const sfi_cache& cache) {
  return key_bytes(cache) + row_bytes(cache.v) + 4 * (is_fp8(cache) && present(cache.v));
}

// The scout reads the records of the tokens below `end`, and the anchors' keys.
SFI_ANYWHERE int64_t scouting_bytes(const sfi_scout_params& p, int32_t end, int32_t length) {
  return ceil_div(end, kGroup) * p.sketch.records.shape[2] * 4 +
         (length < kAnchors ? length : kAnchors) * key_bytes(p.cache);
}

}  // namespace sfi
