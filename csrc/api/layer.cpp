#include "api/layer.h"

#include "api/aliasing.h"
#include "api/entry.h"
#include "api/expect.h"

namespace sfi {
namespace {

void validate_schedule(const LayerStep& s, Paging& d) {
  const sfi_config& c = s.settings;
  const sfi_layer& layer = s.buffers;
  require(c.budget > 0, "the plan has a schedule, but budget is 0, which is dense mode");
  expect("slow", s.rows.slow, SFI_BOOL, {&d.batch});
  expect("fast", s.rows.fast, SFI_BOOL, {&d.batch});
  expect("recent_start", s.rows.recent_start, SFI_INT32, {&d.batch});
  if (present(s.rows.scratch_starts)) {
    expect("scratch_starts", s.rows.scratch_starts, SFI_INT32, {&d.batch});
    require(s.rows.scratch_tokens > 0 && s.rows.scratch_tokens % SFI_SKETCH_TOKENS == 0,
            "scratch_tokens is ", s.rows.scratch_tokens, ", but must be a positive multiple of ",
            SFI_SKETCH_TOKENS);
    require(!present(s.scores), "scratch_starts and scores are both given");
  }

  const int flags = s.refreshes ? kOutput : kInput;
  Dim slots{"slots"}, length{"sink + budget - scouted", selection_length(c)};
  expect("selection", layer.selection, SFI_INT32, {&slots, &d.kv_heads, &length}, flags);
  expect("selection_lens", layer.selection_lens, SFI_INT32, {&slots, &d.kv_heads}, flags);
  if (c.pack)
    d.expect_packed(layer.k_packed, layer.v_packed, layer.packed_scales, slots, length, flags);
  if (estimates_unread(c)) {
    Dim rows{"rows", fit_rows(d.head_dim.size, d.mla)};
    Dim width{"head_dim", std::max(d.head_dim.size, d.v_head_dim.size)};
    const int32_t dtype = layer.value_fit.dtype == SFI_BFLOAT16 ? SFI_BFLOAT16 : SFI_FLOAT32;
    expect("value_fit", layer.value_fit, dtype, {&slots, &d.kv_heads, &rows, &width}, flags);
  }
  require(present(s.rows.slots) || slots.size >= d.batch.size, "selection has ", slots.size,
          " slots, but the step has ", d.batch.size, " rows");
}

void validate_queries(const LayerStep& s, Paging& d) {
  d.expect_queries(s.q, s.scale, s.softcap, s.sink_logits);
  require(s.scale != 0, "scale is 0: it has no default, and is usually 1 / sqrt(head_dim)");
  if (s.attends) d.expect_out(s.out);
  expect("lse", s.lse, SFI_FLOAT32, {&d.batch, &d.q_heads, &d.q_len}, kOutput | kOptional);
  if (!s.is_scheduled()) return;
  d.expect_window_holds_queries(s.settings.recent);
  require(!s.attends || !s.settings.scouted || d.q_len.size == 1, "q has a q_len of ", d.q_len.size,
          ", but the scout takes one query token");
}

void validate_exact_keys(const LayerStep& s, Paging& d) {
  const sfi_tensor& keys = s.buffers.exact_keys;
  require(is_fp8(s.cache()), "exact_keys is given, but only an fp8 cache has them");
  Dim slots{"slots"}, ring{"SFI_EXACT_KEYS", SFI_EXACT_KEYS};
  d.take_dtype("exact_keys", keys);
  expect("exact_keys", keys, d.dtype, {&slots, &ring, &d.kv_heads, &d.head_dim},
         s.stores ? kOutput : kInput);
  require(present(s.rows.slots) || slots.size >= d.batch.size, "exact_keys has ", slots.size,
          " slots, but the step has ", d.batch.size, " rows");
}

// A tensor that the phases ignore would be an output that is silently left unwritten.
void refuse_unused_outputs(const LayerStep& s) {
  const auto refuse_unless = [](bool is_used, const char* name, const sfi_tensor& t,
                                const char* need) {
    require(is_used || !present(t), name, " is given, but only a step ", need, " uses it");
  };
  const bool scouts = s.attends && s.is_scheduled() && s.settings.scouted;
  refuse_unless(s.attends, "out", s.out, "that attends");
  refuse_unless(s.attends, "lse", s.lse, "that attends");
  refuse_unless(scouts, "picks", s.picks, "that attends with a schedule and a scout");
  refuse_unless(s.is_scheduled(), "scores", s.scores, "with a schedule that attends or refreshes");
}

void drop_unused_inputs(LayerStep& s) {
  sfi_layer& layer = s.buffers;
  if (!s.stores) s.k = s.v = {};
  if (!s.attends && !s.refreshes) s.rows.slow = s.rows.fast = s.rows.recent_start = {};
  if (!s.is_scheduled()) s.refreshes = false, layer.selection = layer.selection_lens = {};
  if (!s.is_scheduled()) s.rows.scratch_starts = {};
  if (!s.is_scheduled() && !present(layer.exact_keys)) s.rows.slots = {};
  if (!s.is_scheduled() || !s.settings.pack)
    layer.k_packed = layer.v_packed = layer.packed_scales = {};
  if (!s.is_scheduled() || !estimates_unread(s.settings)) layer.value_fit = {};
  if (!s.settings.budget || !s.settings.scouted) layer.sketch = {};
  if (!present(layer.sketch)) s.rows.sketch_table = {};
  if (!s.attends && !s.refreshes) s.q = {};
  if (!present(s.q)) s.sink_logits = {};
}

}  // namespace

void validate(const sfi_config& c) {
  expect_count("budget", c.budget, 0);
  if (c.budget == 0) return;
  expect_count("sink", c.sink, 0);
  expect_count("recent", c.recent, 1);
  expect_count("scouted", c.scouted, 0, c.budget);
  expect_count("sink + budget", int64_t{c.sink} + c.budget, 0);
  expect_selector(c, c.budget);
  require(c.scouted % c.block_size == 0, "scouted is ", c.scouted,
          ", which is no multiple of block_size, ", c.block_size);
  expect_range("alpha", c.alpha, 0.1f, 1);
}

LayerStep validated(const sfi_layer_step_params* given) {
  const sfi_layer_step_params p = checked("params", given);
  require(p.phases > 0 && p.phases <= SFI_ALL_PHASES, "phases is ", p.phases,
          ", but must be a union of SFI_STORE, SFI_ATTEND and SFI_REFRESH");
  const auto has = [&](sfi_phase phase) { return (p.phases & phase) != 0; };
  LayerStep s{p,
              checked("config", p.config),
              checked("plan", p.plan),
              checked("layer", p.layer),
              has(SFI_STORE),
              has(SFI_ATTEND),
              has(SFI_REFRESH)};
  validate(s.settings);
  require(s.is_scheduled() || !(present(s.rows.fast) || present(s.rows.recent_start)),
          "slow is missing");
  drop_unused_inputs(s);
  refuse_unused_outputs(s);

  Paging d;
  const int flags = s.stores ? kOutput : kInput;
  d.expect_cache(s.cache(), s.buffers.scales, flags);
  d.expect_key_norms(s.buffers.key_norms, flags | (s.settings.budget ? 0 : kOptional));
  if (present(s.buffers.sketch) || (s.is_scheduled() && s.settings.scouted)) {
    if (!present(s.rows.sketch_table) && d.page_size.size == SFI_SKETCH_TOKENS)
      s.rows.sketch_table = s.rows.block_table;
    d.expect_sketch(s.sketch(), flags, s.settings.fine_sketch != 0);
  }
  Dim counters{"SFI_COUNTERS", SFI_COUNTERS};
  expect("counts", s.rows.counts, SFI_INT32, {&d.batch}, kOptional);
  expect("counters", s.rows.counters, SFI_INT64, {&counters}, kOutput | kOptional);
  expect("slots", s.rows.slots, SFI_INT32, {&d.batch}, kOptional);
  if (s.is_scheduled()) validate_schedule(s, d);
  if (s.stores) d.expect_new_tokens(s.k, s.v);

  require(!s.refreshes || present(s.q) || present(s.scores),
          "q is missing, and so is scores: a refresh needs one of them");
  if (s.attends || present(s.q)) validate_queries(s, d);
  if (present(s.buffers.exact_keys)) validate_exact_keys(s, d);
  expect("scores", s.scores, SFI_FLOAT32, {&d.batch, &d.kv_heads, &d.tokens},
         kOptional | (present(s.q) ? kOutput : kInput));
  Dim picks{"m", present(s.picks) ? picks_length(s.settings) : 0};
  expect("picks", s.picks, SFI_INT32, {&d.batch, &d.kv_heads, &picks}, kOutput | kOptional);
  return s;
}

void require_no_aliasing(const LayerStep& s, const sfi_tensor& workspace) {
  const sfi_layer& layer = s.buffers;
  require_disjoint({
      {"out", s.out, true, &s.q},
      {"lse", s.lse, true},
      {"picks", s.picks, true},
      {"scores", s.scores, present(s.q)},
      {"counters", s.rows.counters, true},
      {"the workspace", workspace, true},
      {"k_cache", layer.k, s.stores},
      {"v_cache", layer.v, s.stores},
      {"scales", layer.scales, s.stores},
      {"exact_keys", layer.exact_keys, s.stores},
      {"key_norms", layer.key_norms, s.stores},
      {"sketch", layer.sketch, s.stores},
      {"selection", layer.selection, s.refreshes},
      {"selection_lens", layer.selection_lens, s.refreshes},
      {"k_packed", layer.k_packed, s.refreshes},
      {"v_packed", layer.v_packed, s.refreshes},
      {"packed_scales", layer.packed_scales, s.refreshes},
      {"value_fit", layer.value_fit, s.refreshes},
      {"q", s.q, false},
      {"k", s.k, false},
      {"v", s.v, false},
      {"sink_logits", s.sink_logits, false},
      {"block_table", s.rows.block_table, false},
      {"seq_lens", s.rows.seq_lens, false},
      {"counts", s.rows.counts, false},
      {"sketch_table", s.rows.sketch_table, false},
      {"slots", s.rows.slots, false},
      {"scratch_starts", s.rows.scratch_starts, false},
      {"slow", s.rows.slow, false},
      {"fast", s.rows.fast, false},
      {"recent_start", s.rows.recent_start, false},
  });
}

}  // namespace sfi
