// What every entry point does: take the caller's structs, choose a back end, let no exception out.
#pragma once

#include "common/backend.h"

namespace sfi {

void set_last_error(const char* message);

template <class Body>
sfi_status guarded(Body body) noexcept {
  try {
    body();
    return SFI_OK;
  } catch (const std::exception& error) {
    set_last_error(error.what());
    const auto* own = dynamic_cast<const Error*>(&error);
    return own ? own->status : SFI_INTERNAL_ERROR;
  } catch (...) {  // The caller's parallel_for may throw anything.
    set_last_error("an unknown exception");
    return SFI_INTERNAL_ERROR;
  }
}

// Catches a caller that forgot `struct_size`, or was built with another release's header.
template <class Struct>
const Struct& checked(const char* name, const Struct* given) {
  require(given != nullptr, name, " is NULL");
  require(given->struct_size == sizeof(Struct), name, "->struct_size is ", given->struct_size,
          ", but must be its sizeof, ", sizeof(Struct), ": build with this library's sfi.h");
  return *given;
}

// The kernels of a context's device.
class Backend {
 public:
  sfi_context context;

  explicit Backend(const sfi_context* given) : context(checked("context", given)) {
    if (sfi_has_backend(context.backend)) return;
    fail(SFI_UNSUPPORTED,
         "this build has no kernels for the tensors' device: it is CPU-only unless nvcc is present "
         "when it is built");
  }

  void require_workspace(size_t needed) const {
    const size_t given = context.workspace ? context.workspace_bytes : 0;
    require(given >= needed, "the workspace has ", given, " bytes, but this call needs ", needed);
  }

#if SFI_WITH_CUDA
#define SFI_ON_DEVICE(call) (context.backend == SFI_CUDA ? cuda::call : cpu::call)
#else
#define SFI_ON_DEVICE(call) cpu::call
#endif
  template <class Op>
  void check(const Op& op) const {
    SFI_ON_DEVICE(check(op));
  }
  template <class Op>
  size_t workspace_bytes(const Op& op) const {
    return SFI_ON_DEVICE(workspace_bytes(context, op));
  }
  template <class Op>
  void run(const Op& op) const {
    SFI_ON_DEVICE(run(context, op));
  }
  bool may_have_any(const sfi_tensor& flags) const { return SFI_ON_DEVICE(may_have_any(flags)); }
#undef SFI_ON_DEVICE
};

// For the ops that only the CPU has.
class CpuBackend : public Backend {
 public:
  explicit CpuBackend(const sfi_context* given) : Backend(given) {
    if (context.backend != SFI_CPU) fail(SFI_UNSUPPORTED, "this op runs on the CPU only");
  }

  template <class Op>
  void check(const Op& op) const {
    cpu::check(op);
  }
  template <class Op>
  size_t workspace_bytes(const Op& op) const {
    return cpu::workspace_bytes(context, op);
  }
  template <class Op>
  void run(const Op& op) const {
    cpu::run(context, op);
  }
};

}  // namespace sfi
