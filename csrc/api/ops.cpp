// The single ops: the checks of shapes, dtypes, strides and settings, and the entry points.
#include "api/entry.h"
#include "api/expect.h"

namespace sfi {
namespace {

void validate(const sfi_schedule_params& p) {
  Dim batch{"batch"}, vocabulary{"vocabulary"};
  expect("seq_lens", p.seq_lens, SFI_INT32, {&batch});
  expect("fast_left", p.fast_left, SFI_INT32, {&batch});
  expect("tokens", p.tokens, SFI_INT32, {&batch}, kOptional | kAnyStride);
  expect("boundaries", p.boundaries, SFI_BOOL, {&vocabulary},
         present(p.tokens) ? kInput : kOptional);
  expect("counts", p.counts, SFI_INT32, {&batch}, kOptional);
  expect("slow", p.slow, SFI_BOOL, {&batch}, kOutput);
  expect("fast", p.fast, SFI_BOOL, {&batch}, kOutput);
  expect("recent_start", p.recent_start, SFI_INT32, {&batch}, kOutput);
  expect("next_fast_left", p.next_fast_left, SFI_INT32, {&batch}, kOutput);
  expect_count("sink", p.sink, 0);
  expect_count("recent", p.recent, 1);
  expect_count("budget", p.budget, 1);
  expect_count("min_fast_steps", p.min_fast_steps, 0);
  expect_count("max_fast_steps", p.max_fast_steps, 0);
}

void validate(const sfi_decode_params& p) {
  Paging d;
  Dim n{"n"}, m{"m"};
  d.expect_cache(p.cache, p.scales, kInput);
  d.expect_queries(p.q, p.scale, p.softcap, p.sink_logits);
  d.expect_out(p.out);
  expect("lse", p.lse, SFI_FLOAT32, {&d.batch, &d.q_heads, &d.q_len}, kOutput);

  const bool packed = present(p.k_packed) || present(p.v_packed) || present(p.packed_lens) ||
                      present(p.packed_scales);
  const bool sparse = packed || present(p.indices) || present(p.slow);
  expect("recent_start", p.recent_start, SFI_INT32, {&d.batch}, sparse ? kInput : kOptional);
  expect("slow", p.slow, SFI_BOOL, {&d.batch}, kOptional);
  expect("indices", p.indices, SFI_INT32, {&d.batch, &d.kv_heads, &n}, kOptional);
  if (packed) {
    d.expect_packed(p.k_packed, p.v_packed, p.packed_scales, d.batch, m, kInput);
    expect("packed_lens", p.packed_lens, SFI_INT32, {&d.batch, &d.kv_heads});
  }

  if (!present(p.scores)) return;
  expect("scores", p.scores, SFI_FLOAT32, {&d.batch, &d.kv_heads, &d.tokens}, kOutput);
  expect_count("sink", p.sink, 0);
  expect_count("recent", p.recent, 0);
  d.expect_window_holds_queries(p.recent);
  expect_range("alpha", p.alpha, 0.1f, 1);
}

void validate(const sfi_select_params& p) {
  expect_count("sink", p.sink, 0);
  expect_count("recent", p.recent, 0);
  expect_count("budget", p.budget, 0);
  expect_selector(p, p.budget);

  Paging d;
  Dim slots{"sink + budget", int64_t{p.sink} + p.budget};
  d.expect_key_norms(p.key_norms, kInput);
  d.expect_table(p.block_table, p.seq_lens);
  expect("scores", p.scores, SFI_FLOAT32, {&d.batch, &d.kv_heads, &d.tokens});
  expect("rows", p.rows, SFI_BOOL, {&d.batch}, kOptional);
  expect("indices", p.indices, SFI_INT32, {&d.batch, &d.kv_heads, &slots}, kOutput);
  expect("counts", p.counts, SFI_INT32, {&d.batch, &d.kv_heads}, kOutput | kOptional);
}

void validate(const sfi_topk_params& p) {
  Dim batch{"batch"}, heads{"heads"}, tokens{"tokens"}, k{"k"};
  expect("scores", p.scores, SFI_FLOAT32, {&batch, &heads, &tokens});
  expect("seq_lens", p.seq_lens, SFI_INT32, {&batch});
  expect("blocks", p.blocks, SFI_INT32, {&batch, &heads, &k}, kOutput);
  expect_count("scores' length", tokens.size, 0);
  expect_count("block_size", p.block_size, 1);
}

void validate(const sfi_pack_params& p) {
  Paging d;
  Dim n{"n"};
  d.expect_cache(p.cache, p.scales, kInput);
  expect("indices", p.indices, SFI_INT32, {&d.batch, &d.kv_heads, &n});
  expect("rows", p.rows, SFI_BOOL, {&d.batch}, kOptional);
  d.expect_packed(p.k_packed, p.v_packed, p.packed_scales, d.batch, n, kOutput);
  expect("packed_lens", p.packed_lens, SFI_INT32, {&d.batch, &d.kv_heads}, kOutput);
}

void validate(const sfi_append_params& p) {
  Paging d;
  d.expect_cache(p.cache, p.scales, kOutput);
  d.expect_new_tokens(p.k, p.v);
  expect("counts", p.counts, SFI_INT32, {&d.batch}, kOptional);
  d.expect_key_norms(p.key_norms, kOutput | kOptional);
}

void validate(const sfi_sketch_params& p) {
  Paging d;
  d.expect_cache(p.cache, p.scales, kInput, false);
  d.expect_sketch(p.sketch, kOutput);
  expect_count("last", p.last, 1);
  expect_count("recent", p.recent, 0);
}

void validate(const sfi_scout_params& p) {
  Paging d;
  Dim n{"n"}, m{"m"};
  d.q_len.size = 1;
  d.expect_cache(p.cache, p.scales, kInput, false);
  d.expect_sketch(p.sketch, kInput);
  d.expect_queries(p.q, p.scale, 0, p.sink_logits);
  expect("recent_start", p.recent_start, SFI_INT32, {&d.batch});
  expect("rows", p.rows, SFI_BOOL, {&d.batch}, kOptional);
  expect("selected", p.selected, SFI_INT32, {&d.batch, &d.kv_heads, &m},
         p.keep_selected ? kInput : kOptional);
  expect("indices", p.indices, SFI_INT32, {&d.batch, &d.kv_heads, &n}, kOutput);
  require(!p.keep_selected || n.size >= m.size, "indices has ", n.size,
          " places, too few to keep the ", m.size, " of selected");
}

template <class Params>
Args<Params> validated(const Params* given) {
  const Args<Params> args{checked("params", given), {}};
  validate(args);
  return args;
}

template <class Params>
sfi_status query(const sfi_context* context, const Params* params, size_t* bytes) {
  return guarded([&] {
    require(bytes != nullptr, "bytes is NULL");
    *bytes = Backend(context).workspace_bytes(validated(params));
  });
}

template <class Params>
sfi_status run(const sfi_context* context, const Params* params) {
  return guarded([&] {
    const Backend backend(context);
    const Args<Params> args = validated(params);
    backend.require_workspace(backend.workspace_bytes(args));
    backend.check(args);
    backend.run(args);
  });
}

}  // namespace
}  // namespace sfi

