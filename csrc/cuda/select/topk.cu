// sfi_topk.
#include "cuda/launch.h"
#include "cuda/select/topk.h"

namespace sfi::cuda {

struct TopkParams : sfi_topk_params {
  int32_t* fault;
  int64_t lists;
  TopK topk;

  TopkParams(const sfi_context& context, const Args<sfi_topk_params>& params, Arena& arena)
      : sfi_topk_params(params),
        fault(context.fault),
        lists(scores.shape[0] * scores.shape[1]),
        topk(Chip(context).multiprocessors, Scratch(params.step, scores.shape[0], longest()),
             scores.shape[0], scores.shape[1], longest(), arena) {}

  int64_t longest() const { return ceil_div(scores.shape[2], block_size); }
};

struct TopkReset {
  using Params = TopkParams;
  static constexpr const char* kName = "topk_reset";
  static constexpr int kThreads = 128, kResident = 1;

  SFI_DEVICE static void run(const Params& p) {
    const int64_t list = int64_t{hw::block()} * kThreads + hw::thread();
    if (list < p.lists) p.topk.reset(list);
  }
};

struct TopkBlocks {
  using Params = TopkParams;
  static constexpr const char* kName = "topk_blocks";
  static constexpr int kThreads = kTopkThreads, kResident = 1;

  SFI_DEVICE static void run(const Params& p) {
    const auto heads = static_cast<int>(p.scores.shape[1]), k = static_cast<int>(p.blocks.shape[2]);
    const int h = hw::block() % heads;
    const Piece piece = p.topk.deal(hw::block() / heads, [&](int b) {
      const int32_t length = read<int32_t>(p.seq_lens, b);
      return within(length, p.scores.shape[2]) ? length / p.block_size : 0;
    });
    if (!piece.of) return;
    const int b = piece.b;
    int32_t length = read<int32_t>(p.seq_lens, b);
    if (!within(length, p.scores.shape[2])) report(p.fault, SFI_FAULT_LENGTH), length = 0;
    const ScoredBlocks all{at<float>(p.scores, b, h), 0, length, p.block_size};
    const int32_t count = lesser(k, all.size());
    int32_t* blocks = at<int32_t>(p.blocks, b, h);
    if (!p.topk.run(all, count, piece, h, blocks)) return;
    for (int64_t i = count + hw::thread(); i < k; i += kThreads) hw::store(blocks + i, -1);
  }
};

void check(const sfi_topk_params&) {}

size_t workspace_bytes(const sfi_context& context, const Args<sfi_topk_params>& params) {
  Arena arena;
  TopkParams(context, params, arena);
  return arena.bytes();
}

void run(const sfi_context& context, const Args<sfi_topk_params>& params) {
  const Scope scope(context, "sfi_cuda::topk_blocks");
  Arena arena(context);
  const TopkParams p(context, params, arena);
  if (p.topk.needs_reset())
    launch<TopkReset>(context, ceil_div(p.lists, TopkReset::kThreads), 0, p);
  launch<TopkBlocks>(context, p.scores.shape[1] * p.topk.places(), sizeof(RankingStorage), p);
}

}  // namespace sfi::cuda
