// sfi_cuda._C. Importing it registers the ops; its own functions take no tensors.
#include <pybind11/pybind11.h>

#include "torch/call.h"

PYBIND11_MODULE(_C, m) {
  using sfi::binding::check;
  m.def("has_cuda", [] { return sfi_has_backend(SFI_CUDA) != 0; });
  m.def("is_boundary",
        [](const std::string& utf8) { return sfi_is_boundary(utf8.data(), utf8.size()) != 0; });
  m.def("kernel_seconds", [] { return sfi::binding::kernel_time.count(); });
  m.def("available_isas", [] {
    pybind11::list names;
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
