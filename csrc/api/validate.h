// The checks that need no look at the data: shapes, dtypes, strides and settings.
#pragma once

#include "sfi/sfi.h"

namespace sfi {

void validate(const sfi_schedule_params&);
void validate(const sfi_decode_params&);
void validate(const sfi_select_params&);
void validate(const sfi_topk_params&);
void validate(const sfi_pack_params&);
void validate(const sfi_append_params&);
void validate(const sfi_sketch_params&);
void validate(const sfi_scout_params&);

}  // namespace sfi
