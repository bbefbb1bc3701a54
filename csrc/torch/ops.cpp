// torch.ops.sfi_cuda.*. Every op writes into its caller's tensors; sfi_cuda/ops.py allocates them.
#include <torch/csrc/stable/library.h>

#include "torch/call.h"

namespace sfi::binding {
namespace {

// Every decode op starts with the same arguments.
#define SFI_DECODE_SCHEMA                                                            \
  "Tensor q, Tensor k_cache, Tensor? v_cache, Tensor block_table, Tensor seq_lens, " \
  "Tensor(a!) out, Tensor(b!) lse, float scale, float softcap, Tensor? sink_logits"

using DecodeCall = Call<sfi_decode_params>;

// Binds those, and leaves the op's own to `Bind`.
template <auto Bind>
struct Decode;

template <class... Own, void (*Bind)(DecodeCall&, const Own&...)>
struct Decode<Bind> {
  static void op(Tensor q, Tensor k_cache, OptionalTensor v_cache, Tensor block_table,
                 Tensor seq_lens, Tensor out, Tensor lse, double scale, double softcap,
                 OptionalTensor sink_logits, Own... own, OptionalTensor fault) {
    DecodeCall call(fault);
    auto& p = call.params;
    p.q = call.view("q", q);
    p.cache = call.cache(k_cache, v_cache, block_table, seq_lens);
    p.out = call.view("out", out);
    p.lse = call.view("lse", lse);
    p.scale = static_cast<float>(scale);
    p.softcap = static_cast<float>(softcap);
    p.sink_logits = call.view("sink_logits", sink_logits);
    Bind(call, own...);
    call.run(sfi_decode, sfi_decode_workspace);
  }
};

void dense(DecodeCall&) {}

void scored(DecodeCall& call, const OptionalTensor& scores, const int64_t& sink,
            const int64_t& recent, const double& alpha) {
  call.params.scores = call.view("scores", scores);
  call.params.sink = narrow("sink", sink);
  call.params.recent = narrow("recent", recent);
  call.params.alpha = static_cast<float>(alpha);
}

void sparse(DecodeCall& call, const Tensor& recent_start, const OptionalTensor& indices,
            const OptionalTensor& k_packed, const OptionalTensor& v_packed,
            const OptionalTensor& packed_lens) {
  call.params.recent_start = call.view("recent_start", recent_start);
  call.params.indices = call.view("indices", indices);
  call.params.k_packed = call.view("k_packed", k_packed);
  call.params.v_packed = call.view("v_packed", v_packed);
  call.params.packed_lens = call.view("packed_lens", packed_lens);
}

void mixed(DecodeCall& call, const Tensor& slow, const Tensor& recent_start,
           const OptionalTensor& indices, const OptionalTensor& k_packed,
           const OptionalTensor& v_packed, const OptionalTensor& packed_lens,
           const OptionalTensor& scores, const int64_t& sink, const int64_t& recent,
           const double& alpha) {
  call.params.slow = call.view("slow", slow);
  sparse(call, recent_start, indices, k_packed, v_packed, packed_lens);
  scored(call, scores, sink, recent, alpha);
}

void schedule_step(Tensor seq_lens, Tensor fast_left, OptionalTensor tokens,
                   OptionalTensor boundaries, OptionalTensor counts, Tensor slow, Tensor fast,
                   Tensor recent_start, Tensor next_fast_left, int64_t sink, int64_t recent,
                   int64_t budget, int64_t min_fast_steps, int64_t max_fast_steps) {
  const OptionalTensor no_fault;
  Call<sfi_schedule_params> call(no_fault);
  auto& p = call.params;
  p.seq_lens = call.view("seq_lens", seq_lens);
  p.fast_left = call.view("fast_left", fast_left);
  p.tokens = call.view("tokens", tokens);
  p.boundaries = call.view("boundaries", boundaries);
  p.counts = call.view("counts", counts);
  p.slow = call.view("slow", slow);
  p.fast = call.view("fast", fast);
  p.recent_start = call.view("recent_start", recent_start);
  p.next_fast_left = call.view("next_fast_left", next_fast_left);
  p.sink = narrow("sink", sink);
  p.recent = narrow("recent", recent);
  p.budget = narrow("budget", budget);
  p.min_fast_steps = narrow("min_fast_steps", min_fast_steps);
  p.max_fast_steps = narrow("max_fast_steps", max_fast_steps);
  call.run(sfi_schedule);
}

void select_tokens(Tensor scores, Tensor key_norms, Tensor block_table, Tensor seq_lens,
                   OptionalTensor rows, Tensor indices, OptionalTensor counts, int64_t sink,
                   int64_t recent, int64_t budget, int64_t block_size, int64_t radius, double gamma,
                   double beta, double power, double eta, double lambda_clip, double alpha_soft,
                   double alpha_cross, double temperature, double eps, OptionalTensor fault) {
  Call<sfi_select_params> call(fault);
  auto& p = call.params;
  p.scores = call.view("scores", scores);
  p.key_norms = call.view("key_norms", key_norms);
  p.block_table = call.view("block_table", block_table);
  p.seq_lens = call.view("seq_lens", seq_lens);
  p.rows = call.view("rows", rows);
  p.indices = call.view("indices", indices);
  p.counts = call.view("counts", counts);
  p.sink = narrow("sink", sink);
  p.recent = narrow("recent", recent);
  p.budget = narrow("budget", budget);
  p.block_size = narrow("block_size", block_size);
  p.radius = narrow("radius", radius);
  p.gamma = static_cast<float>(gamma);
  p.beta = static_cast<float>(beta);
  p.power = static_cast<float>(power);
  p.eta = static_cast<float>(eta);
  p.lambda_clip = static_cast<float>(lambda_clip);
  p.alpha_soft = static_cast<float>(alpha_soft);
  p.alpha_cross = static_cast<float>(alpha_cross);
  p.temperature = static_cast<float>(temperature);
  p.eps = static_cast<float>(eps);
  call.run(sfi_select, sfi_select_workspace);
}

void topk_blocks(Tensor scores, Tensor seq_lens, Tensor blocks, int64_t block_size,
                 OptionalTensor fault) {
  Call<sfi_topk_params> call(fault);
  auto& p = call.params;
  p.scores = call.view("scores", scores);
  p.seq_lens = call.view("seq_lens", seq_lens);
  p.blocks = call.view("blocks", blocks);
  p.block_size = narrow("block_size", block_size);
  call.run(sfi_topk, sfi_topk_workspace);
}

void pack_tokens(Tensor k_cache, OptionalTensor v_cache, Tensor block_table, Tensor seq_lens,
                 Tensor indices, OptionalTensor rows, Tensor k_packed, OptionalTensor v_packed,
                 Tensor packed_lens, OptionalTensor fault) {
  Call<sfi_pack_params> call(fault);
  auto& p = call.params;
  p.cache = call.cache(k_cache, v_cache, block_table, seq_lens);
  p.indices = call.view("indices", indices);
  p.rows = call.view("rows", rows);
  p.k_packed = call.view("k_packed", k_packed);
  p.v_packed = call.view("v_packed", v_packed);
  p.packed_lens = call.view("packed_lens", packed_lens);
  call.run(sfi_pack);
}

void append_tokens(Tensor k, OptionalTensor v, Tensor k_cache, OptionalTensor v_cache,
                   Tensor block_table, Tensor seq_lens, OptionalTensor counts,
                   OptionalTensor key_norms, OptionalTensor fault) {
  Call<sfi_append_params> call(fault);
  auto& p = call.params;
  p.k = call.view("k", k);
  p.v = call.view("v", v);
  p.cache = call.cache(k_cache, v_cache, block_table, seq_lens);
  p.counts = call.view("counts", counts);
  p.key_norms = call.view("key_norms", key_norms);
  call.run(sfi_append);
}

void sketch_tokens(Tensor k_cache, Tensor block_table, Tensor seq_lens, Tensor sketch,
                   Tensor sketch_table, int64_t last, int64_t recent, OptionalTensor fault) {
  Call<sfi_sketch_params> call(fault);
  auto& p = call.params;
  p.cache = call.cache(k_cache, std::nullopt, block_table, seq_lens);
  p.sketch = {call.view("sketch", sketch), call.view("sketch_table", sketch_table)};
  p.last = narrow("last", last);
  p.recent = narrow("recent", recent);
  call.run(sfi_sketch_keys);
}

void scout_tokens(Tensor q, Tensor k_cache, Tensor block_table, Tensor seq_lens, Tensor sketch,
                  Tensor sketch_table, Tensor recent_start, double scale,
                  OptionalTensor sink_logits, OptionalTensor rows, OptionalTensor selected,
                  bool keep_selected, Tensor indices, OptionalTensor fault) {
  Call<sfi_scout_params> call(fault);
  auto& p = call.params;
  p.q = call.view("q", q);
  p.cache = call.cache(k_cache, std::nullopt, block_table, seq_lens);
  p.sketch = {call.view("sketch", sketch), call.view("sketch_table", sketch_table)};
  p.recent_start = call.view("recent_start", recent_start);
  p.scale = static_cast<float>(scale);
  p.sink_logits = call.view("sink_logits", sink_logits);
  p.rows = call.view("rows", rows);
  p.selected = call.view("selected", selected);
  p.keep_selected = keep_selected;
  p.indices = call.view("indices", indices);
  call.run(sfi_scout, sfi_scout_workspace);
}

}  // namespace

#define SFI_SCORED_SCHEMA "Tensor(c!)? scores, int sink, int recent, float alpha"
#define SFI_SPARSE_SCHEMA \
  "Tensor recent_start, Tensor? indices, Tensor? k_packed, Tensor? v_packed, Tensor? packed_lens"

#define SFI_END ", Tensor(z!)? fault) -> ()"

// The indirection lets the name be a macro: the tests build this file again for their emulator.
#define SFI_LIBRARY(name, m) STABLE_TORCH_LIBRARY(name, m)

SFI_LIBRARY(SFI_OPS_NAMESPACE, m) {
  m.def(
      "schedule_step(Tensor seq_lens, Tensor fast_left, Tensor? tokens, Tensor? boundaries, "
      "Tensor? counts, Tensor(a!) slow, Tensor(b!) fast, Tensor(c!) recent_start, "
      "Tensor(d!) next_fast_left, int sink, int recent, int budget, int min_fast_steps, "
      "int max_fast_steps) -> ()");
  m.def("dense_decode(" SFI_DECODE_SCHEMA SFI_END);
  m.def("scored_decode(" SFI_DECODE_SCHEMA ", " SFI_SCORED_SCHEMA SFI_END);
  m.def("sparse_decode(" SFI_DECODE_SCHEMA ", " SFI_SPARSE_SCHEMA SFI_END);
  m.def("mixed_decode(" SFI_DECODE_SCHEMA ", Tensor slow, " SFI_SPARSE_SCHEMA
        ", " SFI_SCORED_SCHEMA SFI_END);
  m.def(
      "select_tokens(Tensor scores, Tensor key_norms, Tensor block_table, Tensor seq_lens, "
      "Tensor? rows, Tensor(a!) indices, Tensor(b!)? counts, int sink, int recent, int budget, "
      "int block_size, int radius, float gamma, float beta, float power, float eta, "
      "float lambda_clip, float alpha_soft, float alpha_cross, float temperature, float "
      "eps" SFI_END);
  m.def("topk_blocks(Tensor scores, Tensor seq_lens, Tensor(a!) blocks, int block_size" SFI_END);
  m.def(
      "pack_tokens(Tensor k_cache, Tensor? v_cache, Tensor block_table, Tensor seq_lens, "
      "Tensor indices, Tensor? rows, Tensor(a!) k_packed, Tensor(b!)? v_packed, "
      "Tensor(c!) packed_lens" SFI_END);
  m.def(
      "append_tokens(Tensor k, Tensor? v, Tensor(a!) k_cache, Tensor(b!)? v_cache, "
      "Tensor block_table, Tensor seq_lens, Tensor? counts, Tensor(c!)? key_norms" SFI_END);
  m.def(
      "sketch_tokens(Tensor k_cache, Tensor block_table, Tensor seq_lens, Tensor(a!) sketch, "
      "Tensor sketch_table, int last, int recent" SFI_END);
  m.def(
      "scout_tokens(Tensor q, Tensor k_cache, Tensor block_table, Tensor seq_lens, Tensor sketch, "
      "Tensor sketch_table, Tensor recent_start, float scale, Tensor? sink_logits, Tensor? rows, "
      "Tensor? selected, bool keep_selected, Tensor(a!) indices" SFI_END);
}

// One registration serves every device, so that a wrong one gets an error that names the argument.
STABLE_TORCH_LIBRARY_IMPL(SFI_OPS_NAMESPACE, CompositeExplicitAutograd, m) {
  m.impl("schedule_step", TORCH_BOX(&schedule_step));
  m.impl("dense_decode", TORCH_BOX(&Decode<dense>::op));
  m.impl("scored_decode", TORCH_BOX(&Decode<scored>::op));
  m.impl("sparse_decode", TORCH_BOX(&Decode<sparse>::op));
  m.impl("mixed_decode", TORCH_BOX(&Decode<mixed>::op));
  m.impl("select_tokens", TORCH_BOX(&select_tokens));
  m.impl("topk_blocks", TORCH_BOX(&topk_blocks));
  m.impl("pack_tokens", TORCH_BOX(&pack_tokens));
  m.impl("append_tokens", TORCH_BOX(&append_tokens));
  m.impl("sketch_tokens", TORCH_BOX(&sketch_tokens));
  m.impl("scout_tokens", TORCH_BOX(&scout_tokens));
}

}  // namespace sfi::binding
