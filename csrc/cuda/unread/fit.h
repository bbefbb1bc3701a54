// A slow step's fit of values to keys. A block takes 16 channels of the keys, and with them 16 rows
// of the slope. A thread takes one sample's key, and then a share of one channel of the values.
#pragma once

#include "cuda/common.h"

namespace sfi::cuda {

struct ValueFit {
  struct Params : FitParams {
    int32_t* fault;
  };
  static constexpr int kThreads = kFitSamples, kChannels = 16;
  static constexpr int kValueLanes = 4;  // that share a channel of the values

  struct Storage {
    float4 keys[kChannels / 4][kFitSamples];  // centred
    const char* values[kFitSamples];
    float scales[kFitSamples];  // of the values
    float scratch[kThreads / kWarp];
  };

  // The blocks of a head.
  static int32_t pieces(const FitParams& p) {
    return static_cast<int32_t>(p.cache.k.shape[3] / kChannels);
  }

  SFI_DEVICE static void run(const Params& p, const StepInfo& step, int b, int h, int piece) {
    const int first = piece * kChannels;
    const int32_t slot = checked_slot(step, p.value_fit, b);
    if (slot < 0) return report(p.fault, SFI_FAULT_PAGE);
    const int32_t length = read<int32_t>(p.cache.seq_lens, b);
    const bool is_good = within(length, capacity(p.cache));
    if (!is_good) report(p.fault, SFI_FAULT_LENGTH);
    const int32_t n = is_good ? p.samples(length) : 0;
    if (first == 0 && hw::thread() == 0) count(step, SFI_BYTES_READ, n * token_bytes(p.cache));

    auto& storage = *hw::shared<Storage>();
    float key[kChannels] = {}, missing = is_good ? 0 : 1;
    if (hw::thread() < n && !sample(p, b, h, p.position(hw::thread(), length), first, key, storage))
      missing = 1;
    // A bad length or page makes the whole fit NaN.
    const bool is_whole = block_sum<kThreads>(missing, storage.scratch) == 0;
    const float inverse = !is_whole ? kNan : n ? 1.f / n : 0;
    char* fit = at(p.value_fit, slot, h);
    centre(p, key, inverse, first, fit, storage);
    if (!present(p.cache.v)) return;
    hw::sync_block();  // the centred keys are there
    for (int c = hw::thread() / kValueLanes; c < p.cache.v.shape[3]; c += kThreads / kValueLanes) {
      with_cache_dtype(p.cache.v.dtype, [&](auto dtype) {
        regress(p, dtype, is_whole ? n : 0, inverse, first, c, fit, storage);
      });
    }
  }

 private:
  SFI_DEVICE static void put(const Params& p, char* fit, int row, int channel, float x) {
    char* to = fit + row * byte_stride(p.value_fit, 2);
    if (p.value_fit.dtype == SFI_FLOAT32)
      return hw::store(reinterpret_cast<float*>(to) + channel, x);
    hw::store(reinterpret_cast<uint16_t*>(to) + channel,
              static_cast<uint16_t>(narrow_pair(SFI_BFLOAT16, x, 0)));
  }

  SFI_DEVICE static bool sample(const Params& p, int b, int h, int32_t position, int first,
                                float (&key)[kChannels], Storage& storage) {
    const int place = hw::thread();
    const char* row = checked_key(p.cache, b, h, position);
    if (!row) return report(p.fault, SFI_FAULT_PAGE), false;
    const sfi_tensor& table = p.cache.block_table;
    if (present(p.cache.v)) {
      hw::store(storage.values + place, checked_token(p.cache.v, table, b, h, position));
      hw::store(storage.scales + place, checked_scale(p.scales, table, b, h, position, true));
    }
    const float scale = checked_scale(p.scales, table, b, h, position);
    SFI_UNROLL
    for (int c = 0; c < kChannels; c += 8) {
      float x[8];
      load_eight(p.cache.k.dtype, row, scale, first + c, x);
      SFI_UNROLL
      for (int i = 0; i < 8; ++i) key[c + i] = x[i];
    }
    return true;
  }

  SFI_DEVICE static void centre(const Params& p, float (&key)[kChannels], float inverse, int first,
                                char* fit, Storage& storage) {
    SFI_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      const float mean = block_sum<kThreads>(key[c], storage.scratch) * inverse;
      const float size = sqrtf(block_sum<kThreads>(key[c] * key[c], storage.scratch) * inverse);
      key[c] -= mean;
      if (hw::thread() != 0) continue;
      put(p, fit, kKeySize, first + c, size);
      // For MLA the keys' mean is also the values'.
      if (!present(p.cache.v)) put(p, fit, kValueMean, first + c, mean);
    }
    SFI_UNROLL
    for (int c = 0; c < kChannels; c += 4)
      hw::store(&storage.keys[c / 4][hw::thread()], {key[c], key[c + 1], key[c + 2], key[c + 3]});
  }

  // Values are measured from the last sample, so that one pass loses no precision to their mean.
  SFI_DEVICE static void regress(const Params& p, int32_t dtype, int32_t n, float inverse,
                                 int first, int channel, char* fit, const Storage& storage) {
    constexpr int kBatch = 8;  // loads that a thread has in flight
    const auto value = [&](int i) {
      return load_channel(dtype, hw::load(storage.values + i), channel) *
             (dtype == SFI_FLOAT8_E4M3 ? hw::load(storage.scales + i) : 1);
    };
    const float origin = n ? value(n - 1) : 0;
    float sum = 0, squares = 0;
    float4 slope[kChannels / 4] = {};
    SFI_UNROLL_BY(1)
    for (int base = lane() % kValueLanes; base < n; base += kBatch * kValueLanes) {
      float x[kBatch];
      SFI_UNROLL
      for (int i = 0; i < kBatch; ++i) x[i] = value(lesser(base + i * kValueLanes, n - 1));
      SFI_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int place = base + i * kValueLanes;
        const float shift = place < n ? x[i] - origin : 0;
        sum += shift, squares += shift * shift;
        SFI_UNROLL
        for (int c = 0; c < kChannels / 4; ++c)
          add_scaled(slope[c], shift, hw::load(&storage.keys[c][place]));
      }
    }
    const auto mean_of = [&](float own) { return warp_sum<kValueLanes>(own) * inverse; };
    const bool is_leader = lane() % kValueLanes == 0;
    SFI_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      const float4 four = slope[c / 4];
      const float own[4] = {four.x, four.y, four.z, four.w}, total = mean_of(own[c % 4]);
      if (is_leader) put(p, fit, kSlope + first + c, channel, total);
    }
    const float mean = mean_of(sum), variance = mean_of(squares) - mean * mean;
    if (first != 0 || !is_leader) return;
    put(p, fit, kValueMean, channel, origin + mean);
    put(p, fit, kValueDeviation, channel, sqrtf(greater(0.f, variance)));
  }
};

}  // namespace sfi::cuda
