// The Selector, from the scores on. Each of its three parts needs the whole of the one before.
#pragma once

#include "cuda/select/prior.h"
#include "cuda/select/topk.h"

namespace sfi::cuda {

constexpr int kFusionThreads = 512;

struct SelectParams : Args<sfi_select_params> {
  int32_t* fault;
  bool is_normalised;  // whether the scores sum to 1

  // The workspace.
  Prior prior;
  float* z;         // laid out as the prior's values
  int32_t* blocks;  // [batch, heads, budget / block_size]
  TopK topk;
  int32_t fusing_blocks;  // for each row

  SelectParams(const sfi_context& context, int multiprocessors,
               const Args<sfi_select_params>& params, bool normalised, Arena& arena)
      : Args(params), fault(context.fault), is_normalised(normalised), prior(params, arena) {
    const int64_t lists = scores.shape[0] * prior.heads;
    z = arena.take<float>(prior.scratch.size(prior.heads));
    blocks = arena.take<int32_t>(lists * (budget / block_size));
    topk = TopK(multiprocessors, prior.scratch, scores.shape[0], prior.heads,
                ceil_div(prior.tokens, block_size), arena);
    fusing_blocks =
        prior.scratch.pieces(scores.shape[0], std::min(prior.tokens / kFusionThreads + 1, 256));
  }

  // The size of J; 0 if the row's length is impossible.
  SFI_DEVICE int32_t size(int b) const {
    const int32_t length = read<int32_t>(seq_lens, b);
    return within(length, prior.tokens) ? greater(greater(length - recent, 0) - sink, 0) : 0;
  }
  // Both begin at the first position of J.
  SFI_DEVICE float* z_of(int b, int h) const { return z + prior.scratch.offset(b, h); }
  SFI_DEVICE const float* scores_of(int b, int h) const {
    return prior.scratch.scores_of(scores, b, h) + sink;
  }
};

// Step 2, for scores that are there already.
template <int Threads>
SFI_DEVICE void weigh_scores(const SelectParams& p, int b, int h, int piece) {
  const Prior& prior = p.prior;
  const int32_t n = p.size(b);
  PriorSums sums{};
  const float* scores = p.scores_of(b, h);
  for (int32_t i = piece * Threads + hw::thread(); i < n; i += prior.pieces * Threads)
    prior.add(b, h, p.sink + i, n, hw::load(scores + i), prior.values_of(b, h), sums);
  prior.finish<Threads>(b, h, piece, sums, hw::shared<double>());
}

// Steps 3 to 5. A block takes runs of positions, in all heads of a row.
struct Fusion {
  using Params = SelectParams;
  static constexpr int kThreads = kFusionThreads;
  static constexpr int kWindow = 2 * kThreads;  // a run with its margins, up to a radius of 256

  static size_t shared_bytes(const Params& p) {
    return sizeof(float) * kWindow + sizeof(float2) * p.prior.heads;
  }

  SFI_DEVICE static void run(const Params& p, int b, int block) {
    const int per_row = p.fusing_blocks, heads = p.prior.heads;
    const int32_t first = block * kThreads, n = p.size(b);
    if (first >= n) return;
    for (int h = hw::thread(); first == 0 && h < heads; h += kThreads)
      p.topk.reset(p.prior.head(b, h));

    // The weights of the scores and of the raw prior in s.
    auto* weights = reinterpret_cast<float2*>(hw::shared<float>() + kWindow);
    for (int h = warp(); h < heads; h += kThreads / kWarp) {
      const PriorSums s = p.prior.total(b, h);
      const double f = p.is_normalised ? 1 : s.f, ff = s.ff / (f * f), fr = s.fr / (f * s.r);
      const double apart = ff - 2 * fr + s.rr / (s.r * s.r);
      const double lambda =
          apart > 0 ? lesser<double>(greater((ff - fr) / apart, 0.0), p.lambda_clip) : 0;
      if (lane() == 0)
        hw::store(weights + h,
                  {static_cast<float>((1 - lambda) / f), static_cast<float>(lambda / s.r)});
    }
    hw::sync_block();  // all heads' weights are there

    for (int32_t run = first; run < n; run += per_row * kThreads) {
      const int32_t i = run + hw::thread();
      const auto z = [&](int h) { return p.z_of(b, h) + i; };
      Softmax across;
      for (int h = 0; h < heads; ++h) {
        const float own = suppress(p, b, h, hw::load(weights + h), run, n);
        if (i < n) hw::store(z(h), own);
        across.add({own / p.temperature, 1});
      }
      const float log_sum = logf(across.sum), floor = logf(p.eps);
      for (int h = 0; h < heads && i < n; ++h) {
        const float own = hw::load(z(h)), share = own / p.temperature - across.max - log_sum;
        const float result = own + p.alpha_cross * greater(floor, share);
        hw::store(z(h), p.block_size > 1 ? expf(result) : result);
      }
    }
  }