sfi_status sfi_decode_workspace(const sfi_context* c, const sfi_decode_params* p, size_t* bytes) {
  return sfi::query(c, p, bytes);
}
sfi_status sfi_select_workspace(const sfi_context* c, const sfi_select_params* p, size_t* bytes) {
  return sfi::query(c, p, bytes);
}
sfi_status sfi_topk_workspace(const sfi_context* c, const sfi_topk_params* p, size_t* bytes) {
  return sfi::query(c, p, bytes);
}
sfi_status sfi_scout_workspace(const sfi_context* c, const sfi_scout_params* p, size_t* bytes) {
  return sfi::query(c, p, bytes);
}

sfi_status sfi_schedule(const sfi_context* c, const sfi_schedule_params* p) {
  return sfi::run(c, p);
}
sfi_status sfi_decode(const sfi_context* c, const sfi_decode_params* p) { return sfi::run(c, p); }
sfi_status sfi_select(const sfi_context* c, const sfi_select_params* p) { return sfi::run(c, p); }
sfi_status sfi_topk(const sfi_context* c, const sfi_topk_params* p) { return sfi::run(c, p); }
sfi_status sfi_pack(const sfi_context* c, const sfi_pack_params* p) { return sfi::run(c, p); }
sfi_status sfi_append(const sfi_context* c, const sfi_append_params* p) { return sfi::run(c, p); }
sfi_status sfi_sketch_keys(const sfi_context* c, const sfi_sketch_params* p) {
  return sfi::run(c, p);
}
sfi_status sfi_scout(const sfi_context* c, const sfi_scout_params* p) { return sfi::run(c, p); }
