// sfi_sketch_keys. One block builds one record: first a thread for each channel, then for each
// token.
#include <algorithm>

#include "common/backend.h"
#include "common/scout.h"
#include "cuda/common.h"
#include "cuda/launch.h"

namespace sfi::cuda {

struct SketchParams : Args<sfi_sketch_params> {
  int32_t* fault;
  int32_t groups;  // the most that a row can have to build
};

struct BuildSketch {
  using Params = SketchParams;
  static constexpr const char* kName = "sketch";
  static constexpr int kThreads = kGroup, kResident = 4;

  struct Storage {
    const char* keys[kGroup];
    float2 statistics[SFI_MAX_MLA_DIM];  // mean and deviation
    int32_t wide[kFine];                 // the fine channels
    float second[kFine];                 // their second deviations
    int32_t scratch[kThreads / kWarp];
  };

  // What the first bit leaves of x.
  SFI_DEVICE static float left_over(float x, float2 channel) {
    const float rest = x - channel.x;
    return rest > 0 ? rest - channel.y : rest + channel.y;
  }

  // How many channels are wider than c, or as wide and lower. Comparing bits orders NaN too.
  SFI_DEVICE static int rank(const Storage& storage, int c, int dim) {
    const auto width = [&](int i) {
      return bit_cast<uint32_t>(hw::load(storage.statistics + i).y);
    };
    const uint32_t own = width(c);
    int ahead = 0;
    for (int i = 0; i < dim; ++i) ahead += width(i) + (i < c) > own;
    return ahead;
  }

  SFI_DEVICE static void run(const Params& p) {
    const auto heads = static_cast<int>(p.cache.k.shape[2]),
               dim = static_cast<int>(p.cache.k.shape[3]);
    const int h = hw::block() % heads, b = hw::block() / heads / p.groups, t = hw::thread();
    const int32_t length = read<int32_t>(p.cache.seq_lens, b), dtype = p.cache.k.dtype;
    if (!within(length, capacity(p.cache))) return report(p.fault, SFI_FAULT_LENGTH);
    const int32_t last = present(p.step.counts) ? read<int32_t>(p.step.counts, b) : p.last;
    const Groups groups = groups_to_build(length, last, p.recent);
    const int32_t group = groups.begin + hw::block() / heads % p.groups;
    if (group >= groups.end) return;

    auto& storage = *hw::shared<Storage>();
    const int32_t count = lesser(length - group * kGroup, kGroup);
    const char* key = checked_key(p.cache, b, h, group * kGroup + lesser(t, count - 1));
    const int32_t record = read<int32_t>(p.sketch.table, b, group);
    const int32_t bad = !key || !within(record, p.sketch.records.shape[0] - 1);
    hw::store(storage.keys + t, key);
    if (block_sum<kThreads>(bad, storage.scratch)) return report(p.fault, SFI_FAULT_PAGE);

    if (t == 0) cuda::count(p.step, SFI_BYTES_READ, count * key_bytes(p.cache));

    const auto average = [&](int c, auto term) {
      float sum = 0;
      SFI_UNROLL_BY(8)
      for (int i = 0; i < count; ++i)
        sum += term(load_channel(dtype, hw::load(storage.keys + i), c));
      return __bfloat162float(__float2bfloat16_rn(sum / count));
    };
    uint32_t* words = at<uint32_t>(p.sketch.records, record, h);
    for (int c = t; c < dim; c += kThreads) {
      const float mean = average(c, [](float x) { return x; });
      const float deviation = average(c, [&](float x) { return fabsf(x - mean); });
      hw::store(storage.statistics + c, {mean, deviation});
      hw::store(words + c, narrow_pair(SFI_BFLOAT16, deviation, mean));
    }
    hw::sync_block();  // the statistics are there

    const int channels = record_channels(p.sketch);
    if (channels > dim) {
      for (int c = t; c < dim; c += kThreads) {
        const int place = rank(storage, c, dim);
        if (place >= kFine) continue;
        const float2 channel = hw::load(storage.statistics + c);
        const float second = average(c, [&](float x) { return fabsf(left_over(x, channel)); });
        hw::store(storage.wide + place, c), hw::store(storage.second + place, second);
        hw::store(words + dim + place, c << 16 | narrow_pair(SFI_BFLOAT16, second, 0));
      }
      hw::sync_block();  // the fine channels are there
    }

    auto* bytes = reinterpret_cast<uint8_t*>(words + channels) + t;
    float square = 0, overlap = 0;
    for (int c = 0; c < dim; c += 8, bytes += kGroup) {
      float x[8];
      load_eight(dtype, key, c, x);
      uint32_t signs = 0;
      SFI_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float2 channel = hw::load(storage.statistics + c + i);
        const float rest = x[i] - channel.x;
        signs |= uint32_t{rest > 0} << i;
        square += rest * rest, overlap += fabsf(rest) * channel.y;
      }
      hw::store(bytes, static_cast<uint8_t>(t < count ? signs : 0));
    }
    for (int first = 0; first < channels - dim; first += 8, bytes += kGroup) {
      uint32_t signs = 0;
      SFI_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int c = hw::load(storage.wide + first + i);
        const float2 channel = hw::load(storage.statistics + c);
        const float x = load_channel(dtype, key, c), second = hw::load(storage.second + first + i);
        const bool above = left_over(x, channel) > 0;
        signs |= uint32_t{above} << i, overlap += (x - channel.x) * (above ? second : -second);
      }
      hw::store(bytes, static_cast<uint8_t>(t < count ? signs : 0));
    }
    const float gain = square / (overlap * kGainUnit);  // NaN for a key that is the mean
    hw::store(bytes, static_cast<uint8_t>(t < count && gain > 0 ? fminf(gain, 255) + 0.5f : 0));
  }
};

void check(const sfi_sketch_params& p) { require_aligned("k_cache", p.cache.k); }

size_t workspace_bytes(const sfi_context&, const Args<sfi_sketch_params>&) { return 0; }

void run(const sfi_context& context, const Args<sfi_sketch_params>& p) {
  const Scope scope(context, "sfi_cuda::sketch_tokens");
  const int64_t groups = std::clamp<int64_t>(ceil_div(capacity(p.cache), kGroup), 1,
                                             ceil_div(std::max(p.last - 1, 0), kGroup) + 1);
  launch<BuildSketch>(context, p.cache.seq_lens.shape[0] * p.cache.k.shape[2] * groups,
                      sizeof(BuildSketch::Storage),
                      {p, context.fault, static_cast<int32_t>(groups)});
}

}  // namespace sfi::cuda
