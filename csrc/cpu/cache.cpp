// Copies into and out of the paged cache: append and pack.
#include <cstring>

#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/paging.h"
#include "cpu/threads.h"

namespace sfi::cpu {

void run(const sfi_context& context, const sfi_pack_params& p) {
  const Kernels& simd = kernels();
  const sfi_cache& cache = p.cache;
  const int64_t batch = p.indices.shape[0], heads = p.indices.shape[1];
  const auto row_bytes = static_cast<int32_t>(cache.k.shape[3] * item_bytes(cache.k));
  int64_t bytes = 0;
  for (int64_t b = 0; b < batch; ++b) {
    if (!enabled(p.rows, b)) continue;
    const int32_t length = checked_seq_len(cache.k, cache.block_table, cache.seq_lens, b);
    check_pages(cache.k, cache.block_table, b, 0, length);
    check_indices(p.indices, b, length);
    bytes += 2 * heads * p.indices.shape[2] * row_bytes;
  }
  for_each(context, batch * heads * 2, bytes, [&](int64_t i, int32_t) {
    const int64_t b = i / (2 * heads), h = i % heads;
    if (!enabled(p.rows, b)) return;
    const bool keys = i / heads % 2 == 0;
    if (!keys && !present(cache.v)) return;
    const int32_t count = count_below(p.indices, b, h, INT32_MAX);
    const sfi_tensor& packed = keys ? p.k_packed : p.v_packed;
    simd.gather(rows_of(keys ? cache.k : cache.v, 0, h),
                tokens_of(cache, b, at<int32_t>(p.indices, b, h), 0, count), row_bytes,
                at(packed, b, 0, h), byte_stride(packed, 1));
    if (keys) *at<int32_t>(p.packed_lens, b, h) = count;
  });
}

void run(const sfi_context& context, const sfi_append_params& p) {
  constexpr int64_t kPiece = 256;  // tokens
  const Kernels& simd = kernels();
  const sfi_cache& cache = p.cache;
  const int64_t batch = p.k.shape[0], n = p.k.shape[1], heads = p.k.shape[2];
  const int64_t page_size = cache.k.shape[1], row_bytes = p.k.shape[3] * item_bytes(p.k);
  const auto count = [&](int64_t b) -> int64_t {
    return present(p.counts) ? *at<int32_t>(p.counts, b)
                             : std::min<int64_t>(n, *at<int32_t>(cache.seq_lens, b));
  };
  for (int64_t b = 0; b < batch; ++b) {
    const int64_t length = checked_seq_len(cache.k, cache.block_table, cache.seq_lens, b);
    if (present(p.counts))
      checked_length("counts", p.counts, b, "min(n, seq_len)", std::min(n, length));
    check_pages(cache.k, cache.block_table, b, length - count(b), length);
  }
  const int64_t pieces = ceil_div(n, kPiece);
  for_each(context, batch * pieces, 2 * batch * n * heads * row_bytes, [&](int64_t i, int32_t) {
    const int64_t b = i / pieces, first = i % pieces * kPiece;
    for (int64_t t = std::max(first, n - count(b)); t < std::min(first + kPiece, n); ++t) {
      const int64_t position = *at<int32_t>(cache.seq_lens, b) - n + t, slot = position % page_size;
      const int64_t page = *at<int32_t>(cache.block_table, b, position / page_size);
      for (int64_t h = 0; h < heads; ++h) {
        std::memmove(at(cache.k, page, slot, h), at(p.k, b, t, h), row_bytes);
        if (present(p.v)) std::memmove(at(cache.v, page, slot, h), at(p.v, b, t, h), row_bytes);
        if (!present(p.key_norms)) continue;
        *at<float>(p.key_norms, page, slot, h) =
            simd.norm(p.k.dtype, at(p.k, b, t, h), static_cast<int32_t>(p.k.shape[3]));
      }
    }
  });
}

}  // namespace sfi::cpu
