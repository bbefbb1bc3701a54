// A gated MLP's activation, for which torch has no fused kernel. Only recorded steps use it.
#pragma once

#include "sfi/sfi.h"

namespace sfi::cuda {

// out = up * gate * sigmoid(linear * gate + cubic * gate^3), which covers SiLU and GELU with tanh.
struct GatedParams {
  size_t struct_size;
  sfi_tensor gate, up, out;  // [rows, width], with an even width and contiguous rows
  float linear, cubic;
};

void run(const sfi_context&, const GatedParams&);

}  // namespace sfi::cuda
