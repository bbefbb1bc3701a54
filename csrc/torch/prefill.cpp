// The private op behind a prompt's attention on the CPU.
#include "torch/call.h"

namespace sfi::binding {
namespace {

void declare(Arguments& a, sfi_prefill_params& p) {
  a.input("q", p.q);
  a.input("k", p.k);
  a.input("v", p.v);
  a.input("seen", p.seen);
  a.optional_input("k_cache", p.cache.k);
  a.optional_input("v_cache", p.cache.v);
  a.optional_input("scales", p.scales);
  a.optional_input("block_table", p.cache.block_table);
  a.optional_input("seq_lens", p.cache.seq_lens);
  a.real("scale", p.scale);
  a.real("softcap", p.softcap);
  a.optional_input("sink_logits", p.sink_logits);
  a.output("out", p.out);
}

void kernel(StableIValue* stack, uint64_t count, uint64_t) {
  Arguments arguments(stack, count);
  auto p = sized<sfi_prefill_params>();
  declare(arguments, p);
  arguments.finish();
  Context context(arguments);
  context.reserve(sfi_prefill_workspace, p, arguments.given(0));
  check(context.run(sfi_prefill, p));
}

}  // namespace

SFI_LIBRARY_FRAGMENT(SFI_OPS_NAMESPACE, m) {
  Arguments described;
  sfi_prefill_params unused{};
  declare(described, unused);
  define(m, "_prefill_attention", described, "()", kernel);
}

}  // namespace sfi::binding
