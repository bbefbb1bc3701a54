// Checked access to lengths, pages and indices. Every op's `check` covers all that its `run`
// will follow.
#pragma once

#include <algorithm>

#include "common/backend.h"
#include "cpu/kernels.h"

namespace sfi::cpu {

// An absent mask enables every row.
inline bool enabled(const sfi_tensor& rows, int64_t b) { return !present(rows) || *at(rows, b); }

inline int64_t slot_of(const sfi_tensor& slots, int64_t b) {
  return present(slots) ? *at<int32_t>(slots, b) : b;
}

inline int64_t scratch_start(const StepInfo& step, int64_t b) {
  return present(step.scratch_starts) ? *at<int32_t>(step.scratch_starts, b) : 0;
}

inline bool has_token(const StepInfo& step, int64_t b) {
  return !present(step.counts) || *at<int32_t>(step.counts, b) > 0;
}

// Only the calling thread counts.
inline void count(const StepInfo& step, sfi_counter counter, int64_t amount) {
  if (present(step.counters)) *at<int64_t>(step.counters, counter) += amount;
}

inline int32_t checked_length(const char* name, const sfi_tensor& lengths, int64_t b,
                              const char* limit_name, int64_t limit) {
  const int32_t length = *at<int32_t>(lengths, b);
  require(length >= 0 && length <= limit, name, "[", b, "] is ", length, ", but must be from 0 to ",
          limit_name, ", ", limit);
  return length;
}

// `pool` is any tensor of [pages, page_size, ...].
inline int32_t checked_seq_len(const sfi_tensor& pool, const sfi_tensor& block_table,
                               const sfi_tensor& seq_lens, int64_t b) {
  return checked_length("seq_lens", seq_lens, b, "max_pages * page_size",
                        block_table.shape[1] * pool.shape[1]);
}

inline void check_count(const sfi_tensor& counts, int64_t b, int64_t n, int64_t length) {
  if (present(counts)) checked_length("counts", counts, b, "min(n, seq_len)", std::min(n, length));
}

inline void check_packed_lens(const char* name, const sfi_tensor& lens, int64_t b,
                              const sfi_tensor& k_packed) {
  for (int64_t h = 0; h < lens.shape[1]; ++h) {
    const int32_t length = *at<int32_t>(lens, b, h);
    require(length >= 0 && length <= k_packed.shape[1], name, "[", b, ", ", h, "] is ", length,
            ", but k_packed holds ", k_packed.shape[1], " tokens");
  }
}

// Checks the pages that hold positions [begin, end) of row b.
inline void check_pages(const sfi_tensor& pool, const sfi_tensor& block_table, int64_t b,
                        int64_t begin, int64_t end) {
  if (begin >= end) return;
  const int32_t* pages = at<int32_t>(block_table, b);
  for (int64_t i = begin / pool.shape[1], last = (end - 1) / pool.shape[1]; i <= last; ++i) {
    require(pages[i] >= 0 && pages[i] < pool.shape[0], "block_table[", b, ", ", i, "] is ",
            pages[i], ", but the cache has ", pool.shape[0], " pages");
  }
}

inline void check_records(const sfi_sketch& sketch, int64_t b, int64_t begin, int64_t end) {
  const int32_t* records = at<int32_t>(sketch.table, b);
  for (int64_t i = begin; i < end; ++i) {
    require(records[i] >= 0 && records[i] < sketch.records.shape[0], "sketch_table[", b, ", ", i,
            "] is ", records[i], ", but the sketch has ", sketch.records.shape[0], " records");
  }
}

inline void check_indices(const char* name, const sfi_tensor& indices, int64_t b, int32_t seq_len,
                          const char* limit_name = "the row has") {
  const int64_t n = indices.shape[2];
  for (int64_t h = 0; h < indices.shape[1] && n > 0; ++h) {
    // As unsigned numbers the padding is largest, so a good list never falls.
    const uint32_t* list = at<uint32_t>(indices, b, h);
    const auto outside = [&](int64_t i) { return list[i] + 1 > static_cast<uint32_t>(seq_len); };
    const auto falls = [&](int64_t i) { return (list[i] <= list[i - 1]) & (list[i] != ~0u); };
    int bad = outside(0);
    for (int64_t i = 1; i < n; ++i) bad |= outside(i) | falls(i);
    for (int64_t i = 0; bad && i < n; ++i) {
      const auto index = static_cast<int32_t>(list[i]);
      require(!outside(i), name, "[", b, ", ", h, ", ", i, "] is ", index, ", but ", limit_name,
              " ", seq_len, " tokens");
      require(i == 0 || !falls(i), name, "[", b, ", ", h, ", ", i, "] is ", index,
              ", but indices must ascend without repeats, with -1 only at the end");
    }
  }
}

// How many entries of a checked list lie below `limit`.
inline int32_t count_below(const sfi_tensor& indices, int64_t b, int64_t h, int32_t limit) {
  const uint32_t* list = at<uint32_t>(indices, b, h);
  const uint32_t* end = list + indices.shape[2];
  return static_cast<int32_t>(std::lower_bound(list, end, static_cast<uint32_t>(limit)) - list);
}

inline const char* token_at(const sfi_tensor& pool, const sfi_tensor& block_table, int64_t b,
                            int64_t h, int32_t position) {
  const auto page_size = static_cast<int32_t>(pool.shape[1]);
  return at(pool, *at<int32_t>(block_table, b, position / page_size), position % page_size, h);
}

inline const char* key_at(const sfi_cache& cache, int64_t b, int64_t h, int32_t position) {
  return token_at(cache.k, cache.block_table, b, h, position);
}

// The factor of a token's key, or of its value. Without scales it is 1.
inline float scale_at(const sfi_tensor& scales, const sfi_tensor& block_table, int64_t b, int64_t h,
                      int32_t position, bool of_value = false) {
  if (!present(scales)) return 1;
  return reinterpret_cast<const float*>(token_at(scales, block_table, b, h, position))[of_value];
}

inline Rows rows_of(const sfi_tensor& t, int64_t page, int64_t head) {
  return {at(t, page, 0, head), byte_stride(t, 0), byte_stride(t, 1), byte_stride(t, 2)};
}

inline Tokens tokens_of(const sfi_cache& cache, int64_t b, const int32_t* indices, int32_t begin,
                        int32_t end) {
  return {indices, begin, end, at<int32_t>(cache.block_table, b),
          static_cast<int32_t>(cache.k.shape[1])};
}

}  // namespace sfi::cpu
