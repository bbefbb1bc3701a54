// Steps 2 to 6 of the Selector, in the three kernels that its two row-wide dependencies need: the
// fusion's sums over J, and top-k's view of all z''.
#pragma once

#include <algorithm>

#include "cuda/select/topk.h"

namespace sfi::cuda {

// Sums over a piece of J. In double, because r is not yet normalised and its square can overflow.
struct PriorSums {
  double r, rr, fr, ff, bad_pages;
};

struct SelectParams : Args<sfi_select_params> {
  int32_t heads, tokens, pieces;
  int32_t* fault;
  // The workspace. Rows of `tokens` start at the first position of J.
  PriorSums* sums;   // [batch, heads, pieces]
  float *prior, *z;  // [batch, heads, tokens]
  int32_t* blocks;   // [batch, heads, budget / block_size]

  SelectParams(const sfi_context& context, const Args<sfi_select_params>& params, Arena& arena)
      : Args(params), fault(context.fault) {
    heads = static_cast<int32_t>(scores.shape[1]), tokens = static_cast<int32_t>(scores.shape[2]);
    pieces = static_cast<int32_t>(std::clamp<int64_t>(ceil_div(tokens, 2048), 1, kWarp));
    const int64_t all_heads = scores.shape[0] * heads;
    sums = arena.take<PriorSums>(all_heads * pieces);
    prior = arena.take<float>(all_heads * tokens);
    z = arena.take<float>(all_heads * tokens);
    blocks = arena.take<int32_t>(all_heads * (budget / block_size));
  }

  // The size of J; 0 if the row's length is impossible.
  SFI_DEVICE int32_t size(int b) const {
    const int32_t length = read<int32_t>(seq_lens, b);
    return within(length, tokens) ? greater(greater(length - recent, 0) - sink, 0) : 0;
  }
  SFI_DEVICE int64_t head(int b, int h) const { return int64_t{b} * heads + h; }

  // Run by a whole warp.
  SFI_DEVICE PriorSums total(int b, int h) const {
    const PriorSums s =
        lane() < pieces ? hw::load(sums + head(b, h) * pieces + lane()) : PriorSums{};
    return {warp_sum(s.r), warp_sum(s.rr), warp_sum(s.fr), warp_sum(s.ff), warp_sum(s.bad_pages)};
  }
};

// Step 2, and the sums of step 3. A block takes one piece of one head.
struct SelectPrior {
  using Params = SelectParams;
  static constexpr const char* kName = "select_prior";
  static constexpr int kThreads = 256, kResident = 2;
  static constexpr size_t kSharedBytes = sizeof(double) * kThreads / kWarp;

  SFI_DEVICE static void run(const Params& p) {
    const int b = hw::block() / p.pieces / p.heads, h = hw::block() / p.pieces % p.heads;
    if (!row_enabled(p.rows, b)) return;
    const int32_t n = p.size(b), page_size = static_cast<int32_t>(p.key_norms.shape[1]);
    const float inverse = 1 / (static_cast<float>(n - 1) + p.eps);
    PriorSums s{};
    for (int32_t i = hw::block() % p.pieces * kThreads + hw::thread(); i < n;
         i += p.pieces * kThreads) {
      const int32_t j = p.sink + i, page = read<int32_t>(p.block_table, b, j / page_size);
      const bool good = within(page, p.key_norms.shape[0] - 1);
      const float norm = good ? read<float>(p.key_norms, page, j % page_size, h) : kNan;
      // 1 - u is counted from the end, where the subtraction would cancel.
      const float u = static_cast<float>(i) * inverse;
      const float rest = (static_cast<float>(n - 1 - i) + p.eps) * inverse;
      const float r = expf(p.eta * logf(rest + p.eps) - p.gamma * logf(norm + p.eps) -
                           p.beta * expf(p.power * logf(u)));
      hw::store(p.prior + p.head(b, h) * p.tokens + i, r);
      const double f = read<float>(p.scores, b, h, j), wide = r;
      s = {s.r + wide, s.rr + wide * wide, s.fr + f * wide, s.ff + f * f, s.bad_pages + !good};
    }
    const auto sum = [](double x) { return block_sum<kThreads>(x, hw::shared<double>()); };
    s = {sum(s.r), sum(s.rr), sum(s.fr), sum(s.ff), sum(s.bad_pages)};
    if (hw::thread() == 0) hw::store(p.sums + hw::block(), s);
  }
};

// Steps 3 to 5. A block takes runs of positions, in all heads of a row.
struct SelectFuse {
  using Params = SelectParams;
  static constexpr const char* kName = "select_fuse";
  static constexpr int kThreads = 256, kResident = 2;
  static constexpr int kWindow = 2 * kThreads;  // a run with its margins, up to a radius of 128

