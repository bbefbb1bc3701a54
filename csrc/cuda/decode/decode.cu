// sfi_decode: the main loop, then the merge and the evidence.
#include <algorithm>

#include "cuda/decode/count.h"
#include "cuda/decode/evidence.h"
#include "cuda/decode/launcher.h"
#include "cuda/layer.h"

namespace sfi::cuda {

struct DecodeKernel {
  using Params = DecodeParams;
  static constexpr int kThreads = kFinishThreads, kResident = 3;
};

struct TotalHeads : DecodeKernel {
  static constexpr const char* kName = "total_heads";
  SFI_DEVICE static void run(const DecodeParams& p) {
    const Evidence evidence(p, hw::block());
    if (evidence.wanted()) evidence.total_heads();
  }
};

// The merge, the counting and the pooling do not depend on each other, and share a launch.
struct MergeAndPool {
  struct Params : DecodeParams {
    sfi_tensor selection;
    Prior prior;
  };
  static constexpr const char* kName = "merge_and_pool";
  static constexpr int kThreads = kFinishThreads, kResident = 2;

  SFI_DEVICE static void run(const Params& p) {
    const int i = hw::block(), merges = p.batch * p.heads * p.queries;
    if (i < merges)
      return merge(p, p.selection, i / p.queries / p.heads, i / p.queries % p.heads, i % p.queries);
    const int counts = counting_blocks(p);
    if (i < merges + counts) return count_head(p, (i - merges) / p.heads, (i - merges) % p.heads);
    const Evidence evidence(p, i - merges - counts);
    if (evidence.wanted()) evidence.pool(p.prior);
  }
};

struct Normalise : DecodeKernel {
  static constexpr const char* kName = "normalise";
  SFI_DEVICE static void run(const DecodeParams& p) {
    const Evidence evidence(p, hw::block());
    if (evidence.wanted()) evidence.normalise();
  }
};

namespace {

struct Setup {
  DecodeParams p{};
  AttendLauncher attend;
  int64_t blocks;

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
    blocks = int64_t{chip.multiprocessors} * attend.resident;

    const int64_t heads = int64_t{p.batch} * p.heads, units = heads * p.units_per_head;
    const int64_t listed = p.indices.shape[2] + p.k_packed.shape[1];
    require(static_cast<double>(units) * static_cast<double>(p.tokens + listed) < 0x1p34 * blocks,
            "q and block_table describe more work than one call can take");
    p.splits = arena.take<Split>(units);
    p.partial_sums = arena.take<Softmax>(2 * blocks * kUnitQueries);
    p.partial_out = arena.take<float>(2 * blocks * kUnitQueries * p.v_dim);
    if (!present(p.scores)) return;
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

size_t workspace_bytes(const sfi_context& context, const Args<sfi_decode_params>& params) {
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

void decode(const sfi_context& context, const Args<sfi_decode_params>& params,
            const sfi_tensor& selection, const Prior* prior) {
  Arena arena(context);
  const auto [p, attend, blocks] = Setup(context, params, arena);
  if (p.batch == 0) return;

  const Scope scope(context, range_name(p));
  const int64_t heads = int64_t{p.batch} * p.heads, pieces = heads * p.pieces;
  const size_t shared = std::max(sizeof(MergeStorage), Evidence::shared_bytes(p));
  attend.launch(context, blocks, attend.shared_bytes, p);
  if (p.q_len > 1) launch<TotalHeads>(context, pieces, shared, p);
  launch<MergeAndPool>(context, heads * p.queries + counting_blocks(p) + pieces, shared,
                       {p, selection, prior ? *prior : Prior{}});
  if (!prior) launch<Normalise>(context, pieces, 0, p);
}

void run(const sfi_context& context, const Args<sfi_decode_params>& params) {
  decode(context, params, {}, nullptr);
}

}  // namespace sfi::cuda
