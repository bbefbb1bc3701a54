#include "host.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <mutex>
#include <set>

namespace sfi::ggml {
namespace {

Host connected;

// A lookup also searches the libraries that this one depends on.
void* find(const void* in_library, const char* name) {
  Dl_info info;
  void* library =
      dladdr(in_library, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  void* address = library ? dlsym(library, name) : nullptr;
  if (library) dlclose(library);
  if (address) return address;
  throw std::runtime_error(std::string("this llama.cpp does not export ") + name +
                           ". Build it with -DBUILD_SHARED_LIBS=ON, which is its default.");
}

#define SFI_FIND(in_library, name) reinterpret_cast<decltype(&name)>(find(in_library, #name))

// Ops are added between two of ggml's versions, which changes the numbers of the later ones.
void require_same_ggml(const void* caller) {
  const std::string version = SFI_FIND(caller, ggml_version)();
  const auto op_name = SFI_FIND(caller, ggml_op_name);
  const auto is_named = [&](ggml_op op, const char* name) {
    return !std::strcmp(op_name(op), name);
  };
  const bool is_same_version = version.substr(0, version.find('-')) == SFI_GGML_VERSION;
  if (is_same_version && is_named(GGML_OP_SOFT_MAX, "SOFT_MAX") &&
      is_named(GGML_OP_FLASH_ATTN_EXT, "FLASH_ATTN_EXT")) {
    return;
  }
  throw std::runtime_error(
      "the back end was built for another llama.cpp, with ggml " SFI_GGML_VERSION
      ", and this one has ggml " +
      version + ". Build it again, with -DLLAMA_CPP_DIR set to this one's source.");
}

bool uses_openmp(ggml_backend_reg_t cpu) {
  const auto features = reinterpret_cast<ggml_backend_get_features_t>(
      cpu->iface.get_proc_address(cpu, "ggml_backend_get_features"));
  for (const ggml_backend_feature* feature = features(cpu); feature->name; ++feature) {
    if (!std::strcmp(feature->name, "OPENMP")) return true;
  }
  return false;
}

}  // namespace

void connect(const void* caller) {
  require_same_ggml(caller);
  const auto device_of_type = SFI_FIND(caller, ggml_backend_dev_by_type);
  const ggml_backend_dev_t cpu = device_of_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (!cpu) throw std::runtime_error("ggml's CPU back end must be loaded first.");
  const void* in_cpu = reinterpret_cast<const void*>(cpu->iface.init_backend);
  connected = {cpu,
               uses_openmp(cpu->reg),
               device_of_type,
               SFI_FIND(caller, ggml_type_name),
               SFI_FIND(in_cpu, ggml_cpu_fp32_to_fp16),
               SFI_FIND(in_cpu, ggml_cpu_fp32_to_bf16),
               SFI_FIND(in_cpu, ggml_cpu_fp16_to_fp32),
               SFI_FIND(in_cpu, ggml_cpu_bf16_to_fp32)};
}

const Host& host() { return connected; }

void log(const std::string& message) { std::fprintf(stderr, "sfi: %s\n", message.c_str()); }

void log_once(const std::string& message) {
  static std::mutex mutex;
  static std::set<std::string> logged;
  const std::lock_guard lock(mutex);
  if (logged.insert(message).second) log(message);
}

}  // namespace sfi::ggml
