// sfi_pack and sfi_append.
#include <algorithm>

#include "cuda/cache/append.h"
#include "cuda/cache/pack.h"
#include "cuda/launch.h"

namespace sfi::cuda {

constexpr int kCopyThreads = 256, kBlockRows = kCopyThreads / kRowLanes;

struct Pack {
  using Params = PackParams;
  static constexpr const char* kName = "pack";
  static constexpr int kThreads = kCopyThreads, kResident = 3;
  // Few enough that a step without a slow row starts few blocks, and enough to fill a chip with
  // one.
  static constexpr int kBlocksPerHead = 32;

  SFI_DEVICE static void run(const Params& p) {
    const auto heads = static_cast<int>(p.indices.shape[1]);
    const int per_head = hw::blocks() / (static_cast<int>(p.cache.seq_lens.shape[0]) * heads);
    const int b = hw::block() / per_head / heads, h = hw::block() / per_head % heads;
    const int first = hw::block() % per_head * kBlockRows + hw::thread() / kRowLanes;
    if (row_enabled(p.rows, b)) pack_entries(p, b, h, first, per_head * kBlockRows);
  }
};

struct Append {
  using Params = AppendParams;
  static constexpr const char* kName = "append";
  static constexpr int kThreads = kCopyThreads, kResident = 4;

  SFI_DEVICE static void run(const Params& p) {
    const int64_t n = p.k.shape[1], heads = p.k.shape[2];
    const int64_t row = int64_t{hw::block()} * kBlockRows + hw::thread() / kRowLanes;
    const int64_t b = row / heads / n;
    append_token(p, b, row / heads % n, row % heads, b < p.k.shape[0]);
  }
};

void check(const sfi_pack_params& p) {
  require_aligned("k_cache", p.cache.k);
  require_aligned("v_cache", p.cache.v);
  require_aligned("k_packed", p.k_packed);
  require_aligned("v_packed", p.v_packed);
}

size_t workspace_bytes(const sfi_context&, const Args<sfi_pack_params>&) { return 0; }

void run(const sfi_context& context, const Args<sfi_pack_params>& p) {
  const Scope scope(context, "sfi_cuda::pack_tokens");
  const int64_t per_head =
      std::min<int64_t>(p.indices.shape[2] / kBlockRows + 1, Pack::kBlocksPerHead);
  launch<Pack>(context, p.cache.seq_lens.shape[0] * p.indices.shape[1] * per_head, 0,
               {p, context.fault});
}

void check(const sfi_append_params& p) {
  require_aligned("k", p.k);
  require_aligned("v", p.v);
  require_aligned("k_cache", p.cache.k);
  require_aligned("v_cache", p.cache.v);
}

size_t workspace_bytes(const sfi_context&, const Args<sfi_append_params>&) { return 0; }

void run(const sfi_context& context, const Args<sfi_append_params>& p) {
  const Scope scope(context, "sfi_cuda::append_tokens");
  const int64_t rows = p.k.shape[0] * p.k.shape[1] * p.k.shape[2];
  launch<Append>(context, ceil_div(rows, kBlockRows), 0, {p, context.fault});
}

}  // namespace sfi::cuda
