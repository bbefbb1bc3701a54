// The single ops of torch.ops.sfi_cuda. They write into their arguments, which Python allocates.
#include "torch/call.h"

namespace sfi::binding {
namespace {

void rows(Arguments& a, sfi_tensor& block_table, sfi_tensor& seq_lens) {
  a.input("block_table", block_table);
  a.input("seq_lens", seq_lens);
}

void keys(Arguments& a, sfi_cache& cache) {
  a.input("k_cache", cache.k);
  rows(a, cache.block_table, cache.seq_lens);
}

void keys_and_values(Arguments& a, sfi_cache& cache) {
  a.input("k_cache", cache.k);
  a.optional_input("v_cache", cache.v);
  rows(a, cache.block_table, cache.seq_lens);
}

template <bool Scored, bool Sparse>
void decode(Arguments& a, sfi_decode_params& p) {
  a.input("q", p.q);
  keys_and_values(a, p.cache);
  a.output("out", p.out);
  a.output("lse", p.lse);
  a.real("scale", p.scale);
  a.real("softcap", p.softcap);
  a.optional_input("sink_logits", p.sink_logits);
  if (Scored && Sparse) a.input("slow", p.slow);
  if (Sparse) {
    a.input("recent_start", p.recent_start);
    a.optional_input("indices", p.indices);
    a.optional_input("k_packed", p.k_packed);
    a.optional_input("v_packed", p.v_packed);
    a.optional_input("packed_lens", p.packed_lens);
  }
  if (Scored) {
    a.optional_output("scores", p.scores);
    a.integer("sink", p.sink);
    a.integer("recent", p.recent);
    a.real("alpha", p.alpha);
  }
  a.fault();
  a.optional_input("scales", p.scales);
  if (Sparse) a.optional_input("packed_scales", p.packed_scales);
}

void schedule(Arguments& a, sfi_schedule_params& p) {
  a.input("seq_lens", p.seq_lens);
  a.input("fast_left", p.fast_left);
  a.optional_input("tokens", p.tokens);
  a.optional_input("boundaries", p.boundaries);
  a.optional_input("counts", p.counts);
  a.output("slow", p.slow);
  a.output("fast", p.fast);
  a.output("recent_start", p.recent_start);
  a.output("next_fast_left", p.next_fast_left);
  a.integer("sink", p.sink);
  a.integer("recent", p.recent);
  a.integer("budget", p.budget);
  a.integer("min_fast_steps", p.min_fast_steps);
  a.integer("max_fast_steps", p.max_fast_steps);
}

void select(Arguments& a, sfi_select_params& p) {
  a.input("scores", p.scores);
  a.input("key_norms", p.key_norms);
  rows(a, p.block_table, p.seq_lens);
  a.optional_input("rows", p.rows);
  a.output("indices", p.indices);
  a.optional_output("counts", p.counts);
  a.integer("sink", p.sink);
  a.integer("recent", p.recent);
  a.integer("budget", p.budget);
  selector_settings(a, p);
  a.fault();
}

void topk(Arguments& a, sfi_topk_params& p) {
  a.input("scores", p.scores);
  a.input("seq_lens", p.seq_lens);
  a.output("blocks", p.blocks);
  a.integer("block_size", p.block_size);
  a.fault();
}

void pack(Arguments& a, sfi_pack_params& p) {
  keys_and_values(a, p.cache);
  a.input("indices", p.indices);
  a.optional_input("rows", p.rows);
  a.output("k_packed", p.k_packed);
  a.optional_output("v_packed", p.v_packed);
  a.output("packed_lens", p.packed_lens);
  a.fault();
  a.optional_input("scales", p.scales);
  a.optional_output("packed_scales", p.packed_scales);
}

void append(Arguments& a, sfi_append_params& p) {
  a.input("k", p.k);
  a.optional_input("v", p.v);
  a.output("k_cache", p.cache.k);
  a.optional_output("v_cache", p.cache.v);
  rows(a, p.cache.block_table, p.cache.seq_lens);
  a.optional_input("counts", p.counts);
  a.optional_output("key_norms", p.key_norms);
  a.fault();
  a.optional_output("scales", p.scales);
}

void sketch(Arguments& a, sfi_sketch_params& p) {
  keys(a, p.cache);
  a.output("sketch", p.sketch.records);
  a.input("sketch_table", p.sketch.table);
  a.integer("last", p.last);
  a.integer("recent", p.recent);
  a.fault();
  a.optional_input("scales", p.scales);
}

void scout(Arguments& a, sfi_scout_params& p) {
  a.input("q", p.q);
  keys(a, p.cache);
  a.input("sketch", p.sketch.records);
  a.input("sketch_table", p.sketch.table);
  a.input("recent_start", p.recent_start);
  a.real("scale", p.scale);
  a.optional_input("sink_logits", p.sink_logits);
  a.optional_input("rows", p.rows);
  a.optional_input("selected", p.selected);
  a.flag("keep_selected", p.keep_selected);
  a.output("indices", p.indices);
  a.fault();
  a.optional_input("scales", p.scales);
}

template <bool Scored, bool Sparse>
void define_decode(Library& m, const char* name) {
  define<sfi_decode_params, decode<Scored, Sparse>, sfi_decode, sfi_decode_workspace>(m, name);
}

}  // namespace

SFI_LIBRARY_FRAGMENT(SFI_OPS_NAMESPACE, m) {
  define<sfi_schedule_params, schedule, sfi_schedule>(m, "schedule_step");
  define_decode<false, false>(m, "dense_decode");
  define_decode<true, false>(m, "scored_decode");
  define_decode<false, true>(m, "sparse_decode");
  define_decode<true, true>(m, "mixed_decode");
  define<sfi_select_params, select, sfi_select, sfi_select_workspace>(m, "select_tokens");
  define<sfi_topk_params, topk, sfi_topk, sfi_topk_workspace>(m, "topk_blocks");
  define<sfi_pack_params, pack, sfi_pack>(m, "pack_tokens");
  define<sfi_append_params, append, sfi_append>(m, "append_tokens");
  define<sfi_sketch_params, sketch, sfi_sketch_keys>(m, "sketch_tokens");
  define<sfi_scout_params, scout, sfi_scout, sfi_scout_workspace>(m, "scout_tokens");
}

}  // namespace sfi::binding
