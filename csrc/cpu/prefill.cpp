#include "cpu/prefill.h"

#include "cpu/isa.h"
#include "cpu/paging.h"
#include "cpu/threads.h"

namespace sfi::cpu {
namespace {

constexpr int64_t kAny = -1;

void expect(const char* name, const sfi_tensor& t, int32_t dtype,
            std::initializer_list<int64_t> shape) {
  require(t.ndim == static_cast<int32_t>(shape.size()) &&
              std::equal(shape.begin(), shape.end(), t.shape,
                         [](int64_t wanted, int64_t n) { return wanted == kAny || wanted == n; }),
          name, " has the wrong shape");
  require(t.dtype == dtype, name, " must be ", traits_of(dtype).name);
  require(t.shape[t.ndim - 1] <= 1 || t.stride[t.ndim - 1] == 1, name,
          " must be contiguous in its last dimension");
}

void check_cache(const Prefill& p) {
  const bool is_fp8 = present(p.scales);
  const int32_t dtype = is_fp8 ? SFI_FLOAT8_E4M3 : p.q.dtype;
  const int64_t pages = p.k_cache.shape[0], page_size = p.k_cache.shape[1], heads = p.k.shape[1];
  const sfi_tensor& values = values_of(p.k_cache, p.v_cache);
  expect("k_cache", p.k_cache, dtype, {kAny, kAny, heads, kAny});
  expect("v_cache", values, dtype, {pages, page_size, heads, kAny});
  require(p.k_cache.shape[3] >= p.k.shape[3] && values.shape[3] >= p.v.shape[3],
          "k_cache and v_cache must have at least the channels of k and v");
  if (is_fp8)
    expect("scales", p.scales, SFI_FLOAT32, {pages, page_size, heads, present(p.v_cache) ? 2 : 1});
  expect("block_table", p.block_table, SFI_INT32, {p.q.shape[0], kAny});
  require(p.cached <= p.block_table.shape[1] * page_size, "cached is ", p.cached,
          ", which is more than the block table holds");
  for (int64_t b = 0; b < p.q.shape[0]; ++b) check_pages(p.k_cache, p.block_table, b, 0, p.cached);
}

void check(const Prefill& p) {
  require(traits_of(p.q.dtype).is_floating, "q must be float32, bfloat16 or float16");
  expect("q", p.q, p.q.dtype, {kAny, kAny, kAny, kAny});
  const int64_t batch = p.q.shape[0], heads = p.q.shape[1], n = p.q.shape[2];
  expect("k", p.k, p.q.dtype, {batch, kAny, kAny, p.q.shape[3]});
  expect("v", p.v, p.q.dtype, {batch, p.k.shape[1], p.k.shape[2], kAny});
  require(p.k.shape[1] > 0 && heads % p.k.shape[1] == 0, "k has ", p.k.shape[1],
          " heads, which must divide the ", heads, " of q");
  require(p.q.shape[3] > 0 && n * heads <= INT32_MAX / 2, "q has no channels, or too many queries");
  expect("out", p.out, p.q.dtype, {batch, heads, n, p.v.shape[3]});
  if (present(p.sink_logits)) expect("sink_logits", p.sink_logits, SFI_FLOAT32, {heads});
  expect("seen", p.seen, SFI_INT32, {n});
  for (int64_t t = 0; t < n; ++t) checked_length("seen", p.seen, t, "the new tokens", p.k.shape[2]);
  require(p.cached >= 0, "cached is ", p.cached, ", but must not be negative");
  if (p.cached) check_cache(p);
}

Rows new_rows(const sfi_tensor& t, int64_t b, int64_t head) {
  return {at(t, b, head), 0, byte_stride(t, 2), 0};
}

PrefillBlock block_of(const Prefill& p, int64_t b, int64_t head) {
  PrefillBlock block{};
  block.dtype = p.q.dtype, block.scale = p.scale, block.softcap = p.softcap;
  block.head_dim = static_cast<int32_t>(p.q.shape[3]);
  block.v_dim = static_cast<int32_t>(p.v.shape[3]);
  block.group = static_cast<int32_t>(p.q.shape[1] / p.k.shape[1]);
  const int64_t first = head * block.group;
  block.q = at(p.q, b, first), block.out = at(p.out, b, first);
  block.q_head_stride = byte_stride(p.q, 1), block.q_token_stride = byte_stride(p.q, 2);
  block.out_head_stride = byte_stride(p.out, 1), block.out_token_stride = byte_stride(p.out, 2);
  block.k = new_rows(p.k, b, head), block.v = new_rows(p.v, b, head);
  block.seen = at<int32_t>(p.seen, 0);
  if (present(p.sink_logits)) block.sink_logits = at<float>(p.sink_logits, first);
  if ((block.cached = p.cached)) {
    block.old_k = rows_of(p.k_cache, 0, head);
    block.old_v = rows_of(values_of(p.k_cache, p.v_cache), 0, head);
    if (present(p.scales)) block.old_scales = rows_of(p.scales, 0, head);
    block.is_mla = !present(p.v_cache), block.pages = at<int32_t>(p.block_table, b);
    block.page_size = static_cast<int32_t>(p.k_cache.shape[1]);
  }
  return block;
}

}  // namespace

void prefill(const sfi_context& context, const Prefill& p) {
  check(p);
  const int64_t kv_heads = p.k.shape[1], streams = p.q.shape[0] * kv_heads;
  const int64_t queries = p.q.shape[2] * (p.q.shape[1] / kv_heads), threads = thread_count(context);
  if (!streams || !queries) return;

  // A block's queries and sums stay in the L2 cache. Smaller blocks keep all threads busy.
  constexpr int64_t kBlockFloats = 64 << 10;
  const int64_t channels = round_up(p.q.shape[3], 16) + round_up(p.v.shape[3], 16);
  const int64_t most_panels = std::max<int64_t>(kBlockFloats / (channels * kWidestPanel), 2);
  const int64_t panels = ceil_div(queries, kWidestPanel);
  const int64_t wanted = std::max(ceil_div(panels, most_panels), ceil_div(2 * threads, streams));
  const int64_t size = ceil_div(panels, wanted) * kWidestPanel, blocks = ceil_div(queries, size);
  const Scratch scratch(
      kPrefillTokens * (kWidestPanel + channels) + size * (channels + kPrefillStateFloats),
      threads);

  // The last blocks see the most tokens, so they start first.
  const Kernels& simd = kernels();
  const int64_t work = streams * panels * (p.cached + p.k.shape[2]) * channels;
  for_each(context, streams * blocks, work, [&](int64_t task, int32_t thread) {
    PrefillBlock block = block_of(p, task / blocks / kv_heads, task / blocks % kv_heads);
    block.begin = static_cast<int32_t>((blocks - 1 - task % blocks) * size);
    block.end = static_cast<int32_t>(std::min(block.begin + size, queries));
    simd.prefill(block, scratch.of(thread));
  });
}

}  // namespace sfi::cpu
