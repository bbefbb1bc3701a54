// sfi_scout in two launches: scan, then choose. In a layer's step the first also stores the new
// token, and the second also finds the extra key's value.
#include <algorithm>

#include "cuda/cache/append.h"
#include "cuda/launch.h"
#include "cuda/layer.h"
#include "cuda/scout/scan.h"
#include "cuda/unread/value.h"

namespace sfi::cuda {

struct ScanParams : ScoutParams {
  AppendParams token;  // its `k` is absent if there is none to store
  int32_t recent;      // for its sketch
  int32_t pieces, warps;
  Tickets tickets;
};

// A list has `pieces` blocks that scan, and a keeper. The keeper stores the new token, scans the
// one group whose record that can change, and checks all that the list follows. So no block needs
// what another writes.
template <int Quads>
struct ScoutScan {
  using Params = ScanParams;
  static constexpr const char* kName = "scout_scan";
  static constexpr int kThreads = kScanThreads, kResident = 2 / Quads;

  SFI_DEVICE static void run(const Params& p) {
    p.tickets.template clear<kThreads>();
    const auto lists = static_cast<int>(p.lists());
    const int list = hw::block() % lists, piece = hw::block() / lists - 1;
    const int b = list / p.heads, h = list % p.heads;
    const bool is_keeper = piece < 0, is_enabled = row_enabled(p.rows, b);
    const int32_t length = read<int32_t>(p.cache.seq_lens, b),
                  end = read<int32_t>(p.recent_start, b);
    const int32_t slot = checked_slot(p.step, p.selected, b);
    const bool stores = present(p.token.k) && new_tokens(p.token, b, length) == 1;
    const bool fits = within(length, capacity(p.cache)) && within(end, length);
    const bool scouts = is_enabled && fits && slot >= 0;
    if (is_keeper) {
      if (present(p.token.k)) store(p, b, h, length, stores);
      ScoutedList result{is_enabled ? ScoutedList::kBad : 0, 0};
      if (scouts) result = check(p, b, h, slot, length, end);
      if (is_enabled && !scouts) report(p.fault, fits ? SFI_FAULT_PAGE : SFI_FAULT_LENGTH);
      if (hw::thread() == 0) hw::store(p.scouted_lists + list, result), p.topk.reset(list);
    }
    if (!scouts) return;

    const int32_t groups = (end + kGroup - 1) / kGroup;
    const int32_t settled = stores ? lesser(groups, (length - 1) / kGroup) : groups;
    const int32_t share = greater((settled + p.pieces - 1) / p.pieces, p.warps);
    const int32_t first = is_keeper ? settled : piece * share;
    const int32_t last = is_keeper ? groups : lesser(first + share, settled);
    if (first >= last) return;
    const char* newest = stores ? at(p.token.k, b, 0, h) : nullptr;
    if (p.dim == 128 && p.channels > p.dim) {  // the commonest heads
      Scan<Quads, 128>(p, list, p.warps, length, newest).run(first, last);
    } else {
      Scan<Quads, 0>(p, list, p.warps, length, newest).run(first, last);
    }

    // No guess is NaN or +inf, so these marks rank below or above them all.
    float* scores = p.scores_of(b, h);
    for_entries<kThreads>(p.selected, slot, h, [&](int32_t index) {
      if (index >= first * kGroup && index < lesser(last * kGroup, end))
        hw::store(scores + index, p.keep_selected ? kInf : kNan);
    });
  }

 private:
  SFI_DEVICE static void store(const Params& p, int b, int h, int32_t length, bool has_token) {
    if (warp() == 0) append_token(p.token, b, 0, h, lane() < kRowLanes);
    const Groups groups = groups_to_build(length, has_token, p.recent);
    if (groups.begin >= groups.end) return;
    hw::sync_block();  // the token is in the cache
    RecordBuilder(p.cache, p.scales, p.sketch).build(p.step, p.fault, b, h, groups.begin, length);
    hw::sync_block();  // the record is whole, and shared memory is free
  }

