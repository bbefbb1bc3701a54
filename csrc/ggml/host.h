// The ggml that loaded the back end. A process may hold two copies of ggml, as llama-cpp-python's
// does, so the back end links to none, and looks its functions up in the one that called it.
#pragma once

#include <stdexcept>
#include <string>

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "sfi/sfi.h"

namespace sfi::ggml {

struct Host {
  ggml_backend_dev_t cpu;
  bool uses_openmp;
  decltype(&ggml_backend_dev_by_type) device_of_type;
  decltype(&ggml_type_name) type_name;
  decltype(&ggml_cpu_fp32_to_fp16) to_fp16;
  decltype(&ggml_cpu_fp32_to_bf16) to_bf16;
  decltype(&ggml_cpu_fp16_to_fp32) from_fp16;
  decltype(&ggml_cpu_bf16_to_fp32) from_bf16;
};

// Throws unless the library that holds `caller` is the ggml that the back end was built for.
void connect(const void* caller);
const Host& host();

// ggml's own log is filtered by its programs, which would hide that the back end is idle.
void log(const std::string& message);
void log_once(const std::string& message);

inline void check(sfi_status status) {
  if (status != SFI_OK) throw std::runtime_error(sfi_last_error());
}

template <class Struct>
Struct sized() {
  Struct value{};
  value.struct_size = sizeof value;
  return value;
}

}  // namespace sfi::ggml
