// A fast step's extra key. A block takes one query.
//
// Its value needs q, which attention may overwrite, and its logit needs the scout's picks. So the
// value is found beside top-k and the logit in the merge. Between them, StepInfo's `unread_logits`
// holds the margin for the rounding of the sketch's means.
#pragma once

#include "cuda/common.h"

namespace sfi::cuda {

template <int Threads>
class UnreadValue {
  static constexpr int kWarps = Threads / kWarp, kPassChannels = 256;

 public:
  struct Storage {
    float4 parts[kWarps][kPassChannels / 4];
    float q[SFI_MAX_MLA_DIM];
    float scratch[kWarps];
  };

  SFI_DEVICE static void run(const Args<sfi_scout_params>& p, const sfi_tensor& value_fit,
                             int block) {
    const auto q_heads = static_cast<int>(p.q.shape[2]), dim = static_cast<int>(p.q.shape[3]);
    const int queries = q_heads / static_cast<int>(p.cache.k.shape[2]);
    const int b = block / q_heads, head = block % q_heads;
    float* margin_out = at<float>(p.step.unread_logits, b, head);
    if (!row_enabled(p.step.fast, b)) return;
    const int32_t slot = checked_slot(p.step, value_fit, b);
    if (slot < 0) {  // The scan has reported the fault.
      if (hw::thread() == 0) hw::store(margin_out, kNan);
      return;
    }
    if (head % queries == 0 && hw::thread() == 0)
      count(p.step, SFI_BYTES_READ, fit_bytes(p.cache, value_fit));

    auto& storage = *hw::shared<Storage>();
    const char* fit = at(value_fit, slot, head / queries);
    const int64_t stride = byte_stride(value_fit, 2), item = item_bytes(value_fit);
    const auto entry = [&](FitRow row, int c) {
      return load_channel(value_fit.dtype, fit + row * stride, c);
    };
    float margin = 0;
    for (int c = hw::thread(); c < dim; c += Threads) {
      const float x = load_channel(p.q.dtype, at(p.q, b, 0, head), c) * p.scale;
      hw::store(storage.q + c, x);
      margin += fabsf(x) * entry(kKeySize, c);
    }
    margin = block_sum<Threads>(margin, storage.scratch) * kMeanRounding;  // it also publishes q
    if (hw::thread() == 0) hw::store(margin_out, margin);

    const bool has_slope = present(p.cache.v);
    const auto v_dim = static_cast<int>(p.step.unread_values.shape[2]);
    for (int first = 0; first < v_dim; first += kPassChannels, fit += kPassChannels * item) {
      const int channels = lesser(v_dim - first, kPassChannels);
      if (first) hw::sync_block();  // the last pass has finished with the parts
      if (has_slope && item == 4)
        multiply_slope<float4>(fit + kSlope * stride, stride, dim, channels, storage);
      if (has_slope && item == 2)
        multiply_slope<uint2>(fit + kSlope * stride, stride, dim, channels, storage);
      hw::sync_block();  // all warps' parts are there
      for (int c = hw::thread(); c < channels; c += Threads) {
        float value = entry(kValueMean, c);
        if (has_slope) {
          float shift = 0;
          SFI_UNROLL
          for (int w = 0; w < kWarps; ++w)
            shift += hw::load(reinterpret_cast<const float*>(storage.parts[w]) + c);
          const float bound = entry(kValueDeviation, c);
          value += lesser(bound, greater(-bound, shift * kSlopeShare));
        }
        hw::store(at<float>(p.step.unread_values, b, head, first + c), value);
      }
    }
  }

 private:
  SFI_DEVICE static float4 widened(float4 x) { return x; }
  SFI_DEVICE static float4 widened(uint2 x) {
    const float2 a = widen_pair(SFI_BFLOAT16, x.x), b = widen_pair(SFI_BFLOAT16, x.y);
    return {a.x, a.y, b.x, b.y};
  }

  // Each warp adds up its share of the rows. `Four` holds four channels.
  template <class Four>
  SFI_DEVICE static void multiply_slope(const char* slope, int64_t stride, int dim, int channels,
                                        Storage& storage) {
    for (int c = lane(); c < channels / 4; c += kWarp) {
      float4 sum{};
      SFI_UNROLL_BY(8)
      for (int row = warp(); row < dim; row += kWarps) {
        const float w = hw::load(storage.q + row);
        const float4 x = widened(hw::load(reinterpret_cast<const Four*>(slope + row * stride) + c));
        sum = {sum.x + w * x.x, sum.y + w * x.y, sum.z + w * x.z, sum.w + w * x.w};
      }
      hw::store(&storage.parts[warp()][c], sum);
    }
  }
};

template <int Threads>
class UnreadLogit {
  static constexpr int kWarps = Threads / kWarp, kBatch = 4, kPassGroups = kBatch * Threads;

 public:
  struct Storage {
    int32_t read[kPassGroups];
    Softmax totals[kWarps];
  };

  // Every thread gets the result. `p.indices` are the picks, and `selection` is absent if they hold
  // it. The row's tokens below `end` were scouted.
  SFI_DEVICE static float run(const Args<sfi_decode_params>& p, const sfi_tensor& selection, int b,
                              int h, int query, int32_t slot, int32_t end, Storage& storage) {
    const auto heads = static_cast<int>(p.cache.k.shape[2]);
    const int queries = static_cast<int>(p.q.shape[2]) / heads;
    const float* logits = at<float>(p.step.group_logits, b * heads + h, query / 4) + query % 4;
    const float margin = read<float>(p.step.unread_logits, b, h * queries + query);
    const int32_t groups = (end + kGroup - 1) / kGroup;
    Softmax total;
    for (int32_t first = 0; first < groups; first += kPassGroups) {
      float x[kBatch];
      SFI_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int place = i * Threads + hw::thread();
        x[i] = first + place < groups ? hw::load(logits + 4 * (first + place)) : 0;
        hw::store(storage.read + place, 0);
      }
      const auto count_read = [&](int32_t index) {
        const int32_t place = index / kGroup - first;
        if (within(index, end - 1) && within(place, kPassGroups - 1))
          hw::atomic_add(storage.read + place, 1);
      };
      hw::sync_block();  // the counts are zero
      for_entries<Threads>(p.indices, b, h, count_read);
      for_entries<Threads>(selection, slot, h, count_read);
      hw::sync_block();  // the counts are there
      SFI_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int place = i * Threads + hw::thread();
        if (first + place >= groups) break;
        const int32_t unread =
            lesser(end - (first + place) * kGroup, kGroup) - hw::load(storage.read + place);
        x[i] -= margin;
        if (p.softcap > 0) x[i] = tanhf(x[i] / p.softcap) * p.softcap;
        if (unread > 0) total.add({x[i], static_cast<float>(unread)});
      }
    }
    total = total.across_lanes();
    if (lane() == 0) hw::store(storage.totals + warp(), total);
    hw::sync_block();  // all warps' totals are there
    total = lane() < kWarps ? hw::load(storage.totals + lane()) : Softmax{};
    return total.across_lanes().lse() + kUnreadBoost;
  }
};

}  // namespace sfi::cuda
