// The value of a fast step's extra key. It is found beside the scout's top-k, by a block for each
// query.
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
  };

  SFI_DEVICE static void run(const Args<sfi_scout_params>& p, const sfi_tensor& value_fit,
                             int block) {
    const auto q_heads = static_cast<int>(p.q.shape[2]), dim = static_cast<int>(p.q.shape[3]);
    const int queries = q_heads / static_cast<int>(p.cache.k.shape[2]);
    const int b = block / q_heads, head = block % q_heads;
    if (!row_enabled(p.step.fast, b)) return;
    const int32_t slot = checked_slot(p.step, value_fit, b);
    if (slot < 0) return;  // The scan has reported the fault.
    if (head % queries == 0 && hw::thread() == 0)
      count(p.step, SFI_BYTES_READ, fit_bytes(p.cache, value_fit));

    auto& storage = *hw::shared<Storage>();
    const char* fit = at(value_fit, slot, head / queries);
    const int64_t stride = byte_stride(value_fit, 2), item = item_bytes(value_fit);
    const auto entry = [&](FitRow row, int c) {
      return load_channel(value_fit.dtype, fit + row * stride, c);
    };
    for (int c = hw::thread(); c < dim; c += Threads)
      hw::store(storage.q + c, load_channel(p.q.dtype, at(p.q, b, 0, head), c) * p.scale);

    const bool has_slope = present(p.cache.v);
    const auto v_dim = static_cast<int>(p.step.unread_values.shape[2]);
    for (int first = 0; first < v_dim; first += kPassChannels, fit += kPassChannels * item) {
      const int channels = lesser(v_dim - first, kPassChannels);
      hw::sync_block();  // q is there, and the last pass has finished with the parts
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
        const Four x = hw::load(reinterpret_cast<const Four*>(slope + row * stride) + c);
        add_scaled(sum, hw::load(storage.q + row), widened(x));
      }
      hw::store(&storage.parts[warp()][c], sum);
    }
  }
};

}  // namespace sfi::cuda
