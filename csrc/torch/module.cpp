// sfi_cuda._C. Importing it registers the ops; its own functions take no tensors.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/linear.h"
#include "torch/call.h"
#include "torch/tape.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace {

namespace py = pybind11;
using sfi::binding::check, sfi::binding::sized;

int32_t dtype_named(const std::string& name) {
#define SFI_MATCH(code, torch_name, bytes, is_floating) \
  if (name == #torch_name) return code;
  SFI_FOR_EACH_DTYPE(SFI_MATCH)
#undef SFI_MATCH
  throw std::invalid_argument("dtype is " + name + ", but must be float32, float16 or bfloat16");
}

// Gives (dtype, shape, strides) for each buffer that the layer has, under its name in ops.Layer.
py::dict layer_layout(int32_t sink, int32_t budget, int32_t scouted, bool pack, bool fine_sketch,
                      bool estimate_unread, const std::string& dtype, bool fp8, int32_t kv_heads,
                      int32_t head_dim, int32_t v_head_dim, bool mla, int32_t page_size,
                      int32_t pages, int32_t slots) {
  auto config = sized<sfi_config>();
  check(sfi_config_defaults(&config));
  config.sink = sink, config.budget = budget, config.scouted = scouted, config.pack = pack;
  config.fine_sketch = fine_sketch, config.estimate_unread = estimate_unread;
  auto shape = sized<sfi_layer_shape>();
  shape.dtype = dtype_named(dtype), shape.kv_heads = kv_heads, shape.head_dim = head_dim;
  shape.v_head_dim = v_head_dim, shape.fp8 = fp8, shape.mla = mla, shape.page_size = page_size,
  shape.pages = pages, shape.slots = slots;
  auto layer = sized<sfi_layer>();
  size_t bytes;
  check(sfi_layer_layout(&config, &shape, nullptr, &layer, &bytes));

  py::dict buffers;
  const auto add = [&](const char* name, const sfi_tensor& t) {
    if (t.ndim == 0) return;
    buffers[name] =
        py::make_tuple(sfi::traits_of(t.dtype).name, std::vector(t.shape, t.shape + t.ndim),
                       std::vector(t.stride, t.stride + t.ndim));
  };
  add("k_cache", layer.k), add("v_cache", layer.v);
  add("key_norms", layer.key_norms), add("sketch", layer.sketch);
  add("selection", layer.selection), add("selection_lens", layer.selection_lens);
  add("k_packed", layer.k_packed), add("v_packed", layer.v_packed);
  add("value_fit", layer.value_fit);
  add("scales", layer.scales), add("packed_scales", layer.packed_scales);
  add("exact_keys", layer.exact_keys);
  return buffers;
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  sfi::binding::define_tape(m);
  m.def("op_names", sfi::binding::op_names);
  m.def("layer_layout", layer_layout);
  m.def("has_cuda", [] { return sfi_has_backend(SFI_CUDA) != 0; });
#if defined(__x86_64__)
  unsigned other, features = 0;  // Older clang cannot ask for AMX-BF16 by name.
  __get_cpuid_count(7, 0, &other, &other, &other, &features);
  m.attr("HAS_AMX") = (features >> 22 & 1) != 0;
  m.attr("IS_AMD_AVX512") = __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
  m.attr("HAS_AMX") = false, m.attr("IS_AMD_AVX512") = false;
#endif
  m.attr("STREAMED_ROWS") = sfi::cpu::kStreamedRows;
  m.def("is_boundary",
        [](const std::string& utf8) { return sfi_is_boundary(utf8.data(), utf8.size()) != 0; });
  m.def("last_refusal", [] { return sfi::binding::last_refusal; });
  m.def("kernel_seconds", [] { return sfi::binding::kernel_time.count(); });
  m.def("available_isas", [] {
    py::list names;
    for (int32_t i = 0; const char* name = sfi_cpu_available_isa(i); ++i) names.append(name);
    return names;
  });
  m.def("get_isa", [] {
    const char* name;
    check(sfi_cpu_get_isa(&name));
    return name;
  });
  m.def("set_isa", [](const char* name) { check(sfi_cpu_set_isa(name)); });
}
