// Linear layers. Only the torch binding calls this: an engine
// that links the C API has linear layers of its own.
#pragma once

#include "cpu/kernels.h"

namespace sfi::cpu {

// A row's result depends on neither the number of threads nor the other rows, except that its
// rounding differs on the two sides of kStreamedRows.
// All the layers must `share_input`.
void linear(const sfi_context& context, const Linear* layers, size_t count);

inline WeightFormat weight_format(bool has_scale, bool is_dynamic) {
  if (!has_scale) return WeightFormat::kLikeInput;
  return is_dynamic ? WeightFormat::kInt8Dynamic : WeightFormat::kInt8;
}

inline bool share_input(const Linear& a, const Linear& b) {
  return a.x == b.x && a.dtype == b.dtype && a.rows == b.rows && a.in_features == b.in_features &&
         a.weights == b.weights;
}

}  // namespace sfi::cpu
