// Step 1 of the Selector, from the logits and the sums over J that the main loop has left.
#pragma once

#include "cuda/decode/params.h"
#include "cuda/select/prior.h"

namespace sfi::cuda {

// One block's piece of one KV head's J. Each pass needs a sum over all pieces from the one before.
class Evidence {
 public:
  struct Params : DecodeLayout {
    sfi_tensor seq_lens, scores;
    sfi_tensor rows;  // those that have read all their tokens
    int32_t sink, recent;
    float alpha;
  };
  static constexpr int kThreads = 512, kWarps = kThreads / kWarp;

  static size_t shared_bytes(const Params& p) {
    return sizeof(double) * kWarps + sizeof(float) * (p.queries + p.group);
  }

  SFI_DEVICE Evidence(const Params& p, int b, int h, int piece)
      : p_(p), b_(b), h_(h), piece_(piece) {
    const int32_t length = read<int32_t>(p.seq_lens, b_);
    end_ = within(length, p.tokens) ? greater(length - p.recent, 0) : 0;
  }

  // Only for q_len > 1: a head's queries are pooled and normalised before the heads are.
  SFI_DEVICE void total_heads() const {
    load_denominators();
    for (int g = 0; g < p_.group; ++g) {
      const float sum =
          over_piece([&](int32_t j) { return pool_queries(g, j); }, [](int32_t, float) {});
      if (hw::thread() == 0) hw::store(head_totals(g) + piece_, sum);
    }
  }

  // If `prior` has its workspace, this also runs that step of the Selector.
  SFI_DEVICE void pool(const Prior& prior) const {
    for (int g = hw::thread(); g < p_.group; g += kThreads) {
      const float factor = p_.q_len > 1 ? powf(sum_of_pieces(head_totals(g)), -p_.alpha) : 1;
      hw::store(head_factors() + g, factor / static_cast<float>(p_.group));
    }
    load_denominators();
    const auto pool_heads = [&](int32_t j) {
      float4 sum{};
      SFI_UNROLL_BY(4)
      for (int g = 0; g < p_.group; ++g)
        add_scaled(sum, hw::load(head_factors() + g), pool_queries(g, j));
      return sum;
    };
    PriorSums sums{};
    float *const own = scores(), *const values = prior.sums ? prior.values_of(b_, h_) : nullptr;
    const float sum = over_piece(pool_heads, [&](int32_t j, float f) {
      hw::store(own + j, f);
      if (values) prior.add(b_, h_, j, end_ - p_.sink, f, values, sums);
    });
    if (hw::thread() == 0) hw::store(totals() + piece_, sum);
    if (prior.sums) prior.finish<kThreads>(b_, h_, piece_, sums, hw::shared<double>());
  }

  SFI_DEVICE void normalise() const {
    const float inverse = 1 / sum_of_pieces(totals());
    // The loads go first: the compiler cannot move one past a store to the same array.
    constexpr int kBatch = 8;
    for (int32_t base = piece_ * kBatch * kThreads + hw::thread(); base < p_.tokens;
         base += p_.pieces * kBatch * kThreads) {
      float f[kBatch];
      SFI_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int32_t j = base + i * kThreads;
        f[i] = in_j(j) ? hw::load(scores() + j) * inverse : 0;
      }
      SFI_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int32_t j = base + i * kThreads;
        if (j < p_.tokens) hw::store(scores() + j, f[i]);
      }
    }
  }

 private:
  SFI_DEVICE bool in_j(int32_t j) const { return j >= p_.sink && j < end_; }
  SFI_DEVICE float* scores() const { return p_.scratch.scores_of(p_.scores, b_, h_); }
  SFI_DEVICE float* totals() const { return p_.totals + (int64_t{b_} * p_.heads + h_) * p_.pieces; }
  SFI_DEVICE float* head_totals(int g) const {
    return p_.head_totals + ((int64_t{b_} * p_.heads + h_) * p_.group + g) * p_.pieces;
  }
  SFI_DEVICE float* denominators() const { return hw::shared<float>() + 2 * kWarps; }
  SFI_DEVICE float* head_factors() const { return denominators() + p_.queries; }

  SFI_DEVICE float sum_of_pieces(const float* parts) const {
    float sum = 0;
    for (int i = 0; i < p_.pieces; ++i) sum += hw::load(parts + i);
    return sum;
  }

  // Each query's log-sum-exp over J.
  SFI_DEVICE void load_denominators() const {
    for (int query = warp(); query < p_.queries; query += kWarps) {
      const int64_t unit = p_.unit(b_, h_, query);
      const Split split = hw::load(p_.splits + unit);
      const Softmax* parts = p_.candidate_sums + (unit + split.first) * kDecodeWarps * kUnitQueries;
      Softmax total;
      for (int i = lane(); i < split.count * kDecodeWarps; i += kWarp) {
        total.add(hw::load(parts + i * kUnitQueries + query % kUnitQueries));
      }
      total = total.across_lanes();
      if (lane() == 0) hw::store(denominators() + query, total.lse());
    }
    hw::sync_block();  // all warps' denominators are there
  }

  // The mean of p^alpha over a head's queries, at positions j to j + 3.
  SFI_DEVICE float4 pool_queries(int g, int32_t j) const {
    float4 sum{};
    for (int query = g * p_.q_len; query < (g + 1) * p_.q_len; ++query) {
      const float4 x = hw::load(reinterpret_cast<float4*>(p_.logits_of(b_, h_, query) + j));
      const float lse = hw::load(denominators() + query);
      const auto term = [&](float logit) { return fast_exp((logit - lse) * p_.alpha); };
      sum = {sum.x + term(x.x), sum.y + term(x.y), sum.z + term(x.z), sum.w + term(x.w)};
    }
    const float mean = 1 / static_cast<float>(p_.q_len);
    return {sum.x * mean, sum.y * mean, sum.z * mean, sum.w * mean};
  }

  // Calls use(j, pooled^(1 / alpha)) for the positions of this piece, and returns the values' sum.
  template <class Pooled, class Use>
  SFI_DEVICE float over_piece(Pooled pooled, Use use) const {
    float sum = 0;
    for (int32_t j = 4 * (piece_ * kThreads + hw::thread()); j < end_;
         j += 4 * p_.pieces * kThreads) {
      const float4 four = pooled(j);
      const float x[4] = {four.x, four.y, four.z, four.w};
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (!in_j(j + i)) continue;
        const float f = p_.alpha == 0.5f ? x[i] * x[i] : powf(x[i], 1 / p_.alpha);
        use(j + i, f);
        sum += f;
      }
    }
    return block_sum<kThreads>(sum, hw::shared<float>());
  }

  const Params& p_;
  const int b_, h_, piece_;
  int32_t end_;
};

}  // namespace sfi::cuda
