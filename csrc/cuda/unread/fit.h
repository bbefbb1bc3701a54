// A slow step's fit of values to keys. A block takes 16 channels of the keys, and with them 16 rows
// of the slope, for which each thread takes a channel of the values.
#pragma once

#include "cuda/common.h"

namespace sfi::cuda {

struct ValueFit {
  struct Params : Args<FitParams> {
    int32_t* fault;
  };
  static constexpr int kThreads = 256, kChannels = 16;
  static constexpr int kTurns = kFitSamples / kThreads;
  static_assert(kFitSamples % kThreads == 0);

  struct Storage {
    float4 keys[kChannels / 4][kFitSamples];  // centred
    const char* values[kFitSamples];
    float scales[kFitSamples];  // of the values
    float scratch[kThreads / kWarp];
  };

  static int64_t blocks(const FitParams& p) {
    return p.cache.seq_lens.shape[0] * p.cache.k.shape[2] * p.cache.k.shape[3] / kChannels;
  }

  SFI_DEVICE static void run(const Params& p, int block) {
    const auto heads = static_cast<int>(p.cache.k.shape[2]),
               parts = static_cast<int>(p.cache.k.shape[3]) / kChannels;
    const int b = block / parts / heads, h = block / parts % heads;
    const int first = block % parts * kChannels;
    if (!row_enabled(p.rows, b)) return;
    const int32_t slot = checked_slot(p.step, p.value_fit, b);
    if (slot < 0) return report(p.fault, SFI_FAULT_PAGE);
    const int32_t length = read<int32_t>(p.cache.seq_lens, b);
    const bool is_good = within(length, capacity(p.cache));
    if (!is_good) report(p.fault, SFI_FAULT_LENGTH);
    const int32_t n = is_good ? p.samples(length) : 0;
    if (first == 0 && hw::thread() == 0) count(p.step, SFI_BYTES_READ, n * token_bytes(p.cache));

    auto& storage = *hw::shared<Storage>();
    float keys[kTurns][kChannels] = {}, missing = is_good ? 0 : 1;
    SFI_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const int i = turn * kThreads + hw::thread();
      if (i < n && !sample(p, b, h, p.position(i, length), first, keys[turn], i, storage))
        missing = 1;
    }
    // A bad length or page makes the whole fit NaN.
    const bool is_whole = block_sum<kThreads>(missing, storage.scratch) == 0;
    const float inverse = !is_whole ? kNan : n ? 1.f / n : 0;
    char* fit = at(p.value_fit, slot, h);
    centre(p, keys, n, inverse, first, fit, storage);
    if (!present(p.cache.v)) return;
    hw::sync_block();  // the centred keys are there
    for (int c = hw::thread(); c < p.cache.v.shape[3]; c += kThreads)
      regress(p, is_whole ? n : 0, inverse, first, c, fit, storage);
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
                                float (&key)[kChannels], int place, Storage& storage) {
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

  SFI_DEVICE static void centre(const Params& p, float (&keys)[kTurns][kChannels], int32_t n,
                                float inverse, int first, char* fit, Storage& storage) {
    SFI_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      float sum = 0, squares = 0;
      SFI_UNROLL
      for (int turn = 0; turn < kTurns; ++turn)
        sum += keys[turn][c], squares += keys[turn][c] * keys[turn][c];
      const float mean = block_sum<kThreads>(sum, storage.scratch) * inverse;
      const float size = sqrtf(block_sum<kThreads>(squares, storage.scratch) * inverse);
      SFI_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) keys[turn][c] -= mean;
      if (hw::thread() != 0) continue;
      put(p, fit, kKeySize, first + c, size);
      // For MLA the keys' mean is also the values'.
      if (!present(p.cache.v)) put(p, fit, kValueMean, first + c, mean);
    }
    SFI_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const int i = turn * kThreads + hw::thread();
      SFI_UNROLL
      for (int c = 0; c < kChannels; c += 4) {
        const float* x = keys[turn] + c;
        if (i < n) hw::store(&storage.keys[c / 4][i], {x[0], x[1], x[2], x[3]});
      }
    }
  }

  // Values are measured from the last sample, so that one pass loses no precision to their mean.
  SFI_DEVICE static void regress(const Params& p, int32_t n, float inverse, int first, int channel,
                                 char* fit, const Storage& storage) {
    const auto value = [&](int i) {
      return load_channel(p.cache.v.dtype, hw::load(storage.values + i), channel) *
             hw::load(storage.scales + i);
    };
    const float origin = n ? value(n - 1) : 0;
    float sum = 0, squares = 0, slope[kChannels] = {};
    SFI_UNROLL_BY(4)
    for (int i = 0; i < n; ++i) {
      const float x = value(i) - origin;
      sum += x, squares += x * x;
      SFI_UNROLL
      for (int c = 0; c < kChannels; c += 4) {
        const float4 k = hw::load(&storage.keys[c / 4][i]);
        slope[c] += k.x * x, slope[c + 1] += k.y * x;
        slope[c + 2] += k.z * x, slope[c + 3] += k.w * x;
      }
    }
    SFI_UNROLL
    for (int c = 0; c < kChannels; ++c)
      put(p, fit, kSlope + first + c, channel, slope[c] * inverse);
    if (first != 0) return;
    const float mean = sum * inverse;
    put(p, fit, kValueMean, channel, origin + mean);
    put(p, fit, kValueDeviation, channel, sqrtf(greater(0.f, squares * inverse - mean * mean)));
  }
};

}  // namespace sfi::cuda
