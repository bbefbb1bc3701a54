// torch.ops.sfi_cuda.layer_step, and its private form for eager steps.
//
// Between two layers the model's weights push everything out of the processor's caches, so each
// argument costs far more than it does in a loop. The private form therefore binds a layer's
// buffers once, and a step's plan once, and then takes little more than q, k and v. All layers of
// a step share one workspace.
#include <memory>

#include "common/tensor.h"
#include "torch/call.h"

namespace sfi::binding {
namespace {

struct Layer {
  sfi_layer layer = sized<sfi_layer>();

  void declare(Arguments& a) {
    a.output("k_cache", layer.k);
    a.optional_output("v_cache", layer.v);
    a.optional_output("key_norms", layer.key_norms);
    a.optional_output("sketch", layer.sketch);
    a.optional_output("selection", layer.selection);
    a.optional_output("selection_lens", layer.selection_lens);
    a.optional_output("k_packed", layer.k_packed);
    a.optional_output("v_packed", layer.v_packed);
    a.optional_output("value_fit", layer.value_fit);
    a.optional_output("scales", layer.scales);
    a.optional_output("packed_scales", layer.packed_scales);
    a.optional_output("exact_keys", layer.exact_keys);
  }
};

struct Plan {
  sfi_plan plan = sized<sfi_plan>();
  sfi_config config = sized<sfi_config>();

  void declare(Arguments& a) {
    a.input("block_table", plan.block_table);
    a.input("seq_lens", plan.seq_lens);
    a.optional_input("counts", plan.counts);
    a.optional_input("sketch_table", plan.sketch_table);
    a.optional_input("slots", plan.slots);
    a.optional_input("slow", plan.slow);
    a.optional_input("fast", plan.fast);
    a.optional_input("recent_start", plan.recent_start);
    a.optional_output("counters", plan.counters);
    a.optional_input("scratch_starts", plan.scratch_starts);
    a.integer("scratch_tokens", plan.scratch_tokens);
    a.integer("sink", config.sink);
    a.integer("recent", config.recent);
    a.integer("budget", config.budget);
    a.integer("scouted", config.scouted);
    a.flag("pack", config.pack);
    a.flag("fine_sketch", config.fine_sketch);
    a.flag("estimate_unread", config.estimate_unread);
    a.real("alpha", config.alpha);
    selector_settings(a, config);
  }
};

struct PlanAndFault : Plan {
  void declare(Arguments& a) { Plan::declare(a), a.fault(); }
};

void attention_options(Arguments& a, sfi_layer_step_params& p) {
  a.real("scale", p.scale);
  a.real("softcap", p.softcap);
  a.optional_input("sink_logits", p.sink_logits);
}

struct WholeStep : sfi_layer_step_params {
  Layer own_layer;
  Plan own_plan;
};

void layer_step(Arguments& a, WholeStep& p) {
  p.struct_size = sizeof(sfi_layer_step_params);
  p.layer = &p.own_layer.layer, p.plan = &p.own_plan.plan, p.config = &p.own_plan.config;
  p.own_layer.declare(a);
  p.own_plan.declare(a);
  a.integer("phases", p.phases);
  a.optional_input("q", p.q);
  a.optional_input("k", p.k);
  a.optional_input("v", p.v);
  attention_options(a, p);
  a.optional_output("out", p.out);
  a.optional_output("lse", p.lse);
  a.optional_output("scores", p.scores);
  a.optional_output("picks", p.picks);
  a.fault();
}

// A layer or a plan, with the tensors that it points to. Python holds it as a tensor of its bytes.
template <class Part>
struct Bound : Part {
  const Bound* const self = this;  // A copy of the bytes fails to match.
  Arguments arguments;
  std::optional<Context> context;  // A plan keeps its workspace for all layers.

  static void define(Library& library, const char* name) {
    Arguments described;
    Part().declare(described);
    binding::define(
        library, name, described, "Tensor", [](StableIValue* stack, uint64_t count, uint64_t) {
          auto bound = std::make_unique<Bound>();
          bound->arguments = Arguments(stack, count);
          bound->declare(bound->arguments);
          bound->arguments.finish();
          void (*release)(void*) = [](void* data) { delete static_cast<Bound*>(data); };
          stack[0] = torch::stable::detail::from(torch::stable::from_blob(
              bound.release(), {int64_t{sizeof(Bound)}}, {1}, torch::headeronly::DeviceType::CPU,
              torch::headeronly::ScalarType::Bool, release));
        });
  }