  // z' at position run + thread. The logarithm is monotonic, so the maximum is taken over s.
  SFI_DEVICE static float suppress(const Params& p, int b, int h, float2 weight, int32_t run,
                                   int32_t n) {
    float* window = hw::shared<float>();
    const float *f = p.scores_of(b, h), *r = p.prior.values_of(b, h);
    const int32_t i = run + hw::thread(), radius = lesser(p.radius, n - 1);
    const int32_t end = run + lesser(n - run, kThreads + radius);
    float own = 0, peak = 0;
    for (int32_t base = greater(run - radius, 0); base < end; base += kWindow) {
      const int32_t count = lesser(kWindow, end - base);
      for (int32_t w = hw::thread(); w < count; w += kThreads) {
        hw::store(window + w,
                  weight.x * hw::load(f + base + w) + weight.y * hw::load(r + base + w));
      }
      hw::sync_block();  // the window is full
      for (int32_t w = greater(i - radius - base, 0); w < count && w - radius <= i - base; ++w) {
        const float s = hw::load(window + w);
        peak = fmaxf(peak, s);
        if (w == i - base) own = s;
      }
      hw::sync_block();  // the window is free
    }
    const float z = logf(own + p.eps);
    return z - p.alpha_soft * (logf(peak + p.eps) - z);
  }
};

// Step 6, and the list of positions, which one of a head's blocks writes.
SFI_DEVICE void choose_tokens(const SelectParams& p, Piece piece, int h) {
  const int b = piece.b;
  const int32_t length = read<int32_t>(p.seq_lens, b), size = p.block_size, k = p.budget / size;
  const int32_t end = p.sink + p.size(b), places = p.sink + p.budget;
  const int32_t slot = checked_slot(p.step, p.indices, b);
  if (slot < 0) return report(p.fault, SFI_FAULT_PAGE);
  int32_t* indices = at<int32_t>(p.indices, slot, h);

  // A faulty row gets impossible indices, so that whatever follows them comes back as NaN.
  if (const bool bad_length = !within(length, p.prior.tokens);
      bad_length || p.prior.total(b, h).bad_pages > 0) {
    if (piece.number != 0) return;
    report(p.fault, bad_length ? SFI_FAULT_LENGTH : SFI_FAULT_PAGE);
    for (int32_t i = hw::thread(); i < places; i += kTopkThreads) hw::store(indices + i, -2);
    if (present(p.counts) && hw::thread() == 0) hw::store(at<int32_t>(p.counts, slot, h), places);
    return;
  }

  int32_t* blocks = p.blocks + p.prior.head(b, h) * k;
  const ScoredBlocks all{p.z_of(b, h), p.sink, end, size};
  const int32_t count = lesser(k, all.size());
  if (!p.topk.run<4>(all, count, piece, h, blocks)) return;
  hw::sync_block();  // all warps' blocks are written

  // J's ends can cut the first and the last block.
  const int32_t sink = lesser(p.sink, length);
  const int32_t cut = count ? greater(p.sink - hw::load(blocks) * size, 0) : 0;
  const int32_t over = count ? greater(hw::load(blocks + count - 1) * size - end + size, 0) : 0;
  const int32_t used = sink + count * size - cut - over;
  for (int32_t i = hw::thread(); i < places; i += kTopkThreads) {
    const int32_t j = i - sink + cut;
    hw::store(indices + i, i < sink   ? i
                           : i < used ? hw::load(blocks + j / size) * size + j % size
                                      : -1);
  }
  if (present(p.counts) && hw::thread() == 0) hw::store(at<int32_t>(p.counts, slot, h), used);
  if (hw::thread() == 0) cuda::count(p.step, SFI_BYTES_READ, int64_t{4} * (end - p.sink));
}

}  // namespace sfi::cuda