  static size_t shared_bytes(const Params& p) {
    return sizeof(float) * kWindow + sizeof(float2) * p.heads;
  }
  static int64_t blocks_per_row(const Params& p) {
    return std::clamp<int64_t>(ceil_div(p.tokens, kThreads), 1, 256);
  }

  SFI_DEVICE static void run(const Params& p) {
    const int per_row = hw::blocks() / static_cast<int>(p.scores.shape[0]);
    const int b = hw::block() / per_row, first = hw::block() % per_row * kThreads;
    const int32_t n = row_enabled(p.rows, b) ? p.size(b) : 0;
    if (first >= n) return;

    // The weights of f and of the raw prior in s.
    auto* weights = reinterpret_cast<float2*>(hw::shared<float>() + kWindow);
    for (int h = warp(); h < p.heads; h += kThreads / kWarp) {
      const PriorSums s = p.total(b, h);
      const double fr = s.fr / s.r, apart = s.ff - 2 * fr + s.rr / (s.r * s.r);
      const double lambda =
          apart > 0 ? lesser<double>(greater((s.ff - fr) / apart, 0.0), p.lambda_clip) : 0;
      if (lane() == 0)
        hw::store(weights + h, {static_cast<float>(1 - lambda), static_cast<float>(lambda / s.r)});
    }
    hw::sync_block();  // all heads' weights are there

    for (int32_t run = first; run < n; run += per_row * kThreads) {
      const int32_t i = run + hw::thread();
      const auto z = [&](int h) { return p.z + p.head(b, h) * p.tokens + i; };
      Softmax across;
      for (int h = 0; h < p.heads; ++h) {
        const float own = suppress(p, b, h, hw::load(weights + h), run, n);
        if (i < n) hw::store(z(h), own);
        across.add({own / p.temperature, 1});
      }
      const float log_sum = logf(across.sum), floor = logf(p.eps);
      for (int h = 0; h < p.heads && i < n; ++h) {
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
    const float *f = at<float>(p.scores, b, h, p.sink), *r = p.prior + p.head(b, h) * p.tokens;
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

// Step 6, and the list of positions. A block takes one head.
struct SelectChoose {
  using Params = SelectParams;
  static constexpr const char* kName = "select_choose";
  static constexpr int kThreads = kTopkThreads, kResident = 1;

  SFI_DEVICE static void run(const Params& p) {
    const int b = hw::block() / p.heads, h = hw::block() % p.heads;
    if (!row_enabled(p.rows, b)) return;
    const int32_t length = read<int32_t>(p.seq_lens, b), size = p.block_size, k = p.budget / size;
    const int32_t end = p.sink + p.size(b), places = p.sink + p.budget;
    const int32_t slot = checked_slot(p.step, p.indices, b);
    if (slot < 0) return report(p.fault, SFI_FAULT_PAGE);
    int32_t* indices = at<int32_t>(p.indices, slot, h);

    // A faulty row gets impossible indices, so that whatever follows them comes back as NaN.
    if (const bool bad_length = !within(length, p.tokens);
        bad_length || p.total(b, h).bad_pages > 0) {
      report(p.fault, bad_length ? SFI_FAULT_LENGTH : SFI_FAULT_PAGE);
      for (int32_t i = hw::thread(); i < places; i += kThreads) hw::store(indices + i, -2);
      if (present(p.counts) && hw::thread() == 0) hw::store(at<int32_t>(p.counts, slot, h), places);
      return;
    }

    int32_t* blocks = p.blocks + p.head(b, h) * k;
    const int64_t row = p.head(b, h) * p.tokens;
    const int32_t count = TopK::of_blocks(p.z + row, p.sink, end, size, k, blocks, p.prior + row);
    hw::sync_block();  // all warps' blocks are written

    // J's ends can cut the first and the last block.
    const int32_t sink = lesser(p.sink, length);
    const int32_t cut = count ? greater(p.sink - hw::load(blocks) * size, 0) : 0;
    const int32_t over = count ? greater(hw::load(blocks + count - 1) * size - end + size, 0) : 0;
    const int32_t used = sink + count * size - cut - over;
    for (int32_t i = hw::thread(); i < places; i += kThreads) {
      const int32_t j = i - sink + cut;
      hw::store(indices + i, i < sink   ? i
                             : i < used ? hw::load(blocks + j / size) * size + j % size
                                        : -1);
    }
    if (present(p.counts) && hw::thread() == 0) hw::store(at<int32_t>(p.counts, slot, h), used);
    if (hw::thread() == 0) cuda::count(p.step, SFI_BYTES_READ, int64_t{4} * (end - p.sink));
  }
};

}  // namespace sfi::cuda
