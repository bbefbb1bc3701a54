// Everything that talks to the CUDA runtime.
#pragma once

#include <cuda_runtime.h>
#include <nvtx3/nvToolsExt.h>

#include "common/error.h"
#include "sfi/sfi.h"

namespace sfi::cuda {

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  fail(SFI_DEVICE_ERROR, what, " failed: ", cudaGetErrorString(status));
}

inline int attribute_of(const sfi_context& context, cudaDeviceAttr attribute) {
  int value;
  check(cudaDeviceGetAttribute(&value, attribute, context.device), "querying the CUDA device");
  return value;
}

inline void require_ampere(const sfi_context& context) {
  const int major = attribute_of(context, cudaDevAttrComputeCapabilityMajor);
  if (major >= 8) return;
  fail(SFI_UNSUPPORTED,
       "the CUDA kernels need compute capability 8.0 (Ampere) or later, but device ",
       context.device, " has ", major, ".",
       attribute_of(context, cudaDevAttrComputeCapabilityMinor));
}

struct Chip {
  int multiprocessors, shared_bytes;  // the latter for each multiprocessor

  explicit Chip(const sfi_context& context)
      : multiprocessors(attribute_of(context, cudaDevAttrMultiProcessorCount)),
        shared_bytes(attribute_of(context, cudaDevAttrMaxSharedMemoryPerMultiprocessor)) {}
};

// Makes the context's device current and opens an NVTX range, for as long as it lives.
class Scope {
 public:
  Scope(const sfi_context& context, const char* name) : device_(context.device) {
    require_ampere(context);  // Every launch has a scope. It would only say "no kernel image".
    check(cudaGetDevice(&previous_), "cudaGetDevice");
    if (previous_ != device_) check(cudaSetDevice(device_), "cudaSetDevice");
    nvtxRangePushA(name);
  }
  Scope(const Scope&) = delete;
  ~Scope() {
    nvtxRangePop();
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResident)
    sfi_kernel(const __grid_constant__ typename Kernel::Params params) {
  Kernel::run(params);
}

template <class Kernel>
void launch(const sfi_context& context, int64_t blocks, size_t shared_bytes,
            const typename Kernel::Params& params) {
  if (blocks == 0) return;
  require(blocks <= INT32_MAX, "this call needs ", blocks, " blocks, more than one launch has");
  const auto kernel = sfi_kernel<Kernel>;
  if (shared_bytes > 48 << 10) {
    // Hazard: the limit is the kernel's, for all threads. So it must not follow this call's size.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               attribute_of(context, cudaDevAttrMaxSharedMemoryPerBlockOptin)),
          "reserving shared memory");
  }
  kernel<<<static_cast<unsigned>(blocks), Kernel::kThreads, shared_bytes,
           static_cast<cudaStream_t>(context.stream)>>>(params);
  check(cudaGetLastError(), Kernel::kName);
}

}  // namespace sfi::cuda
