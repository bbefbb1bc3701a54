// sfi_select. In a layer's step, its launches also fit and pack.
#include "cuda/cache/pack.h"
#include "cuda/launch.h"
#include "cuda/layer.h"
#include "cuda/select/selector.h"
#include "cuda/unread/fit.h"

namespace sfi::cuda {

struct SelectPrior {
  using Params = SelectParams;
  static constexpr const char* kName = "select_prior";
  static constexpr int kThreads = 256, kResident = 2;
  static constexpr size_t kSharedBytes = sizeof(double) * kThreads / kWarp;

  SFI_DEVICE static void run(const Params& p) {
    const Prior& prior = p.prior;
    const int head = hw::block() / prior.pieces, piece = hw::block() % prior.pieces;
    const int b = head / prior.heads, h = head % prior.heads;
    if (!row_enabled(p.rows, b)) return;
    const int32_t n = p.size(b);
    PriorSums sums{};
    const float* scores = p.scores_of(b, h);
    for (int32_t i = piece * kThreads + hw::thread(); i < n; i += prior.pieces * kThreads)
      prior.add(b, h, p.sink + i, n, hw::load(scores + i), prior.values_of(b, h), sums);
    prior.finish<kThreads>(b, h, piece, sums, hw::shared<double>());
  }
};

// The fit does not depend on the Selector. Its blocks take longer, so they come first.
struct FuseAndFit {
  struct Params : SelectParams {
    ValueFit::Params fit;
    int32_t fit_blocks;
  };
  static constexpr const char* kName = "fuse_and_fit";
  static constexpr int kThreads = Fusion::kThreads, kResident = 2;
  static_assert(kThreads == ValueFit::kThreads);

  SFI_DEVICE static void run(const Params& p) {
    if (hw::block() < p.fit_blocks) return ValueFit::run(p.fit, hw::block());
    Fusion::run(p, hw::block() - p.fit_blocks);
  }
};

struct ChooseAndPack {
  struct Params : SelectParams {
    PackParams pack;  // its tensors are absent if there is nothing to pack
  };
  static constexpr const char* kName = "choose_and_pack";
  static constexpr int kThreads = kTopkThreads, kResident = 1;
  // One block packs a list of up to this many tokens. Longer ones are worth a launch of their own.
  static constexpr int64_t kMostTokens = 1024 + 64;  // with room for the sink

  SFI_DEVICE static void run(const Params& p) {
    const int head = hw::block() / p.topk.pieces;
    const int b = head / p.prior.heads, h = head % p.prior.heads;
    if (!choose_tokens(p, b, h, hw::block() % p.topk.pieces) || !present(p.pack.k_packed)) return;
    hw::sync_block();  // the list is whole
    pack_entries(p.pack, b, h, hw::thread() / kRowLanes, kThreads / kRowLanes);
  }
};

Prior prior_of(const sfi_context& context, const Args<sfi_select_params>& params) {
  Arena arena(context);
  return {params, arena};
}

void select(const sfi_context& context, const Args<sfi_select_params>& params, bool has_prior,
            const Args<sfi_pack_params>* pack, const Args<FitParams>* fit) {
  const Scope scope(context, "sfi_cuda::select_tokens");
  Arena arena(context);
  const SelectParams p(context, Chip(context).multiprocessors, params, !has_prior, arena);
  const int64_t batch = p.scores.shape[0], heads = batch * p.prior.heads;
  if (!has_prior)
    launch<SelectPrior>(context, heads * p.prior.pieces, SelectPrior::kSharedBytes, p);

  const auto fit_blocks = static_cast<int32_t>(fit ? ValueFit::blocks(*fit) : 0);
  launch<FuseAndFit>(context, fit_blocks + batch * p.fusing_blocks,
                     std::max(Fusion::shared_bytes(p), fit ? sizeof(ValueFit::Storage) : 0),
                     {p, {fit ? *fit : Args<FitParams>{}, p.fault}, fit_blocks});

  const bool packs = pack && p.indices.shape[2] <= ChooseAndPack::kMostTokens;
  launch<ChooseAndPack>(context, heads * p.topk.pieces, sizeof(RankingStorage),
                        {p, {packs ? *pack : Args<sfi_pack_params>{}, p.fault}});
  if (pack && !packs) run(context, *pack);
}

void check(const sfi_select_params&) {}

size_t workspace_bytes(const sfi_context& context, const Args<sfi_select_params>& params) {
  Arena arena;
  SelectParams(context, Chip(context).multiprocessors, params, true, arena);
  return arena.bytes();
}

void run(const sfi_context& context, const Args<sfi_select_params>& params) {
  select(context, params, false, nullptr, nullptr);
}

}  // namespace sfi::cuda
