// Linear layers. Only the torch binding calls this: an engine
// that links the C API has linear layers of its own.
#pragma once

#include "cpu/kernels.h"

namespace sfi::cpu {

// Up to this many rows, memory is the limit, and the weights stream through the registers.
constexpr int32_t kStreamedRows = 16;

// A row's result depends on neither the number of threads nor the other rows, except that its
// rounding differs on the two sides of kStreamedRows.
void linear(const sfi_context& context, const Linear& layer);

}  // namespace sfi::cpu
