// One call into the C API, with torch's threads, stream and memory. Also how an op is registered.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <chrono>

#include "torch/arguments.h"

// The indirection lets the namespace be a macro: the tests build the ops again for their emulator.
#define SFI_LIBRARY_FRAGMENT(name, m) STABLE_TORCH_LIBRARY_FRAGMENT(name, m)

namespace sfi::binding {

inline void check(sfi_status status) {
  if (status == SFI_INTERNAL_ERROR || status == SFI_DEVICE_ERROR)
    throw std::runtime_error(sfi_last_error());
  if (status != SFI_OK) throw_refusal(sfi_last_error());
}

// This thread's time inside the C API and tapes. Benchmarks take it from the time around them.
inline thread_local std::chrono::duration<double> kernel_time{};

// The ops that only write into their arguments, which is all that a fake kernel needs to know.
inline std::vector<std::string>& op_names() {
  static std::vector<std::string> names;
  return names;
}

// This allocates without a second trip through the dispatcher.
inline Tensor empty_like(const Tensor& like, int64_t ndim, const int64_t* shape,
                         const int64_t* stride) {
  int32_t dtype, device, index;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(like.get(), &dtype));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(like.get(), &index));
  TORCH_ERROR_CODE_CHECK(
      aoti_torch_empty_strided(ndim, shape, stride, dtype, device, index, &handle));
  return Tensor(handle);
}

// While this thread leads a team, torch's threads are its helpers.
inline thread_local std::optional<sfi_context> team_threads;

inline sfi_context torch_threads() {
  if (team_threads) return *team_threads;
  sfi_context context{};
  context.struct_size = sizeof context;
  context.threads = static_cast<int32_t>(torch::stable::get_num_threads());
  context.parallel_for = [](void*, int32_t count, void (*task)(void*, int32_t), void* arg) {
    torch::stable::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) task(arg, static_cast<int32_t>(i));
    });
  };
  return context;
}

class Context {
 public:
  explicit Context(const Arguments& arguments) {
    const Device device = arguments.device();
    context_.backend = device.backend;
    context_.device = device.index;
    context_.fault = arguments.fault_flag();
    if (device.backend == SFI_CUDA) context_.stream = current_stream(device.index);
  }

  // torch's allocator is ordered by stream, so the workspace may be freed while kernels wait.
  template <class Query, class Params>
  void reserve(Query query, const Params& params, const Tensor& like) {
    size_t bytes;
    check(query(&context_, &params, &bytes));
    workspace_ = torch::stable::new_empty(like, {static_cast<int64_t>(bytes)},
                                          torch::headeronly::ScalarType::Byte);
    context_.workspace = address_of(*workspace_), context_.workspace_bytes = bytes;
  }

  // For another call with the same workspace. That call may come from a team, inside which torch's
  // own loops would run on one thread.
  void reuse() {
    if (context_.backend == SFI_CUDA) {
      context_.stream = current_stream(context_.device);
      context_.workspace = address_of(*workspace_);
    } else {
      const sfi_context now = torch_threads();
      context_.threads = now.threads;
      context_.parallel_for = now.parallel_for, context_.pool = now.pool;
    }
  }

  template <class Op, class Params>
  sfi_status run(Op op, const Params& params) {
    const auto start = std::chrono::steady_clock::now();
    const sfi_status status = op(&context_, &params);
    kernel_time += std::chrono::steady_clock::now() - start;
    return status;
  }

 private:
  sfi_context context_ = torch_threads();
  std::optional<Tensor> workspace_;
};

template <class Struct>
Struct sized() {
  Struct value{};
  value.struct_size = sizeof value;
  return value;
}

using Library = torch::stable::detail::StableLibrary;

// Defines an op, and gives it one kernel for every device, so that a tensor on a wrong one gets an
// error that names it.
inline void define(Library& library, const char* name, const Arguments& described,
                   const char* result, void (*kernel)(StableIValue*, uint64_t, uint64_t)) {
  library.def((name + ("(" + described.schema() + ") -> ") + result).c_str());
#define SFI_QUOTE(name) SFI_QUOTED(name)
#define SFI_QUOTED(name) #name
  static Library kernels(Library::Kind::IMPL, SFI_QUOTE(SFI_OPS_NAMESPACE),
                         "CompositeExplicitAutograd", __FILE__, __LINE__);
#undef SFI_QUOTED
#undef SFI_QUOTE
  kernels.impl(name, kernel);
}

// Defines an op that only writes into its arguments. `Query` sizes its workspace, if it has one.
template <class Params, void (*Declare)(Arguments&, Params&), auto Run, auto Query = nullptr>
void define(Library& library, const char* name) {
  Arguments described;
  Params unused{};
  Declare(described, unused);
  op_names().push_back(name);
  define(library, name, described, "()", [](StableIValue* stack, uint64_t count, uint64_t) {
    Arguments arguments(stack, count);
    Params params{};
    params.struct_size = sizeof params;
    Declare(arguments, params);
    arguments.finish();
    Context context(arguments);
    if constexpr (!std::is_null_pointer_v<decltype(Query)>)
      context.reserve(Query, params, arguments.given(0));
    check(context.run(Run, params));
  });
}

// The Selector's settings, which sfi_select_params and sfi_config name alike.
template <class Settings>
void selector_settings(Arguments& a, Settings& p) {
  a.integer("block_size", p.block_size);
  a.integer("radius", p.radius);
  a.real("gamma", p.gamma);
  a.real("beta", p.beta);
  a.real("power", p.power);
  a.real("eta", p.eta);
  a.real("lambda_clip", p.lambda_clip);
  a.real("alpha_soft", p.alpha_soft);
  a.real("alpha_cross", p.alpha_cross);
  a.real("temperature", p.temperature);
  a.real("eps", p.eps);
}

}  // namespace sfi::binding
