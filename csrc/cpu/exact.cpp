// The ring of an fp8 cache's latest keys, and the corrections that attention takes from it.
#include <cstring>

#include "common/backend.h"
#include "cpu/isa.h"
#include "cpu/paging.h"
#include "cpu/threads.h"

namespace sfi::cpu {
namespace {

using Params = Args<ExactParams>;

int32_t seq_len(const Params& p, int64_t b) { return *at<int32_t>(p.cache.seq_lens, b); }

char* entry(const Params& p, int64_t b, int64_t h, int64_t position) {
  return at(p.exact_keys, slot_of(p.step.slots, b), position % SFI_EXACT_KEYS, h);
}

int32_t corrected_tokens(const Params& p, int64_t b) {
  if (!present(p.q) || !has_token(p.step, b)) return 0;
  const int32_t start = enabled(p.slow, b) ? 0 : *at<int32_t>(p.recent_start, b);
  return std::min(seq_len(p, b) - start, kExactTokens);
}

int64_t query_floats(const Params& p) {
  return present(p.q) ? p.step.corrections.shape[2] * p.q.shape[3] : 0;
}

void store(const Params& p, int64_t b, int64_t h) {
  const int64_t n = p.k.shape[1], length = seq_len(p, b);
  const int64_t count =
      present(p.step.counts) ? *at<int32_t>(p.step.counts, b) : std::min(n, length);
  for (int64_t back = std::min<int64_t>(count, SFI_EXACT_KEYS); back > 0; --back)
    std::memcpy(entry(p, b, h, length - back), at(p.k, b, n - back, h), row_bytes(p.k));
}

void correct(const Params& p, int64_t b, int64_t h, float* q) {
  const Kernels& simd = kernels();
  const auto queries = static_cast<int32_t>(p.step.corrections.shape[2]);
  const auto dim = static_cast<int32_t>(p.q.shape[3]), q_len = static_cast<int32_t>(p.q.shape[1]);
  for (int32_t r = 0; r < queries; ++r)
    simd.widen(p.q.dtype, at(p.q, b, r % q_len, (h * queries + r) / q_len), dim, 1, q + r * dim);
  float* out = at<float>(p.step.corrections, b, h);
  std::fill_n(out, queries * kExactTokens, 0.f);
  const int32_t length = seq_len(p, b), first = length - corrected_tokens(p, b);
  for (int32_t position = first; position < length; ++position) {
    for (int64_t line = 0; line < row_bytes(p.exact_keys); line += 64)
      __builtin_prefetch(entry(p, b, h, position) + line);
    __builtin_prefetch(key_at(p.cache, b, h, position));
  }
  for (int32_t position = first; position < length; ++position) {
    simd.correct({p.q.dtype, dim, queries, q, entry(p, b, h, position),
                  key_at(p.cache, b, h, position),
                  scale_at(p.scales, p.cache.block_table, b, h, position),
                  out + position - length + kExactTokens, kExactTokens});
  }
}

}  // namespace

size_t workspace_bytes(const sfi_context& context, const Params& p) {
  Arena arena;
  arena.take<float>(thread_count(context) * query_floats(p));
  return arena.bytes();
}

void run(const sfi_context& context, const Params& p) {
  float* scratch = Arena(context).take<float>(0);
  const int64_t batch = p.cache.seq_lens.shape[0], heads = p.cache.k.shape[2];
  int64_t bytes = 0;
  for (int64_t b = 0; b < batch; ++b) bytes += heads * p.bytes_for(corrected_tokens(p, b));
  count(p.step, SFI_BYTES_READ, bytes);
  for_each(context, batch * heads, bytes, [&](int64_t i, int32_t worker) {
    if (present(p.k)) store(p, i / heads, i % heads);
    if (present(p.q)) correct(p, i / heads, i % heads, scratch + worker * query_floats(p));
  });
}

}  // namespace sfi::cpu
