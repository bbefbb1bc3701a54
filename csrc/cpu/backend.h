// The CPU back end. Its parameters have passed validate(); it checks the data itself.
#pragma once

#include "sfi/sfi.h"

namespace sfi::cpu {

size_t workspace_bytes(const sfi_context&, const sfi_decode_params&);
size_t workspace_bytes(const sfi_context&, const sfi_select_params&);
size_t workspace_bytes(const sfi_context&, const sfi_topk_params&);
size_t workspace_bytes(const sfi_context&, const sfi_scout_params&);
inline size_t workspace_bytes(const sfi_context&, const sfi_schedule_params&) { return 0; }
inline size_t workspace_bytes(const sfi_context&, const sfi_sketch_params&) { return 0; }
inline size_t workspace_bytes(const sfi_context&, const sfi_pack_params&) { return 0; }
inline size_t workspace_bytes(const sfi_context&, const sfi_append_params&) { return 0; }

void run(const sfi_context&, const sfi_schedule_params&);
void run(const sfi_context&, const sfi_decode_params&);
void run(const sfi_context&, const sfi_select_params&);
void run(const sfi_context&, const sfi_topk_params&);
void run(const sfi_context&, const sfi_pack_params&);
void run(const sfi_context&, const sfi_append_params&);
void run(const sfi_context&, const sfi_sketch_params&);
void run(const sfi_context&, const sfi_scout_params&);

}  // namespace sfi::cpu
