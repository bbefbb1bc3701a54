// Compiled once for each instruction set: see cmake/CpuKernels.cmake.
#include "cpu/kernels.h"

#include "cpu/simd/attend.h"
#include "cpu/simd/elementwise.h"
#include "cpu/simd/evidence.h"
#include "cpu/simd/float_products.h"
#include "cpu/simd/merge.h"
#include "cpu/simd/prefill.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/scan.h"
#include "cpu/simd/selector.h"
#include "cpu/simd/sketch.h"
#include "cpu/simd/topk.h"
#include "cpu/simd/unread.h"

namespace sfi::cpu {

extern const Kernels SFI_ISA_TABLE = {attend,
                                      merge,
                                      evidence,
                                      position_prior,
                                      fuse,
                                      exclude,
                                      topk,
                                      gather,
                                      norm,
                                      quantize,
                                      correct,
                                      widen,
                                      lse,
                                      build_record,
                                      scan,
                                      centre,
                                      covariance,
                                      estimate,
                                      {float_operands, float_linear, float_pack, float_gemm},
                                      prefill,
                                      elementwise};

}  // namespace sfi::cpu
