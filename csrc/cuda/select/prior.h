// Step 2 of the Selector, and the sums of step 3. A block takes one piece of one head.
#pragma once

#include <algorithm>

#include "cuda/scratch.h"

namespace sfi::cuda {

// How many blocks share one head's J, here and for the evidence. One warp adds up their sums.
inline int32_t pieces_of_head(int64_t tokens) {
  return static_cast<int32_t>(std::clamp<int64_t>(ceil_div(tokens, 2048), 1, kWarp));
}

// Sums over a piece of J. In double, because r is not yet normalised and its square can overflow.
struct PriorSums {
  double r, rr, f, fr, ff, bad_pages;
};

struct Prior {
  sfi_tensor key_norms, block_table;
  int32_t sink, heads, tokens;
  Scratch scratch;
  int32_t pieces;
  float gamma, beta, power, eta, eps;
  // The workspace.
  PriorSums* sums;  // [batch, heads, pieces]
  float* values;    // a plane for each head, from the first position of J

  Prior() = default;
  Prior(const Args<sfi_select_params>& p, Arena& arena)
      : key_norms(p.key_norms),
        block_table(p.block_table),
        sink(p.sink),
        heads(static_cast<int32_t>(p.scores.shape[1])),
        tokens(static_cast<int32_t>(p.scores.shape[2])),
        scratch(p.step, p.scores.shape[0], tokens),
        pieces(scratch.pieces(p.scores.shape[0] * heads, pieces_of_head(tokens))),
        gamma(p.gamma),
        beta(p.beta),
        power(p.power),
        eta(p.eta),
        eps(p.eps),
        sums(arena.take<PriorSums>(p.scores.shape[0] * heads * pieces)),
        values(arena.take<float>(scratch.size(heads))) {}

  SFI_DEVICE int64_t head(int b, int h) const { return int64_t{b} * heads + h; }
  SFI_DEVICE float* values_of(int b, int h) const { return values + scratch.offset(b, h); }

  // Takes position j, whose evidence is f, of a J that has n. `own` is the head's values.
  SFI_DEVICE void add(int b, int h, int32_t j, int32_t n, double f, float* own,
                      PriorSums& s) const {
    const auto page_size = static_cast<int32_t>(key_norms.shape[1]);
    const int32_t i = j - sink, page = read<int32_t>(block_table, b, j / page_size);
    const bool good = within(page, key_norms.shape[0] - 1);
    const float norm = good ? read<float>(key_norms, page, j % page_size, h) : kNan;
    // 1 - u is counted from the end, where the subtraction would cancel.
    const float inverse = 1 / (static_cast<float>(n - 1) + eps);
    const float u = static_cast<float>(i) * inverse;
    const float rest = (static_cast<float>(n - 1 - i) + eps) * inverse;
    const float value =
        expf(eta * logf(rest + eps) - gamma * logf(norm + eps) - beta * expf(power * logf(u)));
    hw::store(own + i, value);
    const double r = value;
    s = {s.r + r, s.rr + r * r, s.f + f, s.fr + f * r, s.ff + f * f, s.bad_pages + !good};
  }

  // Run by the whole block. `totals` holds a double for each warp.
  template <int Threads>
  SFI_DEVICE void finish(int b, int h, int piece, PriorSums s, double* totals) const {
    const auto sum = [&](double x) { return block_sum<Threads>(x, totals); };
    s = {sum(s.r), sum(s.rr), sum(s.f), sum(s.fr), sum(s.ff), sum(s.bad_pages)};
    if (hw::thread() == 0) hw::store(sums + head(b, h) * pieces + piece, s);
  }

  // Run by a whole warp, once all pieces have finished.
  SFI_DEVICE PriorSums total(int b, int h) const {
    const PriorSums s =
        lane() < pieces ? hw::load(sums + head(b, h) * pieces + lane()) : PriorSums{};
    return {warp_sum(s.r),  warp_sum(s.rr), warp_sum(s.f),
            warp_sum(s.fr), warp_sum(s.ff), warp_sum(s.bad_pages)};
  }
};

}  // namespace sfi::cuda
