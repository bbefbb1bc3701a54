// Refuses a call that would write over one of its own tensors.
#pragma once

#include <initializer_list>

#include "sfi/sfi.h"

namespace sfi {

struct Access {
  const char* name;
  const sfi_tensor& tensor;  // validated, or absent
  bool is_written;
  const sfi_tensor* may_be = nullptr;  // another of the call's tensors, which this one may replace
};

// Views that interleave without sharing a byte are accepted.
void require_disjoint(std::initializer_list<Access>);

}  // namespace sfi