  // `device` is that of q.
  static Bound& of(const Tensor& bytes, Device device) {
    auto* bound = static_cast<Bound*>(bytes.data_ptr());
    if (!bytes.is_cpu() || bytes.numel() != sizeof(Bound) || !bytes.is_contiguous() ||
        bound->self != bound)
      throw_refusal("plan and layer must come from _bind_plan and _bind_layer");
    if (const Device own = bound->arguments.device(); own != device) {
      throw_refusal("q is on device " + device.name() + ", but the cache is on " + own.name());
    }
    bound->arguments.reuse();
    return *bound;
  }
};

// Runs all phases, and returns `out`. q, k and v are [batch, heads, 1, dim], as models hold them.
struct BoundStep {
  sfi_layer_step_params p = sized<sfi_layer_step_params>();
  std::optional<Tensor> plan_bytes, layer_bytes;
  int32_t v_dim = 0;

  void declare(Arguments& a) {
    a.input("q", p.q);
    a.input("k", p.k);
    a.optional_input("v", p.v);
    a.handle("plan", plan_bytes);
    a.handle("layer", layer_bytes);
    a.integer("v_dim", v_dim);
    attention_options(a, p);
  }

  static void kernel(StableIValue* stack, uint64_t count, uint64_t) {
    Arguments arguments(stack, count);
    BoundStep step;
    step.declare(arguments);
    arguments.finish();
    stack[0] = torch::stable::detail::from(step.run(arguments));
  }

  Tensor run(const Arguments& arguments) {
    auto& plan = Bound<PlanAndFault>::of(*plan_bytes, arguments.device());
    p.config = &plan.config, p.plan = &plan.plan;
    p.layer = &Bound<Layer>::of(*layer_bytes, arguments.device()).layer;
    p.phases = SFI_ALL_PHASES;
    std::optional<Tensor> copies[3];
    sfi_tensor* const tokens[3] = {&p.q, &p.k, &p.v};
    for (size_t i = 0; i < 3; ++i) {
      sfi_tensor& t = *tokens[i];
      if (t.ndim == 4 && t.stride[3] != 1) {
        copies[i] = torch::stable::contiguous(arguments.given(i));
        t = dense_view(address_of(*copies[i]), t.dtype,
                       {t.shape[0], t.shape[1], t.shape[2], t.shape[3]});
      }
      std::swap(t.shape[1], t.shape[2]), std::swap(t.stride[1], t.stride[2]);
    }
    p.out = dense_view(nullptr, p.q.dtype, {p.q.shape[0], p.q.shape[1], p.q.shape[2], v_dim});
    Tensor out = empty_like(arguments.given(0), p.out.ndim, p.out.shape, p.out.stride);
    p.out.data = address_of(out);

    // A refused call has written nothing. If this layer needs more workspace than the earlier ones,
    // the second attempt has it. Any other wrong argument is refused again.
    sfi_status status = SFI_INVALID_ARGUMENT;
    if (plan.context) plan.context->reuse(), status = plan.context->run(sfi_layer_step, p);
    if (status == SFI_INVALID_ARGUMENT) {
      plan.context.reset();
      Context context(plan.arguments);
      context.reserve(sfi_layer_step_workspace, p, out);
      status = plan.context.emplace(std::move(context)).run(sfi_layer_step, p);
    }
    check(status);
    return out;
  }
};

}  // namespace

SFI_LIBRARY_FRAGMENT(SFI_OPS_NAMESPACE, m) {
  define<WholeStep, layer_step, sfi_layer_step, sfi_layer_step_workspace>(m, "layer_step");
  Bound<Layer>::define(m, "_bind_layer");
  Bound<PlanAndFault>::define(m, "_bind_plan");
  Arguments described;
  BoundStep().declare(described);
  define(m, "_bound_layer_step", described, "Tensor", BoundStep::kernel);
}

}  // namespace sfi::binding
