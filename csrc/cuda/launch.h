// Everything that talks to the CUDA runtime.
#pragma once

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <nvtx3/nvToolsExt.h>

#include <type_traits>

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

// A function of the driver, which the runtime has loaded. It gives 0 for success.
template <class Argument>
auto driver_function(const char* name) {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void* const function = driver ? dlsym(driver, name) : nullptr;
  if (!function) fail(SFI_DEVICE_ERROR, "the CUDA driver has no ", name);
  return reinterpret_cast<int (*)(Argument)>(function);
}

// Makes the context's device current and opens an NVTX range, for as long as it lives.
//
// It brings back the thread's CUDA context, which may be none. A new thread reports device 0, so
// bringing back the device would create a context there, with hundreds of MB.
class Scope {
 public:
  Scope(const sfi_context& context, const char* name) {
    require_ampere(context);  // Every launch has a scope. It would only say "no kernel image".
    static const auto get_context = driver_function<void**>("cuCtxGetCurrent");
    static const auto set_context = driver_function<void*>("cuCtxSetCurrent");
    int current;
    check(cudaGetDevice(&current), "cudaGetDevice");
    if (get_context(&previous_)) fail(SFI_DEVICE_ERROR, "cuCtxGetCurrent failed");
    if (!previous_ || current != context.device) {
      check(cudaSetDevice(context.device), "cudaSetDevice");
      restore_ = set_context;
    }
    nvtxRangePushA(name);
  }
  Scope(const Scope&) = delete;
  ~Scope() {
    nvtxRangePop();
    if (restore_) restore_(previous_);
  }

 private:
  int (*restore_)(void*) = nullptr;
  void* previous_ = nullptr;
};

// A `run` that returns true is called again. It keeps nothing from one call to the next.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResident)
    sfi_kernel(const __grid_constant__ typename Kernel::Params params) {
  if constexpr (std::is_void_v<decltype(Kernel::run(params))>) {
    Kernel::run(params);
  } else {
    while (Kernel::run(params)) {
    }
  }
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
