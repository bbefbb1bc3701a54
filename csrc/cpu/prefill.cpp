// sfi_prefill: blocks of a prompt's queries, dealt out to the threads.
#include "cpu/isa.h"
#include "cpu/paging.h"
#include "cpu/threads.h"

namespace sfi::cpu {
namespace {

// A stream is the queries of one row and KV head. It is cut into blocks, whose queries and sums
// stay in the L2 cache. Smaller blocks keep all threads busy.
struct Blocks {
  int64_t streams, queries, channels, size, count;
  int64_t scratch_floats;  // for each thread

  Blocks(const sfi_context& context, const sfi_prefill_params& p)
      : streams(p.q.shape[0] * p.k.shape[2]),
        queries(p.q.shape[1] * (p.q.shape[2] / p.k.shape[2])),
        channels(round_up(p.q.shape[3], 16) + round_up(p.v.shape[3], 16)) {
    constexpr int64_t kBlockFloats = 64 << 10;
    const int64_t most_panels = std::max<int64_t>(kBlockFloats / (channels * kWidestPanel), 2);
    const int64_t panels = std::max<int64_t>(ceil_div(queries, kWidestPanel), 1);
    const int64_t for_threads = ceil_div(2 * thread_count(context), std::max<int64_t>(streams, 1));
    size = ceil_div(panels, std::max(ceil_div(panels, most_panels), for_threads)) * kWidestPanel;
    count = ceil_div(queries, size);
    scratch_floats =
        apart(kPrefillTokens * (kWidestPanel + channels) + size * (channels + kPrefillStateFloats));
  }
};

int32_t cached_tokens(const sfi_prefill_params& p, int64_t b) {
  return present(p.cache.k) ? *at<int32_t>(p.cache.seq_lens, b) : 0;
}

PrefillBlock block_of(const sfi_prefill_params& p, int64_t b, int64_t head) {
  PrefillBlock block{};
  block.dtype = p.q.dtype, block.scale = p.scale, block.softcap = p.softcap;
  block.head_dim = static_cast<int32_t>(p.q.shape[3]);
  block.v_dim = static_cast<int32_t>(p.v.shape[3]);
  block.group = static_cast<int32_t>(p.q.shape[2] / p.k.shape[2]);
  const int64_t first = head * block.group;
  block.q = at(p.q, b, 0, first), block.out = at(p.out, b, 0, first);
  block.q_token_stride = byte_stride(p.q, 1), block.q_head_stride = byte_stride(p.q, 2);
  block.out_token_stride = byte_stride(p.out, 1), block.out_head_stride = byte_stride(p.out, 2);
  block.k = rows_of(p.k, b, head), block.v = rows_of(p.v, b, head);
  block.seen = at<int32_t>(p.seen, 0);
  if (present(p.sink_logits)) block.sink_logits = at<float>(p.sink_logits, first);
  if ((block.cached = cached_tokens(p, b))) {
    const sfi_cache& cache = p.cache;
    block.old_k = rows_of(cache.k, 0, head);
    block.old_v = rows_of(values_of(cache.k, cache.v), 0, head);
    if (present(p.scales)) block.old_scales = rows_of(p.scales, 0, head);
    block.is_mla = !present(cache.v), block.pages = at<int32_t>(cache.block_table, b);
    block.page_size = static_cast<int32_t>(cache.k.shape[1]);
  }
  return block;
}

}  // namespace

void check(const sfi_prefill_params& p) {
  for (int64_t t = 0; t < p.q.shape[1]; ++t)
    checked_length("seen", p.seen, t, "the new tokens", p.k.shape[1]);
  const sfi_cache& cache = p.cache;
  for (int64_t b = 0; present(cache.k) && b < p.q.shape[0]; ++b) {
    const int32_t length = checked_seq_len(cache.k, cache.block_table, cache.seq_lens, b);
    check_pages(cache.k, cache.block_table, b, 0, length);
  }
}

size_t workspace_bytes(const sfi_context& context, const Args<sfi_prefill_params>& p) {
  Arena arena;
  arena.take<float>(Blocks(context, p).scratch_floats * thread_count(context));
  return arena.bytes();
}

void run(const sfi_context& context, const Args<sfi_prefill_params>& p) {
  const Blocks blocks(context, p);
  float* const scratch = Arena(context).take<float>(0);
  const int64_t kv_heads = p.k.shape[2];
  int64_t tokens = 0;
  for (int64_t b = 0; b < p.q.shape[0]; ++b) tokens += cached_tokens(p, b) + p.k.shape[1];
  const int64_t work = kv_heads * ceil_div(blocks.queries, kWidestPanel) * tokens * blocks.channels;

  // The last blocks see the most tokens, so they start first.
  const Kernels& simd = kernels();
  for_each(context, blocks.streams * blocks.count, work, [&](int64_t task, int32_t thread) {
    const int64_t stream = task / blocks.count;
    PrefillBlock block = block_of(p, stream / kv_heads, stream % kv_heads);
    block.begin = static_cast<int32_t>((blocks.count - 1 - task % blocks.count) * blocks.size);
    block.end = static_cast<int32_t>(std::min(block.begin + blocks.size, blocks.queries));
    simd.prefill(block, scratch + thread * blocks.scratch_floats);
  });
}

}  // namespace sfi::cpu
