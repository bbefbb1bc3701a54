// Compiled once for each instruction set: see cmake/CpuKernels.cmake. It stands apart from
// kernels.cpp, since VNNI changes nothing there.
#include "cpu/simd/integer_products.h"

namespace sfi::cpu {

extern const LinearKernels SFI_ISA_TABLE = {integer_operands, integer_linear, integer_pack,
                                            integer_gemm};

}  // namespace sfi::cpu
