// sfi_pack and sfi_append.
#include "cuda/cache/append.h"
#include "cuda/cache/pack.h"
#include "cuda/launch.h"
#include "cuda/layer.h"

namespace sfi::cuda {

constexpr int kCopyThreads = 256, kBlockRows = kCopyThreads / kRowLanes;

struct Pack {
  struct Params : PackParams {
    StepInfo step;
    int32_t blocks;  // for each list
  };
  static constexpr const char* kName = "pack";
  static constexpr int kThreads = kCopyThreads, kResident = 3;

  SFI_DEVICE static void run(const Params& p) {
    const auto heads = static_cast<int>(p.indices.shape[1]);
    const int list = hw::block() / p.blocks, b = list / heads;
    if (row_enabled(p.rows, b))
      pack_entries<kThreads>(p, p.step, b, list % heads, hw::block() % p.blocks, p.blocks);
  }
};

struct Append {
  struct Params : AppendParams {
    Tickets tickets;
  };
  static constexpr const char* kName = "append";
  static constexpr int kThreads = kCopyThreads, kResident = 4;

  SFI_DEVICE static void run(const Params& p) {
    p.tickets.clear<kThreads>();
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
  const int32_t blocks = pack_pieces<Pack::kThreads>(p);
  launch<Pack>(context, p.cache.seq_lens.shape[0] * p.indices.shape[1] * blocks, 0,
               {{p, context.fault}, p.step, blocks});
}

void check(const sfi_append_params& p) {
  require_aligned("k", p.k);
  require_aligned("v", p.v);
  require_aligned("k_cache", p.cache.k);
  require_aligned("v_cache", p.cache.v);
}

size_t workspace_bytes(const sfi_context&, const Args<sfi_append_params>&) { return 0; }

void append(const sfi_context& context, const Args<sfi_append_params>& p, Tickets tickets) {
  const Scope scope(context, "sfi_cuda::append_tokens");
  const int64_t rows = p.k.shape[0] * p.k.shape[1] * p.k.shape[2];
  launch<Append>(context, ceil_div(rows, kBlockRows), 0, {{p, context.fault}, tickets});
}

void run(const sfi_context& context, const Args<sfi_append_params>& p) { append(context, p, {}); }

}  // namespace sfi::cuda
