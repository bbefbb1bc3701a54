// The ops that a layer's step fuses, each with what it can take over from its neighbours.
#pragma once

#include "common/backend.h"
#include "cuda/decode/evidence.h"
#include "cuda/tickets.h"

namespace sfi::cuda {

// These two also clear the tickets.
void append(const sfi_context&, const Args<sfi_append_params>&, Tickets);
// With `token`, which has one token a row, it first appends and sketches that. With `value_fit` it
// also finds the extra key's value.
void scout(const sfi_context&, const Args<sfi_scout_params>&, const sfi_append_params* token,
           int32_t recent, const sfi_tensor& value_fit, Tickets);

// It leaves the scores to `write_scores` or to `refresh`, which need its workspace as it left it.
size_t decode_bytes(const sfi_context&, const Args<sfi_decode_params>&);
Evidence::Params decode(const sfi_context&, const Args<sfi_decode_params>&, const EstimateParams*,
                        Tickets);
void write_scores(const sfi_context&, const Evidence::Params&);

// Selects from `evidence`, or else from the scores. It also packs and fits, if it is given those.
size_t refresh_bytes(const sfi_context&, const Args<sfi_select_params>&);
void refresh(const sfi_context&, const Args<sfi_select_params>&, const Evidence::Params* evidence,
             const sfi_pack_params*, const FitParams*, Tickets);

}  // namespace sfi::cuda
