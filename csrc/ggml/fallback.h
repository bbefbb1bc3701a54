// Attention that ggml computes after the back end has claimed it.
#pragma once

#include <algorithm>

#include "host.h"

namespace sfi::ggml {

// Such as kv_rows. Only ggml knows what they mean.
inline bool has_further_inputs(const ggml_tensor& node) {
  return std::any_of(node.src + 5, node.src + GGML_MAX_SRC, [](ggml_tensor* x) { return x; });
}

// Computes the graph's node of this number on ggml's CPU back end.
ggml_status compute_by_ggml(ggml_backend_t cpu, const ggml_cgraph& graph, int number);

}  // namespace sfi::ggml
