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

void validate(const sfi_key_norms_params& p) {
  Paging d;
  require(!is_fp8(p.cache), "k_cache is fp8, whose norms only sfi_append can write");
  d.expect_cache(p.cache, {}, kInput, false);
  d.expect_key_norms(p.key_norms, kOutput);
  expect_count("last", p.last, 1);
}

// Unlike a decode step's, these pages may have any number of channels.
void validate_earlier_tokens(const sfi_prefill_params& p, Paging& d) {
  const sfi_cache& cache = p.cache;
  const int32_t dtype = present(p.scales) ? SFI_FLOAT8_E4M3 : p.q.dtype;
  Dim k_dim{"channels"}, v_dim{"channels"}, scales{"scales_per_token", present(cache.v) ? 2 : 1};
  expect("k_cache", cache.k, dtype, {&d.pages, &d.page_size, &d.kv_heads, &k_dim});
  expect("v_cache", values_of(cache.k, cache.v), dtype,
         {&d.pages, &d.page_size, &d.kv_heads, &v_dim});
  require(k_dim.size >= d.head_dim.size && v_dim.size >= d.v_head_dim.size,
          "k_cache and v_cache must have at least the channels of k and v");
  expect("scales", p.scales, SFI_FLOAT32, {&d.pages, &d.page_size, &d.kv_heads, &scales},
         kOptional);
  d.expect_table(cache.block_table, cache.seq_lens);
}

void validate(const sfi_prefill_params& p) {
  Paging d;
  Dim n{"n"}, m{"m"};
  require(present(p.q), "q is missing");
  expect_floating("q", p.q.dtype);
  expect("q", p.q, p.q.dtype, {&d.batch, &n, &d.q_heads, &d.head_dim});
  expect("k", p.k, p.q.dtype, {&d.batch, &m, &d.kv_heads, &d.head_dim});
  expect("v", p.v, p.q.dtype, {&d.batch, &m, &d.kv_heads, &d.v_head_dim});
  require(d.kv_heads.size > 0 && d.q_heads.size % d.kv_heads.size == 0, "k has ", d.kv_heads.size,
          " heads, which must divide the ", d.q_heads.size, " of q");
  expect_count("q's head_dim", d.head_dim.size, 1, 1 << 16);
  expect_count("v's head_dim", d.v_head_dim.size, 1, 1 << 16);
  expect_count("q's n * q_heads", n.size * d.q_heads.size, 0);
  expect_count("k's m", m.size, 0);
  expect("out", p.out, p.q.dtype, {&d.batch, &n, &d.q_heads, &d.v_head_dim}, kOutput);
  expect("seen", p.seen, SFI_INT32, {&n});
  expect("sink_logits", p.sink_logits, SFI_FLOAT32, {&d.q_heads}, kOptional);
  expect_logits(p.scale, p.softcap);
  const sfi_cache& cache = p.cache;
  if (present(cache.k) || present(cache.v) || present(cache.block_table) ||
      present(cache.seq_lens) || present(p.scales))
    validate_earlier_tokens(p, d);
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

template <class Device = Backend, class Params>
sfi_status query(const sfi_context* context, const Params* params, size_t* bytes) {
  return guarded([&] {
    require(bytes != nullptr, "bytes is NULL");
    *bytes = Device(context).workspace_bytes(validated(params));
  });
}

template <class Device = Backend, class Params>
sfi_status run(const sfi_context* context, const Params* params) {
  return guarded([&] {
    const Device backend(context);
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
sfi_status sfi_prefill_workspace(const sfi_context* c, const sfi_prefill_params* p, size_t* bytes) {
  return sfi::query<sfi::CpuBackend>(c, p, bytes);
}

sfi_status sfi_prefill(const sfi_context* c, const sfi_prefill_params* p) {
  return sfi::run<sfi::CpuBackend>(c, p);
}
sfi_status sfi_key_norms(const sfi_context* c, const sfi_key_norms_params* p) {
  return sfi::run<sfi::CpuBackend>(c, p);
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
