// The back end as ggml sees it: an accelerator that works on the CPU's buffers, like its BLAS one.
#include <cstdlib>
#include <memory>

#include "attention.h"
#include "fallback.h"
#include "ggml-impl.h"

namespace sfi::ggml {
namespace {

constexpr const char* kName = "SFI";

// One for each llama.cpp context, which frees it.
class Backend {
 public:
  Backend(ggml_backend_dev_t device, const Settings& settings)
      : attention_(settings), cpu_(host().cpu->iface.init_backend(host().cpu, nullptr)) {
    if (!cpu_) throw std::runtime_error("ggml's CPU back end did not start");
    static ggml_guid guid = {0x5f, 0x1c, 0x7d, 0xa4, 0x0e, 0x92, 0x4b, 0x63,
                             0xb8, 0x21, 0xc6, 0x5a, 0xf3, 0x09, 0x8e, 0xd7};
    handle.guid = &guid, handle.device = device, handle.context = this;
    handle.iface.get_name = [](ggml_backend_t) { return kName; };
    handle.iface.free = [](ggml_backend_t backend) { delete &of(backend); };
    handle.iface.graph_compute = [](ggml_backend_t backend, ggml_cgraph* graph) {
      return of(backend).compute(*graph);
    };
  }

  ~Backend() {
    cpu_->iface.free(cpu_);
    const Counts& n = attention_.counts();
    if (!(n.prefill || n.dense || n.slow || n.fast || n.by_ggml)) return;
    log("tokens times layers: " + std::to_string(n.prefill) + " in prefill, " +
        std::to_string(n.dense) + " dense, " + std::to_string(n.slow) + " slow, " +
        std::to_string(n.fast) + " fast, " + std::to_string(n.by_ggml) + " left to ggml");
  }

  static void set_threads(ggml_backend_t backend, int threads) {
    const ggml_backend_reg_t cpu = host().cpu->reg;
    reinterpret_cast<ggml_backend_set_n_threads_t>(
        cpu->iface.get_proc_address(cpu, "ggml_backend_set_n_threads"))(of(backend).cpu_, threads);
    of(backend).attention_.set_threads(threads);
  }

  ggml_backend handle{};

 private:
  static Backend& of(ggml_backend_t backend) { return *static_cast<Backend*>(backend->context); }

  // The graph's other nodes are views.
  ggml_status compute(const ggml_cgraph& graph) try {
    for (int i = 0; i < graph.n_nodes; ++i) {
      ggml_tensor& node = *graph.nodes[i];
      if (node.op != GGML_OP_FLASH_ATTN_EXT || !(node.flags & GGML_TENSOR_FLAG_COMPUTE) ||
          !(node.ne[1] && node.ne[2] && node.ne[3]) || attention_.compute(node)) {
        continue;
      }
      if (const ggml_status status = compute_by_ggml(cpu_, graph, i)) return status;
    }
    return GGML_STATUS_SUCCESS;
  } catch (const std::exception& error) {
    log(std::string("error: ") + error.what());
    return GGML_STATUS_FAILED;
  }

  Attention attention_;
  const ggml_backend_t cpu_;
};

// llama.cpp refuses to make a context if this gives nothing.
ggml_backend_t start(ggml_backend_dev_t device, const char*) try {
  const char* text = std::getenv("SFI_SETTINGS");
  const Settings settings(text ? text : "");
  const char* isa;
  check(sfi_cpu_get_isa(&isa));
  log_once("attention runs on the " + std::string(isa) + " kernels, " + settings.summary());
  if (!host().uses_openmp)
    log_once("this llama.cpp was built without OpenMP, so its threads compete with the back end's");
  // With a GPU, the CPU works in pinned buffers, and ggml moves no op from those to an accelerator.
  if (host().device_of_type(GGML_BACKEND_DEVICE_TYPE_GPU) ||
      host().device_of_type(GGML_BACKEND_DEVICE_TYPE_IGPU))
    log_once(
        "llama.cpp sees a GPU. Unless you pass --device none, it may give the back end no work, "
        "and it turns pipeline parallelism off");
  return &(new Backend(device, settings))->handle;
} catch (const std::exception& error) {
  log(std::string("error in the settings: ") + error.what());
  return nullptr;
}

bool is_host(ggml_backend_buffer_type_t type) {
  return type->iface.is_host && type->iface.is_host(type);
}

bool supports(ggml_backend_dev_t, const ggml_tensor* node) {
  switch (node->op) {
    case GGML_OP_NONE:
    case GGML_OP_RESHAPE:
    case GGML_OP_VIEW:
    case GGML_OP_PERMUTE:
    case GGML_OP_TRANSPOSE:
      return true;
    case GGML_OP_SOFT_MAX:
      if (node->src[1]) {  // A softmax with a mask is attention, in separate ops.
        log_once(
            "the back end is idle in layers without flash attention. Turn that on with -fa on, or "
            "with flash_attn=True in llama-cpp-python.");
      }
      return false;
    case GGML_OP_FLASH_ATTN_EXT:
      break;
    default:
      return false;
  }
  const ggml_tensor* cache = node->src[1]->view_src ? node->src[1]->view_src : node->src[1];
  if (cache->buffer && !is_host(cache->buffer->buft)) return false;
  const std::string reason = why_unsupported(*node);
  if (!reason.empty()) log_once("ggml computes attention where " + reason);
  return reason.empty();
}

ggml_backend_reg_t registry() {
  static ggml_backend_reg reg;
  static ggml_backend_device device;
  reg.api_version = GGML_BACKEND_API_VERSION;
  reg.iface.get_name = [](ggml_backend_reg_t) { return kName; };
  reg.iface.get_device_count = [](ggml_backend_reg_t) { return size_t{1}; };
  reg.iface.get_device = [](ggml_backend_reg_t, size_t) { return &device; };
  reg.iface.get_proc_address = [](ggml_backend_reg_t, const char* name) {
    const bool is_known = !std::strcmp(name, "ggml_backend_set_n_threads");
    return is_known ? reinterpret_cast<void*>(Backend::set_threads) : nullptr;
  };

  static constexpr const char* kDescription = "Slow-Fast Inference";
  device.reg = &reg;
  device.iface.get_name = [](ggml_backend_dev_t) { return kName; };
  device.iface.get_description = [](ggml_backend_dev_t) { return kDescription; };
  device.iface.get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) {
    *free = *total = 0;
  };
  device.iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
  // It works on the CPU's buffers, so it can do with them whatever the CPU can.
  device.iface.get_props = [](ggml_backend_dev_t, ggml_backend_dev_props* props) {
    host().cpu->iface.get_props(host().cpu, props);
    props->name = kName, props->description = kDescription;
    props->type = GGML_BACKEND_DEVICE_TYPE_ACCEL, props->memory_free = props->memory_total = 0;
  };
  device.iface.get_buffer_type = [](ggml_backend_dev_t) {
    return host().cpu->iface.get_buffer_type(host().cpu);
  };
  device.iface.buffer_from_host_ptr = host().cpu->iface.buffer_from_host_ptr;
  device.iface.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
    return is_host(type);
  };
  device.iface.supports_op = supports;
  device.iface.init_backend = start;
  return &reg;
}

}  // namespace
}  // namespace sfi::ggml

extern "C" [[gnu::visibility("default")]] ggml_backend_reg_t ggml_backend_init() {
  try {
    sfi::ggml::connect(__builtin_return_address(0));
    return sfi::ggml::registry();
  } catch (const std::exception& error) {
    sfi::ggml::log(std::string("error: ") + error.what());
    return nullptr;
  }
}