  SFI_DEVICE static ScoutedList check(const Params& p, int b, int h, int32_t slot, int32_t length,
                                      int32_t end) {
    bool bad_page = hw::thread() < lesser(length, kAnchors) &&
                    !checked_key(p.cache, b, h, anchor_position(hw::thread(), length));
    SFI_UNROLL_BY(4)
    for (int32_t g = hw::thread(); g < (end + kGroup - 1) / kGroup; g += kThreads)
      bad_page |= !within(read<int32_t>(p.sketch.table, b, g), p.sketch.records.shape[0] - 1);
    bool bad_index = false;
    int32_t seen = 0;
    for (int32_t i = hw::thread(); i < p.selected_size; i += kThreads) {
      const int32_t* entry = at<int32_t>(p.selected, slot, h, i);
      const int32_t index = hw::load(entry);
      bad_index |= !index_is_good(index, i ? hw::load(entry - 1) : 0, i == 0, length);
      seen += within(index, end - 1);
    }
    if (bad_page) report(p.fault, SFI_FAULT_PAGE);
    if (bad_index) report(p.fault, SFI_FAULT_INDEX);
    if (block_sum<kThreads>(int32_t{bad_page || bad_index}, hw::shared<int32_t>()))
      return {ScoutedList::kBad, 0};
    seen = block_sum<kThreads>(seen, hw::shared<int32_t>());
    if (hw::thread() == 0) count(p.step, SFI_BYTES_READ, scouting_bytes(p, end, length));
    return {end, lesser(scouted(p), end - seen) + (p.keep_selected ? seen : 0)};
  }
};

struct ScoutChoose {
  struct Params : ScoutParams {
    sfi_tensor value_fit;  // with it, there is one more block for each query
  };
  static constexpr const char* kName = "scout_choose";
  static constexpr int kThreads = kTopkThreads, kResident = 1;

  SFI_DEVICE static void run(const Params& p) {
    const int choosers = p.heads * p.topk.places();
    if (hw::block() >= choosers)
      return UnreadValue<kThreads>::run(p, p.value_fit, hw::block() - choosers);

    const int h = hw::block() % p.heads;
    const auto list_of = [&](int b) { return hw::load(p.scouted_lists + b * p.heads + h); };
    const Piece piece = p.topk.deal(hw::block() / p.heads, [&](int b) { return list_of(b).end; });
    if (!piece.of) return;
    const int b = piece.b;
    const auto [end, count] = list_of(b);
    int32_t* indices = at<int32_t>(p.indices, b, h);
    const ScoredBlocks all{p.scores_of(b, h), 0, end, 1};
    if (!p.topk.run(all, count, piece, h, indices)) return;
    for (int64_t i = count + hw::thread(); i < p.indices.shape[2]; i += kThreads)
      hw::store(indices + i, end == ScoutedList::kBad ? -2 : -1);
  }
};

namespace {

template <class Kernel>
void launch_scan(const sfi_context& context, const Chip& chip, ScanParams p) {
  // The driver keeps 1 KB of shared memory for each block.
  const auto fitting = [&] { return chip.shared_bytes / (ScanStorage::bytes(p, p.warps) + 1024); };
  while (p.warps > 1 && fitting() == 0) --p.warps;
  // As few whole waves of blocks as leave each a short run.
  constexpr int64_t kLongestRun = 128;
  const int64_t groups = ceil_div(capacity(p.cache), kGroup);
  const int64_t room = chip.multiprocessors * std::clamp<int64_t>(fitting(), 1, Kernel::kResident);
  const int64_t waves = ceil_div(p.lists() * (ceil_div(groups, kLongestRun) + 1), room);
  p.pieces = p.scratch.pieces(
      p.lists(),
      std::max(std::min(waves * room / p.lists() - 1, ceil_div(groups, p.warps)), int64_t{1}));
  launch<Kernel>(context, p.lists() * (p.pieces + 1),
                 std::max(ScanStorage::bytes(p, p.warps), sizeof(RecordBuilder::Storage)), p);
}

}  // namespace

void scout(const sfi_context& context, const Args<sfi_scout_params>& params,
           const sfi_append_params* token, int32_t recent, const sfi_tensor& value_fit,
           Tickets tickets) {
  const Scope scope(context, "sfi_cuda::scout_tokens");
  const Chip chip(context);
  Arena arena(context);
  const ScoutParams p(context, chip.multiprocessors, params, arena);
  if (p.lists() == 0) return;

  const ScanParams scan{
      p, {token ? *token : sfi_append_params{}, p.fault}, recent, 0, kScanWarps, tickets};
  (p.queries <= 4 ? launch_scan<ScoutScan<1>> : launch_scan<ScoutScan<2>>)(context, chip, scan);
  const int64_t values = present(value_fit) ? p.lists() * p.queries : 0;
  launch<ScoutChoose>(context, p.heads * p.topk.places() + values,
                      std::max(sizeof(RankingStorage), sizeof(UnreadValue<kTopkThreads>::Storage)),
                      {p, value_fit});
}

void check(const sfi_scout_params& params) {
  require_aligned("q", params.q);
  require_aligned("k_cache", params.cache.k);
  require_aligned("sketch", params.sketch.records);
}

size_t workspace_bytes(const sfi_context& context, const Args<sfi_scout_params>& params) {
  Arena arena;
  ScoutParams(context, Chip(context).multiprocessors, params, arena);
  return arena.bytes();
}

void run(const sfi_context& context, const Args<sfi_scout_params>& params) {
  scout(context, params, nullptr, 0, {}, {});
}

}  // namespace sfi::cuda
