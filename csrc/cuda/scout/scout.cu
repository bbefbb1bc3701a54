// sfi_scout: check and anchor, scan, choose.
#include <algorithm>

#include "common/backend.h"
#include "cuda/launch.h"
#include "cuda/scout/scan.h"
#include "cuda/select/topk.h"

namespace sfi::cuda {

// Checks all that a list will follow, so that the later kernels need not, and finds its anchors.
struct ScoutAnchor {
  using Params = ScoutParams;
  static constexpr const char* kName = "scout_anchor";
  static constexpr int kThreads = 256, kResident = 4, kWarps = kThreads / kWarp;
  static_assert(kAnchors == kWarp);

  SFI_DEVICE static void run(const Params& p) {
    const int b = hw::block() / p.heads, h = hw::block() % p.heads;
    const auto finish = [&](int32_t end) {
      if (hw::thread() == 0) hw::store(p.ends + hw::block(), end);
    };
    if (!row_enabled(p.rows, b)) return finish(0);
    const int32_t length = read<int32_t>(p.cache.seq_lens, b);
    const int32_t end = read<int32_t>(p.recent_start, b);
    if (!within(length, capacity(p.cache)) || !within(end, length)) {
      return report(p.fault, SFI_FAULT_LENGTH), finish(p.kBad);
    }

    const int32_t slot = checked_slot(p.step, p.selected, b);
    if (slot < 0) return report(p.fault, SFI_FAULT_PAGE), finish(p.kBad);

    int32_t bad = 0;
    const auto expect = [&](bool holds, sfi_fault kind) {
      if (!holds) report(p.fault, kind), bad = 1;
    };
    for (int32_t g = hw::thread(); g < ceil_div(end, kGroup); g += kThreads) {
      expect(within(read<int32_t>(p.sketch.table, b, g), p.sketch.records.shape[0] - 1),
             SFI_FAULT_PAGE);
    }
    for (int32_t i = hw::thread(); i < p.selected_size; i += kThreads) {
      const int32_t* entry = at<int32_t>(p.selected, slot, h, i);
      expect(index_is_good(hw::load(entry), i ? hw::load(entry - 1) : 0, i == 0, length),
             SFI_FAULT_INDEX);
    }
    const bool exists = lane() < length;
    const char* key =
        exists ? checked_key(p.cache, b, h, anchor_position(lane(), length)) : nullptr;
    expect(key || !exists, SFI_FAULT_PAGE);
    if (block_sum<kThreads>(bad, hw::shared<int32_t>())) return finish(p.kBad);
    finish(end);
    if (hw::thread() == 0) count(p.step, SFI_BYTES_READ, scouting_bytes(p, end, length));

    for (int r = warp(); r < p.queries; r += kWarps) {
      const int head = h * p.queries + r;
      float dot = 0;
      for (int c = 0; exists && c < p.dim; c += 8) {
        float x[8], y[8];
        load_eight(p.q.dtype, at(p.q, b, 0, head), c, x);
        load_eight(p.q.dtype, key, c, y);
        SFI_UNROLL
        for (int i = 0; i < 8; ++i) dot += x[i] * y[i];
      }
      Softmax total = (exists ? Softmax{dot * p.scale, 1} : Softmax{}).across_lanes();
      if (present(p.sink_logits)) total.add({read<float>(p.sink_logits, head), 1});
      if (lane() == 0) hw::store(p.anchors + int64_t{hw::block()} * p.queries + r, total.lse());
    }
  }
};

struct ScoutChoose {
  using Params = ScoutParams;
  static constexpr const char* kName = "scout_choose";
  static constexpr int kThreads = kTopkThreads, kResident = 1;

  SFI_DEVICE static void run(const Params& p) {
    const int b = hw::block() / p.heads, h = hw::block() % p.heads;
    const int32_t end = hw::load(p.ends + hw::block());
    float* scores = p.scores + hw::block() * p.stride;
    int32_t* indices = at<int32_t>(p.indices, b, h);
    int32_t count = 0;
    if (end > 0) {
      // No guess is NaN or +inf, so these marks rank below or above them all.
      const int32_t slot = checked_slot(p.step, p.selected, b);
      int32_t seen = 0;
      for (int32_t i = hw::thread(); i < p.selected_size; i += kThreads) {
        const int32_t index = read<int32_t>(p.selected, slot, h, i);
        if (within(index, end - 1))
          hw::store(scores + index, p.keep_selected ? kInf : kNan), ++seen;
      }
      seen = block_sum<kThreads>(seen, hw::shared<int32_t>());  // it also publishes the marks
      count = lesser(scouted(p), end - seen) + (p.keep_selected ? seen : 0);
      TopK::of_blocks(scores, 0, end, 1, count, indices, nullptr);
    }
    for (int64_t i = count + hw::thread(); i < p.indices.shape[2]; i += kThreads) {
      hw::store(indices + i, end == p.kBad ? -2 : -1);
    }
  }
};

size_t workspace_bytes(const sfi_context& context, const Args<sfi_scout_params>& params) {
  Arena arena;
  ScoutParams(context, params, arena);
  return arena.bytes();
}

void check(const sfi_scout_params& params) {
  require_aligned("q", params.q);
  require_aligned("k_cache", params.cache.k);
  require_aligned("sketch", params.sketch.records);
}

void run(const sfi_context& context, const Args<sfi_scout_params>& params) {
  const Scope scope(context, "sfi_cuda::scout_tokens");
  Arena arena(context);
  const ScoutParams p(context, params, arena);
  // A block reads its queries first. This many records make that a twentieth of its traffic.
  const int32_t groups = p.queries <= 8 ? 16 : 32;
  const auto blocks = static_cast<int32_t>(ceil_div(p.stride / kGroup, groups));
  launch<ScoutAnchor>(context, p.lists(), ScoutAnchor::kWarps * sizeof(int32_t), p);
  launch<ScoutScan>(context, p.lists() * blocks, ScoutScan::shared_bytes(p), {p, groups, blocks});
  launch<ScoutChoose>(context, p.lists(), sizeof(TopK::Storage), p);
}

}  // namespace sfi::cuda
