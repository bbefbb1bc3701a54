// The entry points: validate, hand over to a back end, and let no exception out.
#include <cstdio>

#include "api/error.h"
#include "api/validate.h"
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cuda/backend.h"
#include "sfi/sfi.h"

namespace sfi {
namespace {

thread_local char last_error[512];

template <class Body>
sfi_status guarded(Body body) noexcept {
  try {
    body();
    return SFI_OK;
  } catch (const std::exception& error) {
    std::snprintf(last_error, sizeof last_error, "%s", error.what());
    const auto* own = dynamic_cast<const Error*>(&error);
    return own ? own->status : SFI_INTERNAL_ERROR;
  }
}

template <class Struct>
const Struct& checked(const char* name, const Struct* value) {
  require(value != nullptr, name, " is NULL");
  require(value->struct_size == sizeof(Struct), name, "->struct_size is ", value->struct_size,
          ", but must be ", sizeof(Struct));
  return *value;
}

template <class Params>
size_t workspace_bytes(const sfi_context* context, const Params* params) {
  checked("context", context);
  validate(checked("params", params));
  if (!sfi_has_backend(context->backend)) {
    fail(SFI_UNSUPPORTED,
         "this build has no kernels for the tensors' device: it is CPU-only unless nvcc is present "
         "when it is built");
  }
  if constexpr (SFI_WITH_CUDA) {
    if (context->backend == SFI_CUDA) return cuda::workspace_bytes(*context, *params);
  }
  return cpu::workspace_bytes(*context, *params);
}

template <class Params>
sfi_status query(const sfi_context* context, const Params* params, size_t* bytes) {
  return guarded([&] {
    require(bytes != nullptr, "bytes is NULL");
    *bytes = workspace_bytes(context, params);
  });
}

template <class Params>
sfi_status run(const sfi_context* context, const Params* params) {
  return guarded([&] {
    const size_t needed = workspace_bytes(context, params);
    const size_t given = context->workspace ? context->workspace_bytes : 0;
    require(given >= needed, "the workspace has ", given, " bytes, but this call needs ", needed);
    if constexpr (SFI_WITH_CUDA) {
      if (context->backend == SFI_CUDA) return cuda::run(*context, *params);
    }
    cpu::run(*context, *params);
  });
}

}  // namespace
}  // namespace sfi

const char* sfi_last_error() { return sfi::last_error; }

int sfi_has_backend(int32_t backend) {
  return backend == SFI_CPU || (backend == SFI_CUDA && SFI_WITH_CUDA);
}

sfi_status sfi_decode_workspace(const sfi_context* c, const sfi_decode_params* p, size_t* bytes) {
  return sfi::query(c, p, bytes);
}
sfi_status sfi_select_workspace(const sfi_context* c, const sfi_select_params* p, size_t* bytes) {
  return sfi::query(c, p, bytes);
}
sfi_status sfi_topk_workspace(const sfi_context* c, const sfi_topk_params* p, size_t* bytes) {
  return sfi::query(c, p, bytes);
}
sfi_status sfi_scout_workspace(const sfi_context* c, const sfi_scout_params* p, size_t* bytes) {
  return sfi::query(c, p, bytes);
}

sfi_status sfi_decode(const sfi_context* c, const sfi_decode_params* p) { return sfi::run(c, p); }
sfi_status sfi_select(const sfi_context* c, const sfi_select_params* p) { return sfi::run(c, p); }
sfi_status sfi_topk(const sfi_context* c, const sfi_topk_params* p) { return sfi::run(c, p); }
sfi_status sfi_pack(const sfi_context* c, const sfi_pack_params* p) { return sfi::run(c, p); }
sfi_status sfi_append(const sfi_context* c, const sfi_append_params* p) { return sfi::run(c, p); }
sfi_status sfi_sketch_keys(const sfi_context* c, const sfi_sketch_params* p) {
  return sfi::run(c, p);
}
sfi_status sfi_scout(const sfi_context* c, const sfi_scout_params* p) { return sfi::run(c, p); }

const char* sfi_cpu_available_isa(int32_t index) { return sfi::cpu::available_isa(index); }

sfi_status sfi_cpu_get_isa(const char** name) {
  return sfi::guarded([&] {
    sfi::require(name != nullptr, "name is NULL");
    *name = sfi::cpu::kernels().name;
  });
}

sfi_status sfi_cpu_set_isa(const char* name) {
  return sfi::guarded([&] {
    sfi::require(name != nullptr, "name is NULL");
    sfi::cpu::set_isa(name);
  });
}
