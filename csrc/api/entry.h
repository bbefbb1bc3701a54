// What every entry point does: take the caller's structs, choose a back end, let no exception out.
#pragma once

#include <algorithm>
#include <cstring>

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

// A struct's size when it was first released, which never changes. Before a struct gains its first
// new field, name its last released one here.
template <class Struct>
constexpr size_t kFirstSize = sizeof(Struct);
#define SFI_FIRST_ENDS_WITH(Struct, field) \
  template <>                              \
  inline constexpr size_t kFirstSize<Struct> = offsetof(Struct, field) + sizeof(Struct::field)
SFI_FIRST_ENDS_WITH(sfi_context, fault);
SFI_FIRST_ENDS_WITH(sfi_schedule_params, max_fast_steps);
SFI_FIRST_ENDS_WITH(sfi_decode_params, alpha);
SFI_FIRST_ENDS_WITH(sfi_select_params, eps);
SFI_FIRST_ENDS_WITH(sfi_topk_params, block_size);
SFI_FIRST_ENDS_WITH(sfi_pack_params, packed_lens);
SFI_FIRST_ENDS_WITH(sfi_append_params, key_norms);
SFI_FIRST_ENDS_WITH(sfi_sketch_params, recent);
SFI_FIRST_ENDS_WITH(sfi_scout_params, indices);
SFI_FIRST_ENDS_WITH(sfi_config, eps);
SFI_FIRST_ENDS_WITH(sfi_layer, value_fit);
SFI_FIRST_ENDS_WITH(sfi_layer_shape, slots);
SFI_FIRST_ENDS_WITH(sfi_plan, counters);
SFI_FIRST_ENDS_WITH(sfi_layer_step_params, picks);

// Converts a caller's struct of any release to this release's.
template <class Struct>
Struct current(const char* name, const Struct* given) {
  constexpr size_t kLargest = 1 << 16;
  require(given != nullptr, name, " is NULL");
  const size_t size = given->struct_size;
  require(size >= kFirstSize<Struct> && size <= kLargest, name, "->struct_size is ", size,
          ", but must be its sizeof, ", sizeof(Struct));
  for (size_t i = sizeof(Struct); i < size; ++i) {
    if (reinterpret_cast<const char*>(given)[i] == 0) continue;
    fail(SFI_UNSUPPORTED, name, " sets a field that sfi ", SFI_VERSION, " lacks, at byte ", i);
  }
  Struct value{};
  std::memcpy(&value, given, std::min(size, sizeof value));
  return value;
}

// The kernels of a context's device.
class Backend {
 public:
  sfi_context context;

  explicit Backend(const sfi_context* given) : context(current("context", given)) {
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

}  // namespace sfi
