// One call into the C API: turns tensors into views, and lends torch's threads and memory.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <stdexcept>
#include <string>

#include "sfi/sfi.h"
#include "torch/device.h"

namespace sfi::binding {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Python sees std::invalid_argument as ValueError.
inline void check(sfi_status status) {
  if (status == SFI_INTERNAL_ERROR || status == SFI_DEVICE_ERROR)
    throw std::runtime_error(sfi_last_error());
  if (status != SFI_OK) throw std::invalid_argument(sfi_last_error());
}

[[noreturn]] inline void refuse(const char* name, const std::string& cause) {
  throw std::invalid_argument(name + cause);
}

inline int32_t narrow(const char* name, int64_t value) {
  if (value != static_cast<int32_t>(value)) refuse(name, " is beyond the int32 range");
  return static_cast<int32_t>(value);
}

// This thread's time inside the ops of the C API. Benchmarks take it from the time around them.
inline thread_local std::chrono::duration<double> kernel_time{};

template <class Params>
class Call {
 public:
  Params params{};

  explicit Call(const OptionalTensor& fault) : fault_(fault) { params.struct_size = sizeof params; }

  sfi_tensor view(const char* name, const Tensor& tensor) {
    const Device device = device_of(tensor);
    if (!first_) first_ = &tensor, first_name_ = name, device_ = device;
    if (device.backend == Device::kOther)
      refuse(name, " is neither on the CPU nor on a CUDA device");
    if (device.backend != device_.backend || device.index != device_.index) {
      refuse(name, " is on device " + device.name() + ", but " + first_name_ + " is on " +
                       device_.name());
    }
    const auto shape = tensor.sizes(), stride = tensor.strides();
    if (shape.empty() || shape.size() > 4) {
      refuse(name, " has the wrong shape: " + std::to_string(shape.size()) + " dimensions");
    }
    sfi_tensor result{
        address_of(tensor), dtype(name, tensor), static_cast<int32_t>(shape.size()), {}, {}};
    std::copy(shape.begin(), shape.end(), result.shape);
    std::copy(stride.begin(), stride.end(), result.stride);
    return result;
  }

  sfi_tensor view(const char* name, const OptionalTensor& tensor) {
    return tensor ? view(name, *tensor) : sfi_tensor{};
  }

  sfi_cache cache(const Tensor& k, const OptionalTensor& v, const Tensor& table,
                  const Tensor& lens) {
    return {view("k_cache", k), view("v_cache", v), view("block_table", table),
            view("seq_lens", lens)};
  }

  void run(sfi_status (*op)(const sfi_context*, const Params*),
           sfi_status (*query)(const sfi_context*, const Params*, size_t*) = nullptr) {
    sfi_context context{};
    context.struct_size = sizeof context;
    context.parallel_for = parallel_for;
    context.threads = static_cast<int32_t>(torch::stable::get_num_threads());
    context.backend = device_.backend;
    context.device = device_.index;
    if (device_.backend == SFI_CUDA) context.stream = current_stream(device_.index);
    if (const sfi_tensor flag = view("fault", fault_); flag.ndim) {
      if (flag.dtype != SFI_INT32 || fault_->numel() != 1) refuse("fault", " must be one int32");
      context.fault = static_cast<int32_t*>(flag.data);
    }
    // torch's allocator is ordered by stream, so the workspace may be freed while kernels wait.
    OptionalTensor workspace;
    if (query) {
      check(query(&context, &params, &context.workspace_bytes));
      workspace = allocate(context.workspace_bytes);
      context.workspace = address_of(*workspace);
    }
    const auto start = std::chrono::steady_clock::now();
    check(op(&context, &params));
    kernel_time += std::chrono::steady_clock::now() - start;
  }

 private:
  static int32_t dtype(const char* name, const Tensor& tensor) {
    int32_t code;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
    if (code == aoti_torch_dtype_int32()) return SFI_INT32;
    if (code == aoti_torch_dtype_float32()) return SFI_FLOAT32;
    if (code == aoti_torch_dtype_bfloat16()) return SFI_BFLOAT16;
    if (code == aoti_torch_dtype_float16()) return SFI_FLOAT16;
    if (code == aoti_torch_dtype_bool()) return SFI_BOOL;
    refuse(name, code == aoti_torch_dtype_int64()
                     ? " is int64, but integers must be int32"
                     : " has a dtype other than float32, float16, bfloat16, int32 and bool");
  }

  static void parallel_for(void*, int32_t count, void (*task)(void*, int32_t), void* arg) {
    torch::stable::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) task(arg, static_cast<int32_t>(i));
    });
  }

  Tensor allocate(size_t bytes) const {
    return torch::stable::new_empty(*first_, {static_cast<int64_t>(bytes)}, ScalarType::Byte);
  }

  const OptionalTensor& fault_;
  const Tensor* first_ = nullptr;
  const char* first_name_ = nullptr;
  Device device_{};
};

}  // namespace sfi::binding
