// Where a tensor lives, and torch's stream there.
#pragma once

#include <dlfcn.h>
#include <torch/csrc/stable/tensor.h>

#include <stdexcept>
#include <string>

#include "sfi/sfi.h"

namespace sfi::binding {

struct Device {
  static constexpr int32_t kOther = -1;
  int32_t backend, index;

  bool operator!=(Device other) const { return backend != other.backend || index != other.index; }
  std::string name() const { return backend == SFI_CPU ? "cpu" : "cuda:" + std::to_string(index); }
};

#if defined(SFI_EMULATED)
// The tests' emulator supplies these.
Device device_of(const torch::stable::Tensor&);
void* address_of(const torch::stable::Tensor&);
void* current_stream(int32_t device);
#else

inline Device device_of(const torch::stable::Tensor& tensor) {
  if (tensor.is_cpu()) return {SFI_CPU, 0};
  return {tensor.is_cuda() ? SFI_CUDA : Device::kOther, tensor.get_device_index()};
}

inline void* address_of(const torch::stable::Tensor& tensor) { return tensor.data_ptr(); }

// A CPU build of torch lacks this function, so it is looked up only once a CUDA tensor has come.
inline void* current_stream(int32_t device) {
  using Getter = int32_t (*)(int32_t, void**);
  static const auto get = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(
        dlsym(library ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  if (!get || get(device, &stream) != 0)
    throw std::runtime_error("torch has no current CUDA stream");
  return stream;
}

#endif

}  // namespace sfi::binding
