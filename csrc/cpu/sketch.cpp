// Builds the sketch's records.
#include "common/scout.h"

#include <algorithm>

#include "common/backend.h"
#include "common/counters.h"
#include "cpu/isa.h"
#include "cpu/paging.h"
#include "cpu/threads.h"

namespace sfi::cpu {
namespace {

void build(const Kernels& simd, const sfi_sketch_params& p, int64_t b, int64_t h, int32_t group) {
  const auto dim = static_cast<int32_t>(p.cache.k.shape[3]);
  const int32_t count = std::min(*at<int32_t>(p.cache.seq_lens, b) - group * kGroup, kGroup);
  const char* keys[kGroup];
  float scales[kGroup];
  for (int32_t t = 0; t < count; ++t) {
    keys[t] = key_at(p.cache, b, h, group * kGroup + t);
    scales[t] = scale_at(p.scales, p.cache.block_table, b, h, group * kGroup + t);
  }
  auto* words = at<uint32_t>(p.sketch.records, *at<int32_t>(p.sketch.table, b, group), h);
  simd.build_record(
      {p.cache.k.dtype, dim, count, record_channels(p.sketch) > dim, keys, scales, words});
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
