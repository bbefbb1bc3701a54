// The entry points: validate, hand over to a back end, and let no exception out.
#include <algorithm>
#include <cstdio>
#include <cstring>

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
  } catch (...) {  // from the caller's parallel_for
    std::snprintf(last_error, sizeof last_error, "an unknown exception");
    return SFI_INTERNAL_ERROR;
  }
}

// Each struct's size when it was first released. These never change.
#define SFI_FIRST_ENDS_WITH(Struct, field)                  \
  constexpr size_t first_size(const Struct*) {              \
    return offsetof(Struct, field) + sizeof(Struct::field); \
  }
SFI_FIRST_ENDS_WITH(sfi_context, fault)
SFI_FIRST_ENDS_WITH(sfi_schedule_params, max_fast_steps)
SFI_FIRST_ENDS_WITH(sfi_decode_params, alpha)
SFI_FIRST_ENDS_WITH(sfi_select_params, eps)
SFI_FIRST_ENDS_WITH(sfi_topk_params, block_size)
SFI_FIRST_ENDS_WITH(sfi_pack_params, packed_lens)
SFI_FIRST_ENDS_WITH(sfi_append_params, key_norms)
SFI_FIRST_ENDS_WITH(sfi_sketch_params, recent)
SFI_FIRST_ENDS_WITH(sfi_scout_params, indices)

// A caller's struct of any release, as this release's.
template <class Struct>
Struct current(const char* name, const Struct* given) {
  constexpr size_t kLargest = 1 << 16;
  require(given != nullptr, name, " is NULL");
  const size_t size = given->struct_size;
  require(size >= first_size(given) && size <= kLargest, name, "->struct_size is ", size,
          ", but must be its sizeof, ", sizeof(Struct));
  for (size_t i = sizeof(Struct); i < size; ++i) {
    if (reinterpret_cast<const char*>(given)[i] == 0) continue;
    fail(SFI_UNSUPPORTED, name, " sets a field that sfi ", SFI_VERSION, " lacks, at byte ", i);
  }
  Struct value{};
  std::memcpy(&value, given, std::min(size, sizeof value));
  return value;
}

template <class Params>
size_t workspace_bytes(const sfi_context& context, const Params& params) {
  validate(params);
  if (!sfi_has_backend(context.backend)) {
    fail(SFI_UNSUPPORTED,
         "this build has no kernels for the tensors' device: it is CPU-only unless nvcc is present "
         "when it is built");
  }
  if constexpr (SFI_WITH_CUDA) {
    if (context.backend == SFI_CUDA) return cuda::workspace_bytes(context, params);
  }
  return cpu::workspace_bytes(context, params);
}

template <class Params>
sfi_status query(const sfi_context* context, const Params* params, size_t* bytes) {
  return guarded([&] {
    require(bytes != nullptr, "bytes is NULL");
    *bytes = workspace_bytes(current("context", context), current("params", params));
  });
}

template <class Params>
sfi_status run(const sfi_context* given_context, const Params* given_params) {
  return guarded([&] {
    const sfi_context context = current("context", given_context);
    const Params params = current("params", given_params);
    const size_t needed = workspace_bytes(context, params);
    const size_t given = context.workspace ? context.workspace_bytes : 0;
    require(given >= needed, "the workspace has ", given, " bytes, but this call needs ", needed);
    if constexpr (SFI_WITH_CUDA) {
      if (context.backend == SFI_CUDA) return cuda::run(context, params);
    }
    cpu::run(context, params);
  });
}

}  // namespace
}  // namespace sfi

int32_t sfi_version() { return SFI_VERSION; }

const char* sfi_last_error() { return sfi::last_error; }

int sfi_has_backend(int32_t backend) {
  return backend == SFI_CPU || (backend == SFI_CUDA && SFI_WITH_CUDA);
}

// sfi_cuda/config.py has the same defaults, and a test compares them.
sfi_status sfi_schedule_defaults(sfi_schedule_params* p) {
  return sfi::guarded([&] {
    sfi::current("params", p);
    p->sink = 4, p->recent = 256, p->budget = 2048, p->min_fast_steps = 32, p->max_fast_steps = 64;
  });
}

sfi_status sfi_select_defaults(sfi_select_params* p) {
  return sfi::guarded([&] {
    sfi::current("params", p);
    p->sink = 4, p->recent = 256, p->budget = 512, p->block_size = 1, p->radius = 16;
    p->gamma = 0.5f, p->beta = 0.3973f, p->power = 1.8f, p->eta = 0.28f, p->lambda_clip = 0.02f;
    p->alpha_soft = 0.5f, p->alpha_cross = 0.35f, p->temperature = 2, p->eps = 1e-8f;
  });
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

sfi_status sfi_schedule(const sfi_context* c, const sfi_schedule_params* p) {
  return sfi::run(c, p);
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
