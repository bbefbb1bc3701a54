// sfi_decode: the main loop, and the evidence.
#include <algorithm>

#include "cuda/decode/count.h"
#include "cuda/decode/launcher.h"
#include "cuda/layer.h"

namespace sfi::cuda {

// A block for each piece of each head.
template <class Pass>
struct EvidenceKernel {
  using Params = Evidence::Params;
  static constexpr int kThreads = Evidence::kThreads, kResident = 1;

  SFI_DEVICE static void run(const Params& p) {
    const int head = hw::block() / p.pieces, b = head / p.heads;
    if (row_enabled(p.rows, b)) Pass::on(Evidence(p, b, head % p.heads, hw::block() % p.pieces));
  }
};

struct TotalHeads : EvidenceKernel<TotalHeads> {
  static constexpr const char* kName = "total_heads";
  SFI_DEVICE static void on(const Evidence& evidence) { evidence.total_heads(); }
};

struct Pool : EvidenceKernel<Pool> {
  static constexpr const char* kName = "pool";
  SFI_DEVICE static void on(const Evidence& evidence) { evidence.pool(Prior{}); }
};

struct Normalise : EvidenceKernel<Normalise> {
  static constexpr const char* kName = "normalise";
  SFI_DEVICE static void on(const Evidence& evidence) { evidence.normalise(); }
};

namespace {

template <class Pass>
void launch_pass(const sfi_context& context, const Evidence::Params& p) {
  launch<Pass>(context, int64_t{p.batch} * p.heads * p.pieces, Evidence::shared_bytes(p), p);
}

struct Setup {
  DecodeParams p{};
  AttendLauncher attend;

  Setup(const sfi_context& context, const Args<sfi_decode_params>& params, Arena& arena) {
    static_cast<Args<sfi_decode_params>&>(p) = params;
    const auto extent = [](const sfi_tensor& t, int i) { return static_cast<int32_t>(t.shape[i]); };
    p.batch = extent(p.q, 0), p.q_len = extent(p.q, 1), p.head_dim = extent(p.q, 3);
    p.v_dim = extent(p.out, 3);
    p.heads = extent(p.cache.k, 2), p.group = extent(p.q, 2) / p.heads;
    require(p.group <= 512, "q has ", p.group, " heads for each KV head, but CUDA takes 512");
    p.queries = p.group * p.q_len;
    p.units_per_head = static_cast<int32_t>(ceil_div(p.queries, kUnitQueries));
    p.tokens = extent(p.cache.block_table, 1) * extent(p.cache.k, 1);
    p.inner_scale = p.softcap > 0 ? p.scale / p.softcap : p.scale;
    p.fault = context.fault;

    const Chip chip(context);
    const bool half = p.q.dtype == SFI_FLOAT16;
    const int32_t widest = std::max(p.head_dim, p.v_dim);
    attend = is_fp8(p.cache)            ? attend_fp8(widest, !present(p.cache.v), chip)
             : p.q.dtype == SFI_FLOAT32 ? attend_plainly(SFI_FLOAT32, chip)
             : !present(p.cache.v)      ? attend_mla(p, chip)
                                        : (half ? attend_fp16 : attend_bf16)(widest, chip);
    const int64_t blocks = p.blocks = chip.multiprocessors * attend.resident;

    const int64_t heads = int64_t{p.batch} * p.heads, units = heads * p.units_per_head;
    const int64_t listed = p.indices.shape[2] + p.k_packed.shape[1];
    require(static_cast<double>(units) * static_cast<double>(p.tokens + listed) < 0x1p34 * blocks,
            "q and block_table describe more work than one call can take");
    p.partial_sums = arena.take<Softmax>(2 * blocks * kUnitQueries);
    p.partial_out = arena.take<float>(2 * blocks * kUnitQueries * p.v_dim);
    // Without `slow`, no row of a sparse call reads all its tokens.
    if (!present(p.scores) || (present(p.recent_start) && !present(p.slow))) return;
    p.splits = arena.take<Split>(units);
    p.scratch = Scratch(p.step, p.batch, std::max(p.tokens, 1));
    p.pieces = p.scratch.pieces(heads, pieces_of_head(p.tokens));
    p.logits = arena.take<float>(p.scratch.size(int64_t{p.heads} * p.queries));
    p.candidate_sums = arena.take<Softmax>((units + blocks) * kDecodeWarps * kUnitQueries);
    p.head_totals = arena.take<float>(heads * p.group * p.pieces);
    p.totals = arena.take<float>(heads * p.pieces);
  }
};

const char* range_name(const sfi_decode_params& p) {
  if (present(p.slow)) return "sfi_cuda::mixed_decode";
  if (present(p.recent_start)) return "sfi_cuda::sparse_decode";
  return present(p.scores) ? "sfi_cuda::scored_decode" : "sfi_cuda::dense_decode";
}

}  // namespace

size_t decode_bytes(const sfi_context& context, const Args<sfi_decode_params>& params) {
  Arena arena;
  Setup(context, params, arena);
  return arena.bytes();
}

void check(const sfi_decode_params& params) {
  require_aligned("q", params.q);
  require_aligned("out", params.out);
  require_aligned("k_cache", params.cache.k);
  require_aligned("v_cache", params.cache.v);
  require_aligned("k_packed", params.k_packed);
  require_aligned("v_packed", params.v_packed);
}

Evidence::Params decode(const sfi_context& context, const Args<sfi_decode_params>& params,
                        const EstimateParams* estimate, Tickets tickets) {
  Arena arena(context);
  auto [p, attend] = Setup(context, params, arena);
  p.tickets = tickets;
  if (estimate) p.value_fit = estimate->value_fit, p.selection = estimate->selection;
  const Scope scope(context, range_name(p));
  attend.launch(context, p.batch ? p.blocks + counting_blocks(p) : 0, attend.shared_bytes, p);
  const Evidence::Params evidence{p, p.cache.seq_lens, p.scores, p.slow, p.sink, p.recent, p.alpha};
  if (p.q_len > 1) launch_pass<TotalHeads>(context, evidence);
  return evidence;
}

void write_scores(const sfi_context& context, const Evidence::Params& evidence) {
  const Scope scope(context, "sfi_cuda::write_scores");
  launch_pass<Pool>(context, evidence);
  launch_pass<Normalise>(context, evidence);
}

}  // namespace sfi::cuda
