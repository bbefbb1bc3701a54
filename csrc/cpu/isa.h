// The choice of an instruction set at run time.
#pragma once

#include "cpu/kernels.h"

namespace sfi::cpu {

struct Isa {
  const char* name;
  const Kernels* kernels;
  const LinearKernels* integer;
};

const Isa& isa();
inline const Kernels& kernels() { return *isa().kernels; }
const char* available_isa(int32_t index);
void set_isa(const char* name);

}  // namespace sfi::cpu
