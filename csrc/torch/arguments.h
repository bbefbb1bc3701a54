// An op declares its arguments once, as calls to an `Arguments`. Without a stack those calls write
// the op's schema. With one, they take the dispatcher's values and fill the C API's structs.
#pragma once

#include <torch/csrc/stable/stableivalue_conversions.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/dtypes.h"
#include "sfi/sfi.h"
#include "torch/device.h"

namespace sfi::binding {

using torch::stable::Tensor;

// Python should see a refusal as ValueError. But later versions of torch make RuntimeError of all
// that an op can throw in the stable ABI. So sfi_cuda._native recognises a refusal by this message.
inline thread_local std::string last_refusal;

[[noreturn]] inline void throw_refusal(const std::string& message) {
  throw std::invalid_argument(last_refusal = message);
}

class Arguments {
 public:
  Arguments() = default;
  Arguments(const StableIValue* stack, size_t count) : next_(stack) { tensors_.reserve(count); }

  void input(const char* name, sfi_tensor& to) { tensor(name, to, 0, false); }
  void optional_input(const char* name, sfi_tensor& to) { tensor(name, to, 0, true); }
  void output(const char* name, sfi_tensor& to) { tensor(name, to, alias_++, false); }
  void optional_output(const char* name, sfi_tensor& to) { tensor(name, to, alias_++, true); }

  void integer(const char* name, int32_t& to) {
    if (!next_) return describe("int", name);
    const auto value = take<int64_t>();
    to = static_cast<int32_t>(value);
    if (to != value) refuse(name, " is beyond the int32 range");
  }
  void real(const char* name, float& to) {
    next_ ? void(to = static_cast<float>(take<double>())) : describe("float", name);
  }
  void flag(const char* name, int32_t& to) {
    next_ ? void(to = take<bool>()) : describe("bool", name);
  }

  // A tensor on the CPU that stands for an object of ours, whatever device the others are on.
  void handle(const char* name, std::optional<Tensor>& to) {
    next_ ? void(to = take<Tensor>()) : describe("Tensor", name);
  }

  // The flag in which CUDA kernels report bad data.
  void fault() {
    sfi_tensor flag{};
    tensor("fault", flag, 'z', true);
    if (flag.ndim && (flag.dtype != SFI_INT32 || tensors_.back().numel() != 1))
      refuse("fault", " must be one int32");
    fault_ = static_cast<int32_t*>(flag.data);
  }

  // Refusals wait until here, because a tensor that is left on the stack would never be freed.
  void finish() const {
    if (!refusal_.empty()) throw_refusal(refusal_);
  }

  const std::string& schema() const { return schema_; }
  Device device() const { return device_; }
  int32_t* fault_flag() const { return fault_; }
  // The tensors that were given, in the order of their arguments.
  const Tensor& given(size_t i) const { return tensors_[i]; }

  // Tells the tests' emulator that a later call uses these tensors too.
  void reuse() const {
#if defined(SFI_EMULATED)
    for (const Tensor& tensor : tensors_) address_of(tensor);
#endif
  }

 private:
  template <class T>
  T take() {
    return torch::stable::detail::to<T>(*next_++);
  }

  void describe(const std::string& type, const char* name) {
    schema_ += (schema_.empty() ? "" : ", ") + type + " " + name;
  }

  [[gnu::cold]] void refuse(const char* name, const std::string& cause) {
    if (refusal_.empty()) refusal_ = name + cause;
  }

  // A tensor that is written to has an `alias`, its letter in the schema.
  void tensor(const char* name, sfi_tensor& to, char alias, bool is_optional) {
    if (!next_) {
      const std::string written = alias ? std::string{'(', alias, '!', ')'} : "";
      return describe("Tensor" + written + (is_optional ? "?" : ""), name);
    }
    auto value = is_optional ? take<std::optional<Tensor>>() : take<Tensor>();
    if (!value) return;
    tensors_.push_back(std::move(*value));
    if (!refusal_.empty()) return;
    try {
      view(name, tensors_.back(), to);
    } catch (const std::runtime_error& error) {
      refuse(name, std::string(" is no plain strided tensor: ") + error.what());
    }
  }

  void view(const char* name, const Tensor& tensor, sfi_tensor& to) {
    const Device device = device_of(tensor);
    if (!first_name_) first_name_ = name, device_ = device;
    if (device.backend == Device::kOther)
      return refuse(name, " is neither on the CPU nor on a CUDA device");
    if (device != device_) {
      return refuse(name, " is on device " + device.name() + ", but " + first_name_ + " is on " +
                              device_.name());
    }
    const auto shape = tensor.sizes(), stride = tensor.strides();
    if (shape.empty() || shape.size() > 4)
      return refuse(name, " has the wrong shape: " + std::to_string(shape.size()) + " dimensions");
    to = {address_of(tensor), dtype(name, tensor), static_cast<int32_t>(shape.size()), {}, {}};
    std::copy(shape.begin(), shape.end(), to.shape);
    std::copy(stride.begin(), stride.end(), to.stride);
  }

  int32_t dtype(const char* name, const Tensor& tensor) {
    int32_t given;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &given));
#define SFI_MATCH(code, torch_name, bytes, is_floating) \
  if (given == aoti_torch_dtype_##torch_name()) return code;
    SFI_FOR_EACH_DTYPE(SFI_MATCH)
#undef SFI_MATCH
    refuse(name,
           " has a dtype other than float32, float16, bfloat16, float8_e4m3fn, int32 and bool");
    return 0;
  }

  const StableIValue* next_ = nullptr;
  std::vector<Tensor> tensors_;
  std::string schema_, refusal_;
  char alias_ = 'a';
  const char* first_name_ = nullptr;
  Device device_{};
  int32_t* fault_ = nullptr;
};

}  // namespace sfi::binding
