// The ops that a layer's step fuses, each with what it can take over from its neighbours.
#pragma once

#include "common/backend.h"
#include "cuda/select/prior.h"

namespace sfi::cuda {

// With `token`, which has one token a row, it first appends and sketches that. With `value_fit` it
// also finds the extra key's value.
void scout(const sfi_context&, const Args<sfi_scout_params>&, const sfi_append_params* token,
           int32_t recent, const sfi_tensor& value_fit);

// `selection` is EstimateParams', for the extra key. With `prior` it also runs that step of the
// Selector, and leaves the scores unnormalised.
void decode(const sfi_context&, const Args<sfi_decode_params>&, const sfi_tensor& selection,
            const Prior* prior);

// Where `select` looks for the prior, in the context's workspace.
Prior prior_of(const sfi_context&, const Args<sfi_select_params>&);

// `has_prior` says that `decode` has run with it. It also packs and fits, if it is given those.
void select(const sfi_context&, const Args<sfi_select_params>&, bool has_prior,
            const Args<sfi_pack_params>*, const Args<FitParams>*);

}  // namespace sfi::cuda
