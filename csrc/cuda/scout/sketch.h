// One block builds one record of the sketch: first a warp for each eight channels, then a thread
// for each token.
#pragma once

#include "common/scout.h"
#include "cuda/common.h"

namespace sfi::cuda {

constexpr int kSketchThreads = 256;

class RecordBuilder {
 public:
  struct Storage {
    const char* keys[kGroup];
    float scales[kGroup];
    float2 statistics[SFI_MAX_MLA_DIM];  // mean and deviation
    float seconds[SFI_MAX_MLA_DIM];      // the deviation that the first bit leaves
    int32_t wide[kFine];                 // the fine channels
    int32_t scratch[kSketchThreads / kWarp];
  };

  SFI_DEVICE RecordBuilder(const sfi_cache& cache, const sfi_tensor& scales,
                           const sfi_sketch& sketch)
      : cache_(cache), scales_(scales), sketch_(sketch), dim_(static_cast<int>(cache.k.shape[3])) {}

  SFI_DEVICE void build(const StepInfo& step, int32_t* fault, int b, int h, int32_t group,
                        int32_t length) {
    const int t = hw::thread() % kGroup;
    count_ = lesser(length - group * kGroup, kGroup);
    const int32_t position = group * kGroup + lesser(t, count_ - 1);
    const char* key = checked_key(cache_, b, h, position);
    const int32_t record = read<int32_t>(sketch_.table, b, group);
    const int32_t bad = !key || !within(record, sketch_.records.shape[0] - 1);
    if (hw::thread() < kGroup) {
      hw::store(storage_.keys + t, key);
      hw::store(storage_.scales + t, checked_scale(scales_, cache_.block_table, b, h, position));
    }
    if (block_sum<kSketchThreads>(bad, storage_.scratch)) return report(fault, SFI_FAULT_PAGE);
    if (hw::thread() == 0) count(step, SFI_BYTES_READ, count_ * key_bytes(cache_));

    words_ = at<uint32_t>(sketch_.records, record, h);
    for (int c = 8 * warp(); c < dim_; c += 8 * kSketchThreads / kWarp) describe(c);
    hw::sync_block();  // the statistics are there
    if (is_fine()) {
      choose_fine_channels();
      hw::sync_block();  // the fine channels are there
    }
    if (hw::thread() < kGroup)
      with_cache_dtype(cache_.k.dtype, [&](auto dtype) { encode(dtype, key); });
  }

 private:
  static constexpr int kLaneTokens = kGroup / kWarp;

  SFI_DEVICE bool is_fine() const { return record_channels(sketch_) > dim_; }

  SFI_DEVICE float scale(int32_t dtype, int token) const {
    return dtype == SFI_FLOAT8_E4M3 ? hw::load(storage_.scales + token) : 1;
  }

  // What the first bit leaves of x.
  SFI_DEVICE static float left_over(float x, float2 channel) {
    const float rest = x - channel.x;
    return rest > 0 ? rest - channel.y : rest + channel.y;
  }

  // The statistics of channels c to c + 7.
  SFI_DEVICE void describe(int c) const {
    float x[kLaneTokens][8];
    with_cache_dtype(cache_.k.dtype, [&](auto dtype) {
      SFI_UNROLL
      for (int t = 0; t < kLaneTokens; ++t) {
        const int token = t * kWarp + lane();
        load_eight(dtype, hw::load(storage_.keys + token), scale(dtype, token), c, x[t]);
      }
    });
    const float inverse = 1 / static_cast<float>(count_);
    float2 own{};  // Lane i keeps channel c + i.
    float own_second = 0;
    SFI_UNROLL
    for (int i = 0; i < 8; ++i) {
      const auto average = [&](auto term) {
        float sum = 0;
        SFI_UNROLL
        for (int t = 0; t < kLaneTokens; ++t)
          sum += t * kWarp + lane() < count_ ? term(x[t][i]) : 0;
        return __bfloat162float(__float2bfloat16_rn(warp_sum(sum) * inverse));
      };
      const float mean = average([](float y) { return y; });
      const float2 channel{mean, average([&](float y) { return fabsf(y - mean); })};
      const float second = average([&](float y) { return fabsf(left_over(y, channel)); });
      if (lane() == i) own = channel, own_second = second;
    }
    if (lane() >= 8) return;
    c += lane();
    hw::store(storage_.statistics + c, own), hw::store(storage_.seconds + c, own_second);
    hw::store(words_ + c, narrow_pair(SFI_BFLOAT16, own.y, own.x));
  }

  // The widest channels, and of equal ones the lowest. Comparing bits orders NaN too.
  SFI_DEVICE void choose_fine_channels() const {
    const auto width = [&](int i) {
      return bit_cast<uint32_t>(hw::load(storage_.statistics + i).y);
    };
    for (int c = hw::thread(); c < dim_; c += kSketchThreads) {
      const uint32_t own = width(c);
      int place = 0;
      for (int i = 0; i < dim_; ++i) place += width(i) + (i < c) > own;
      if (place >= kFine) continue;
      hw::store(storage_.wide + place, c);
      hw::store(words_ + dim_ + place,
                c << 16 | narrow_pair(SFI_BFLOAT16, hw::load(storage_.seconds + c), 0));
    }
  }

  // The signs and the gain of this thread's token.
  SFI_DEVICE void encode(int32_t dtype, const char* key) const {
    const bool exists = hw::thread() < count_;
    auto* bytes = reinterpret_cast<uint8_t*>(words_ + record_channels(sketch_)) + hw::thread();
    const float own_scale = scale(dtype, hw::thread());
    float square = 0, overlap = 0;
    SFI_UNROLL_BY(2)
    for (int c = 0; c < dim_; c += 8, bytes += kGroup) {
      float x[8];
      load_eight(dtype, key, own_scale, c, x);
      uint32_t signs = 0;
      SFI_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float2 channel = hw::load(storage_.statistics + c + i);
        const float rest = x[i] - channel.x;
        signs |= uint32_t{rest > 0} << i;
        square += rest * rest, overlap += fabsf(rest) * channel.y;
      }
      hw::store(bytes, static_cast<uint8_t>(exists ? signs : 0));
    }
    SFI_UNROLL_BY(1)
    for (int first = 0; is_fine() && first < kFine; first += 8, bytes += kGroup) {
      uint32_t signs = 0;
      SFI_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int c = hw::load(storage_.wide + first + i);
        const float2 channel = hw::load(storage_.statistics + c);
        const float x = load_channel(dtype, key, c) * own_scale,
                    second = hw::load(storage_.seconds + c);
        const bool above = left_over(x, channel) > 0;
        signs |= uint32_t{above} << i, overlap += (x - channel.x) * (above ? second : -second);
      }
      hw::store(bytes, static_cast<uint8_t>(exists ? signs : 0));
    }
    const float gain = square / (overlap * kGainUnit);  // NaN for a key that is the mean
    hw::store(bytes, static_cast<uint8_t>(exists && gain > 0 ? fminf(gain, 255) + 0.5f : 0));
  }

  Storage& storage_ = *hw::shared<Storage>();
  const sfi_cache& cache_;
  const sfi_tensor& scales_;
  const sfi_sketch& sketch_;
  const int dim_;
  int32_t count_;
  uint32_t* words_;
};

}  // namespace sfi::cuda
