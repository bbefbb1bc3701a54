// A layer's settings and sizes, and the validation of its step.
#pragma once

#include "common/backend.h"

namespace sfi {

inline int32_t selected(const sfi_config& c) { return c.budget - c.scouted; }
inline int64_t selection_length(const sfi_config& c) { return int64_t{c.sink} + selected(c); }

inline bool estimates_unread(const sfi_config& c) { return c.scouted && c.estimate_unread; }

// Without a packed copy, the scout's list holds the selection too.
inline int64_t picks_length(const sfi_config& c) {
  return c.scouted + (c.pack ? 0 : selection_length(c));
}

void validate(const sfi_config&);

// Checks all that needs no look at the data, and drops the tensors that the phases do not use.
LayerStep validated(const sfi_layer_step_params*);

// `workspace` is the part of the context's that the step will use.
void require_no_aliasing(const LayerStep&, const sfi_tensor& workspace);

}  // namespace sfi
