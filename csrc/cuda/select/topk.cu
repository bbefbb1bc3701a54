// sfi_topk.
#include "common/backend.h"
#include "cuda/launch.h"
#include "cuda/select/topk.h"

namespace sfi::cuda {

struct TopkParams : sfi_topk_params {
  int32_t* fault;
  float* sums;  // [batch, heads, sums_stride]
  int64_t sums_stride;

  TopkParams(const sfi_context& context, const Args<sfi_topk_params>& params, Arena& arena)
      : sfi_topk_params(params), fault(context.fault) {
    sums_stride = block_size > 1 ? ceil_div(scores.shape[2], block_size) : 0;
    sums = arena.take<float>(scores.shape[0] * scores.shape[1] * sums_stride);
  }
};

struct TopkBlocks {
  using Params = TopkParams;
  static constexpr const char* kName = "topk_blocks";
  static constexpr int kThreads = kTopkThreads, kResident = 1;

  SFI_DEVICE static void run(const Params& p) {
    const auto heads = static_cast<int>(p.scores.shape[1]), k = static_cast<int>(p.blocks.shape[2]);
    const int b = hw::block() / heads, h = hw::block() % heads;
    int32_t length = read<int32_t>(p.seq_lens, b);
    if (!within(length, p.scores.shape[2])) report(p.fault, SFI_FAULT_LENGTH), length = 0;
    int32_t* blocks = at<int32_t>(p.blocks, b, h);
    const int32_t count = TopK::of_blocks(at<float>(p.scores, b, h), 0, length, p.block_size, k,
                                          blocks, p.sums + hw::block() * p.sums_stride);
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
  launch<TopkBlocks>(context, params.scores.shape[0] * params.scores.shape[1],
                     sizeof(TopK::Storage), TopkParams(context, params, arena));
}

}  // namespace sfi::cuda
