// sfi_select in one launch. In a layer's step that launch also fits and packs.
//
// The work is a list of tasks, in phases. A block takes the next task, and waits until all tasks of
// the earlier phases have finished. Blocks that are running have taken all of those, so the wait
// ends however few blocks the chip runs at once. Without a slow row there is no task.
#define SFI_LOOPS_OVER_TASKS

#include "cuda/cache/pack.h"
#include "cuda/launch.h"
#include "cuda/layer.h"
#include "cuda/select/selector.h"
#include "cuda/unread/fit.h"

namespace sfi::cuda {

struct Refresh {
  // Nothing depends on the fit. Its tasks take longest, so they come first.
  enum Phase { kFit, kPool, kFuse, kChoose, kPack, kPhases };

  struct Params {
    SelectParams select;
    Evidence::Params evidence;  // its `logits` are null if the scores are there already
    ValueFit::Params fit;
    PackParams pack;
    Tickets tickets;
    int32_t tasks[kPhases];  // for each slow row, before top-k's are split to fill the chip
  };
  static constexpr const char* kName = "refresh";
  static constexpr int kThreads = kTopkThreads, kResident = 1;
  static_assert(kThreads == Evidence::kThreads && kThreads == Fusion::kThreads &&
                kThreads == ValueFit::kThreads);

  // Runs one task, and returns whether there was one.
  SFI_DEVICE static bool run(const Params& p) {
    const int32_t rows = count_slow_rows(p.select);
    if (rows == 0) return false;
    int32_t task = take_task(p), phase = 0, awaited = 0, tasks = 0;
    for (; phase < kPhases; ++phase) {
      tasks = p.tasks[phase] * (phase == kChoose ? p.select.topk.pieces_for(rows) : 1);
      if (task < rows * tasks) break;
      task -= rows * tasks, awaited += phase == kFit ? 0 : rows * tasks;
    }
    if (phase == kPhases) return false;

    const int b = find_slow_row(p.select, task / tasks);
    if (hw::thread() == 0 && awaited > 0) {
      hw::wait_until(p.tickets.finished(), awaited);
      hw::fence();
    }
    hw::sync_block();  // the earlier phases have finished, and shared memory is free
    run_task(p, phase, b, task % tasks, tasks / p.select.prior.heads);
    hw::sync_block();  // so that the fence covers all threads' writes
    if (hw::thread() == 0 && phase != kFit) {
      hw::fence();
      hw::atomic_add(p.tickets.finished(), 1);
    }
    return true;
  }

 private:
  SFI_DEVICE static uint32_t slow_lanes(const SelectParams& p, int base) {
    return hw::ballot(base + lane() < p.scores.shape[0] && row_enabled(p.rows, base + lane()));
  }

  SFI_DEVICE static int32_t count_slow_rows(const SelectParams& p) {
    int32_t rows = 0;
    for (int base = 0; base < p.scores.shape[0]; base += kWarp)
      rows += hw::count_bits(slow_lanes(p, base));
    return rows;
  }

  SFI_DEVICE static int find_slow_row(const SelectParams& p, int rank) {
    for (int base = 0;; base += kWarp) {
      const uint32_t slow = slow_lanes(p, base);
      const int through = hw::count_bits(slow << (kWarp - 1 - lane()));
      if (rank < hw::count_bits(slow)) return base + hw::count_bits(hw::ballot(through <= rank));
      rank -= hw::count_bits(slow);
    }
  }

  SFI_DEVICE static int32_t take_task(const Params& p) {
    if (hw::thread() == 0) hw::store(hw::shared<int32_t>(), hw::take_ticket(p.tickets.started()));
    hw::sync_block();  // the ticket is there
    return hw::load(hw::shared<int32_t>());
  }

  // Except in the fusion, each head has `pieces` tasks.
  SFI_DEVICE static void run_task(const Params& p, int phase, int b, int task, int pieces) {
    const SelectParams& select = p.select;
    if (phase == kFuse) return Fusion::run(select, b, task);
    const int h = task / pieces, piece = task % pieces;
    if (phase == kFit) return ValueFit::run(p.fit, select.step, b, h, piece);
    if (phase == kChoose) return choose_tokens(select, {b, piece, pieces}, h);
    if (phase == kPack) return pack_entries<kThreads>(p.pack, select.step, b, h, piece, pieces);
    if (p.evidence.logits) return Evidence(p.evidence, b, h, piece).pool(select.prior);
    weigh_scores<kThreads>(select, b, h, piece);
  }
};

void refresh(const sfi_context& context, const Args<sfi_select_params>& params,
             const Evidence::Params* evidence, const sfi_pack_params* pack, const FitParams* fit,
             Tickets tickets) {
  const Scope scope(context, "sfi_cuda::select_tokens");
  const int multiprocessors = Chip(context).multiprocessors;
  Arena arena(context);
  Refresh::Params p{{context, multiprocessors, params, !evidence, arena},
                    evidence ? *evidence : Evidence::Params{},
                    {fit ? *fit : FitParams{}, context.fault},
                    {pack ? *pack : sfi_pack_params{}, context.fault},
                    tickets,
                    {}};
  const int32_t heads = p.select.prior.heads;
  p.tasks[Refresh::kFit] = fit ? heads * ValueFit::pieces(*fit) : 0;
  p.tasks[Refresh::kPool] = heads * p.select.prior.pieces;
  p.tasks[Refresh::kFuse] = p.select.fusing_blocks;
  p.tasks[Refresh::kChoose] = heads;
  p.tasks[Refresh::kPack] = pack ? heads * pack_pieces<Refresh::kThreads>(*pack) : 0;
  const size_t shared = std::max({sizeof(RankingStorage), Evidence::shared_bytes(p.evidence),
                                  Fusion::shared_bytes(p.select), sizeof(ValueFit::Storage)});
  launch<Refresh>(context, params.scores.shape[0] ? multiprocessors : 0, shared, p);
}

void check(const sfi_select_params&) {}

size_t refresh_bytes(const sfi_context& context, const Args<sfi_select_params>& params) {
  Arena arena;
  SelectParams(context, Chip(context).multiprocessors, params, true, arena);
  return arena.bytes();
}

}  // namespace sfi::cuda
