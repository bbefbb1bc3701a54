// Linear layers for the few rows of a decode step. Only the torch binding calls this: an engine
// that links the C API has linear layers of its own.
#pragma once

#include "cpu/kernels.h"

namespace sfi::cpu {

// The result depends on neither the number of threads nor the other rows.
void linear(const sfi_context& context, const Linear& layer);

}  // namespace sfi::cpu
