// The private op behind a prompt's attention on the CPU.
#include "cpu/prefill.h"

#include "common/error.h"
#include "torch/call.h"

namespace sfi::binding {
namespace {

void declare(Arguments& a, cpu::Prefill& p) {
  a.input("q", p.q);
  a.input("k", p.k);
  a.input("v", p.v);
  a.input("seen", p.seen);
  a.optional_input("k_cache", p.k_cache);
  a.optional_input("v_cache", p.v_cache);
  a.optional_input("scales", p.scales);
  a.optional_input("block_table", p.block_table);
  a.integer("cached", p.cached);
  a.real("scale", p.scale);
  a.real("softcap", p.softcap);
  a.optional_input("sink_logits", p.sink_logits);
  a.output("out", p.out);
}

void kernel(StableIValue* stack, uint64_t count, uint64_t) {
  Arguments arguments(stack, count);
  cpu::Prefill p{};
  declare(arguments, p);
  arguments.finish();
  if (arguments.device().backend != SFI_CPU) throw std::invalid_argument("q must be on the CPU");
  try {
    cpu::prefill(torch_threads(), p);
  } catch (const Error& error) {
    throw std::invalid_argument(error.what());
  }
}

}  // namespace

SFI_LIBRARY_FRAGMENT(SFI_OPS_NAMESPACE, m) {
  Arguments described;
  cpu::Prefill unused{};
  declare(described, unused);
  define(m, "_prefill_attention", described, "()", kernel);
}

}  // namespace sfi::binding
