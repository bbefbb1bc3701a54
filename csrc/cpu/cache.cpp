// Copies into and out of the paged cache, and the norms of its keys.
#include <cstring>

#include "common/backend.h"
#include "common/counters.h"
#include "cpu/isa.h"
#include "cpu/paging.h"
#include "cpu/threads.h"

namespace sfi::cpu {

namespace {

constexpr int64_t kPiece = 256;  // the tokens that a thread takes at a time

int64_t new_tokens(const sfi_append_params& p, int64_t b) {
  return present(p.counts) ? *at<int32_t>(p.counts, b)
                           : std::min<int64_t>(p.k.shape[1], *at<int32_t>(p.cache.seq_lens, b));
}

}  // namespace

void check(const sfi_pack_params& p) {
  const sfi_cache& cache = p.cache;
  for (int64_t b = 0; b < cache.seq_lens.shape[0]; ++b) {
    if (!enabled(p.rows, b)) continue;
    const int32_t length = checked_seq_len(cache.k, cache.block_table, cache.seq_lens, b);
    check_pages(cache.k, cache.block_table, b, 0, length);
    check_indices("indices", p.indices, b, length);
  }
}

size_t workspace_bytes(const sfi_context&, const Args<sfi_pack_params>&) { return 0; }

void run(const sfi_context& context, const Args<sfi_pack_params>& p) {
  const Kernels& simd = kernels();
  const sfi_cache& cache = p.cache;
  const int64_t batch = cache.seq_lens.shape[0], heads = p.indices.shape[1];
  int64_t tokens = 0;
  for (int64_t b = 0; b < batch; ++b) {
    for (int64_t h = 0; h < heads && enabled(p.rows, b); ++h) {
      const int64_t slot = slot_of(p.step.slots, b);
      tokens += *at<int32_t>(p.packed_lens, slot, h) = count_below(p.indices, slot, h, INT32_MAX);
    }
  }
  count(p.step, SFI_BYTES_READ, tokens * token_bytes(cache));
  const sfi_tensor* const copies[3][2] = {
      {&cache.k, &p.k_packed}, {&cache.v, &p.v_packed}, {&p.scales, &p.packed_scales}};
  for_each(context, batch * heads * 3, tokens * token_bytes(cache), [&](int64_t i, int32_t) {
    const int64_t b = i / (3 * heads), h = i % heads, slot = slot_of(p.step.slots, b);
    const auto [from, to] = copies[i / heads % 3];
    if (!enabled(p.rows, b) || !present(*from)) return;
    const int32_t length = *at<int32_t>(p.packed_lens, slot, h);
    simd.gather(rows_of(*from, 0, h),
                tokens_of(cache, b, at<int32_t>(p.indices, slot, h), 0, length),
                static_cast<int32_t>(row_bytes(*from)), at(*to, slot, 0, h), byte_stride(*to, 1));
  });
}

void check(const sfi_append_params& p) {
  const sfi_cache& cache = p.cache;
  for (int64_t b = 0; b < cache.seq_lens.shape[0]; ++b) {
    const int64_t length = checked_seq_len(cache.k, cache.block_table, cache.seq_lens, b);
    check_count(p.counts, b, p.k.shape[1], length);
    check_pages(cache.k, cache.block_table, b, length - new_tokens(p, b), length);
  }
}

size_t workspace_bytes(const sfi_context&, const Args<sfi_append_params>&) { return 0; }

void run(const sfi_context& context, const Args<sfi_append_params>& p) {
  const Kernels& simd = kernels();
  const sfi_cache& cache = p.cache;
  const int64_t batch = p.k.shape[0], n = p.k.shape[1], heads = p.k.shape[2];
  const int64_t page_size = cache.k.shape[1];
  const int64_t pieces = ceil_div(n, kPiece);
  for_each(context, batch * pieces, batch * n * heads * 2 * row_bytes(p.k),
           [&](int64_t i, int32_t) {
             const int64_t b = i / pieces, first = i % pieces * kPiece;
             for (int64_t t = std::max(first, n - new_tokens(p, b));
                  t < std::min(first + kPiece, n); ++t) {
               const int64_t position = *at<int32_t>(cache.seq_lens, b) - n + t,
                             slot = position % page_size;
               const int64_t page = *at<int32_t>(cache.block_table, b, position / page_size);
               for (int64_t h = 0; h < heads; ++h) {
                 const auto store = [&](const sfi_tensor& from, const sfi_tensor& pool, int scale) {
                   char *row = at(from, b, t, h), *to = at(pool, page, slot, h);
                   if (!is_fp8(cache)) return void(std::memmove(to, row, row_bytes(from)));
                   at<float>(p.scales, page, slot, h)[scale] =
                       simd.quantize(from.dtype, row, static_cast<int32_t>(from.shape[3]), to);
                 };
                 store(p.k, cache.k, 0);
                 if (present(p.v)) store(p.v, cache.v, 1);
                 if (!present(p.key_norms)) continue;
                 *at<float>(p.key_norms, page, slot, h) =
                     simd.norm(p.k.dtype, at(p.k, b, t, h), static_cast<int32_t>(p.k.shape[3]));
               }
             }
           });
}

void check(const sfi_key_norms_params& p) {
  const sfi_cache& cache = p.cache;
  for (int64_t b = 0; b < cache.seq_lens.shape[0]; ++b) {
    const int32_t length = checked_seq_len(cache.k, cache.block_table, cache.seq_lens, b);
    check_pages(cache.k, cache.block_table, b, std::max(length - p.last, 0), length);
  }
}

size_t workspace_bytes(const sfi_context&, const Args<sfi_key_norms_params>&) { return 0; }

// Rows may share pages, so only one row's tokens are dealt out to the threads at a time.
void run(const sfi_context& context, const Args<sfi_key_norms_params>& p) {
  const Kernels& simd = kernels();
  const sfi_cache& cache = p.cache;
  const int64_t page_size = cache.k.shape[1], heads = cache.k.shape[2];
  const auto dim = static_cast<int32_t>(cache.k.shape[3]);
  for (int64_t b = 0; b < cache.seq_lens.shape[0]; ++b) {
    const int64_t length = *at<int32_t>(cache.seq_lens, b), n = std::min<int64_t>(length, p.last);
    const auto piece = [&](int64_t i, int32_t) {
      const int64_t first = length - n + i * kPiece;
      for (int64_t t = first; t < std::min(first + kPiece, length); ++t) {
        const int64_t page = *at<int32_t>(cache.block_table, b, t / page_size),
                      slot = t % page_size;
        for (int64_t h = 0; h < heads; ++h) {
          *at<float>(p.key_norms, page, slot, h) =
              simd.norm(cache.k.dtype, at(cache.k, page, slot, h), dim);
        }
      }
    };
    for_each(context, ceil_div(n, kPiece), n * heads * row_bytes(cache.k), piece);
  }
}

}  // namespace sfi::cpu
