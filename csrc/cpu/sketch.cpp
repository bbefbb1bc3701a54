// Builds the sketch's records.
#include "common/scout.h"

#include <cmath>
#include <cstring>

#include "common/backend.h"
#include "common/counters.h"
#include "cpu/isa.h"
#include "cpu/paging.h"
#include "cpu/threads.h"

namespace sfi::cpu {
namespace {

// Rounds `x` to bfloat16, and returns its bits.
uint32_t narrow(float& x) {
  uint32_t bits;
  std::memcpy(&bits, &x, 4);
  bits = std::isnan(x) ? 0x7fc00000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  std::memcpy(&x, &bits, 4);
  return bits >> 16;
}

void build(const Kernels& simd, const sfi_sketch_params& p, int64_t b, int64_t h, int32_t group) {
  const sfi_tensor& k = p.cache.k;
  const auto dim = static_cast<int32_t>(k.shape[3]);
  const int32_t count = std::min(*at<int32_t>(p.cache.seq_lens, b) - group * kGroup, kGroup);
  float key[SFI_MAX_MLA_DIM], mean[SFI_MAX_MLA_DIM] = {}, deviation[SFI_MAX_MLA_DIM] = {};
  const auto for_keys = [&](auto use) {
    for (int32_t t = 0; t < count; ++t) {
      simd.widen(k.dtype, key_at(p.cache, b, h, group * kGroup + t), dim, key);
      use(t);
    }
  };

  auto* words = at<uint32_t>(p.sketch.records, *at<int32_t>(p.sketch.table, b, group), h);
  for_keys([&](int32_t) {
    for (int32_t c = 0; c < dim; ++c) mean[c] += key[c];
  });
  for (int32_t c = 0; c < dim; ++c) words[c] = narrow(mean[c] /= count) << 16;
  for_keys([&](int32_t) {
    for (int32_t c = 0; c < dim; ++c) deviation[c] += std::abs(key[c] - mean[c]);
  });
  for (int32_t c = 0; c < dim; ++c) words[c] |= narrow(deviation[c] /= count);

  // The fine channels: the widest first, and among equals the lowest.
  const int32_t channels = record_channels(p.sketch), fine = channels - dim;
  uint32_t order[SFI_MAX_MLA_DIM], wide[kFine];
  float second[kFine] = {};
  const auto left_over = [&](int32_t i) {
    const float rest = key[wide[i]] - mean[wide[i]];
    return rest > 0 ? rest - deviation[wide[i]] : rest + deviation[wide[i]];
  };
  if (fine) {
    for (int32_t c = 0; c < dim; ++c) order[c] = ~words[c] << 16 | c;
    std::partial_sort(order, order + kFine, order + dim);
    for (int32_t i = 0; i < kFine; ++i) wide[i] = order[i] & 0xffff;
    for_keys([&](int32_t) {
      for (int32_t i = 0; i < kFine; ++i) second[i] += std::abs(left_over(i));
    });
    for (int32_t i = 0; i < kFine; ++i) words[dim + i] = wide[i] << 16 | narrow(second[i] /= count);
  }

  auto* bytes = reinterpret_cast<uint8_t*>(words + channels);
  std::memset(bytes, 0, (channels / 8 + 1) * kGroup);
  for_keys([&](int32_t t) {
    float squares[8] = {}, overlaps[8] = {}, square = 0, overlap = 0;
    for (int32_t i = 0; i < fine; ++i) {
      const bool above = left_over(i) > 0;
      overlaps[i % 8] += (key[wide[i]] - mean[wide[i]]) * second[i] * (2 * above - 1);
      bytes[(dim + i) / 8 * kGroup + t] |= above << i % 8;
    }
    for (int32_t c = 0; c < dim; c += 8) {
      uint32_t signs = 0;
      for (int32_t i = 0; i < 8; ++i) {
        const float rest = key[c + i] - mean[c + i];
        squares[i] += rest * rest, overlaps[i] += std::abs(rest) * deviation[c + i];
      }
      for (int32_t i = 0; i < 8; ++i) signs |= uint32_t{key[c + i] > mean[c + i]} << i;
      bytes[c / 8 * kGroup + t] = static_cast<uint8_t>(signs);
    }
    for (int32_t i = 0; i < 8; ++i) square += squares[i], overlap += overlaps[i];
    const float gain = square / (overlap * kGainUnit);  // NaN for a key that is the mean
    bytes[channels / 8 * kGroup + t] =
        gain > 0 ? static_cast<uint8_t>(std::min(gain, 255.f) + 0.5f) : 0;
  });
}

}  // namespace

void check(const sfi_sketch_params& p) {
  const sfi_cache& cache = p.cache;
  for (int64_t b = 0; b < cache.seq_lens.shape[0]; ++b) {
    const int32_t length = checked_seq_len(cache.k, cache.block_table, cache.seq_lens, b);
    const auto [begin, end] = groups_to_build(length, p.last, p.recent);
    check_pages(cache.k, cache.block_table, b, begin * kGroup, std::min(end * kGroup, length));
    check_records(p.sketch, b, begin, end);
  }
}

size_t workspace_bytes(const sfi_context&, const Args<sfi_sketch_params>&) { return 0; }

void run(const sfi_context& context, const Args<sfi_sketch_params>& p) {
  const Kernels& simd = kernels();
  const sfi_cache& cache = p.cache;
  const int64_t batch = cache.seq_lens.shape[0], heads = cache.k.shape[2];
  const auto groups = [&](int64_t b) {
    const int32_t last = present(p.step.counts) ? *at<int32_t>(p.step.counts, b) : p.last;
    return groups_to_build(*at<int32_t>(cache.seq_lens, b), last, p.recent);
  };
  int64_t most = 0, total = 0;
  for (int64_t b = 0; b < batch; ++b) {
    const auto [begin, end] = groups(b);
    if (begin >= end) continue;
    most = std::max<int64_t>(most, end - begin), total += end - begin;
    const int32_t keys = std::min(end * kGroup, *at<int32_t>(cache.seq_lens, b)) - begin * kGroup;
    count(p.step, SFI_BYTES_READ, keys * heads * key_bytes(cache));
  }
  const int64_t bytes = total * heads * kGroup * cache.k.shape[3] * 16;
  for_each(context, batch * most * heads, bytes, [&](int64_t i, int32_t) {
    const int64_t b = i / heads / most;
    const auto [begin, end] = groups(b);
    const auto group = static_cast<int32_t>(begin + i / heads % most);
    if (group < end) build(simd, p, b, i % heads, group);
  });
}

}  // namespace sfi::cpu
