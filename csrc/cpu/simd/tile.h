// Where the next tokens come from: the only thing in which dense, sparse and packed decode differ.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vec.h"

namespace sfi::cpu {
namespace {

constexpr int kTile = 16;  // tokens

// Walks a list of tokens, dividing by the page size only when it leaves a page.
class Cursor {
 public:
  explicit Cursor(const Tokens& tokens) : tokens_(tokens) {}

  SFI_INLINE int32_t seek(int32_t entry) {
    const int32_t position = tokens_.indices ? tokens_.indices[entry] : entry;
    if (position >= page_end_) {
      const int32_t number = position / tokens_.page_size;
      page_ = tokens_.pages ? tokens_.pages[number] : 0;
      page_end_ = (number + 1) * int64_t{tokens_.page_size};
    }
    slot_ = position - page_end_ + tokens_.page_size;
    return position;
  }

  // Tokens from here to the end of the page.
  SFI_INLINE int64_t left() const { return tokens_.page_size - slot_; }

  SFI_INLINE const char* address(const Rows& rows) const {
    return rows.base + page_ * rows.page_stride + slot_ * rows.token_stride;
  }

 private:
  const Tokens tokens_;
  int64_t page_ = 0, page_end_ = 0, slot_ = 0;
};

// A short tile repeats its last token, so that no loop needs a tail or touches a dead slot.
struct Tile {
  const char* k[kTile];
  const char* v[kTile];
  int32_t position[kTile];
  int32_t count;
  bool is_run;  // whether its tokens follow each other in one page
  // For fp8. In a run, the tokens' pairs of scales lie side by side, and only the first is named.
  bool scales_are_a_run;
  const char* scales[kTile];

  void fill_scales(const Chunk& chunk, int32_t begin) {
    Cursor cursor(chunk.tokens);
    cursor.seek(begin);
    scales_are_a_run = is_run && !chunk.is_mla && chunk.scales.token_stride == 8;
    prefetch(scales[0] = cursor.address(chunk.scales));
    if (scales_are_a_run) return prefetch(scales[0] + kLine);
    for (int t = 1; t < kTile; ++t) {
      cursor.seek(begin + min(t, count - 1));
      prefetch(scales[t] = cursor.address(chunk.scales));
    }
  }

  // One head's scales as [token, key or value]. `buffer` has room for them.
  SFI_INLINE const char* scale_pairs(const Chunk& chunk, int head, float* buffer) const {
    const int64_t offset = head * chunk.scales.head_stride;
    if (scales_are_a_run) return scales[0] + offset;
    for (int t = 0; t < kTile; ++t) {
      const auto* own = reinterpret_cast<const float*>(scales[t] + offset);
      buffer[2 * t] = own[0], buffer[2 * t + 1] = own[!chunk.is_mla];
    }
    return reinterpret_cast<const char*>(buffer);
  }

  void fill(const Chunk& chunk, int32_t begin) {
    const Rows keys = chunk.k, values = chunk.v;
    Cursor cursor(chunk.tokens);
    const int n = count = min(kTile, chunk.tokens.end - begin);
    cursor.seek(begin);
    is_run = !chunk.tokens.indices && n == kTile && cursor.left() >= kTile;
    if (is_run) {
      const char *first_key = cursor.address(keys), *first_value = cursor.address(values);
      for (int t = 0; t < kTile; ++t) {
        position[t] = begin + t;
        k[t] = first_key + t * keys.token_stride;
        v[t] = first_value + t * values.token_stride;
      }
      return;
    }
    for (int t = 0; t < n; ++t) {
      position[t] = cursor.seek(begin + t);
      k[t] = cursor.address(keys);
      v[t] = cursor.address(values);
      // A jump may lead to another memory page: start its address translation early.
      if (t == 0 || position[t] != position[t - 1] + 1) prefetch(k[t]), prefetch(v[t]);
    }
    for (int t = n; t < kTile; ++t) k[t] = k[n - 1], v[t] = v[n - 1];
  }
};

// Prefetches kTile rows, each in the order of its addresses: in that of the loops, a column at a
// time, memory delivers a third less.
class Prefetcher {
 public:
  // The loops read each byte `passes` times.
  Prefetcher(const char* const* rows, int64_t row_bytes, int passes = 1)
      : rows_(rows), row_bytes_(row_bytes), step_((kLine + passes - 1) / passes) {}

  // Keeps pace with a loop that has just read this many bytes.
  template <int Bytes>
  SFI_INLINE void advance() {
    SFI_UNROLL
    for (int i = 0; i < Bytes; i += kLine) {
      if (line_ >= end_) {
        line_ = rows_[row_ % kTile];
        end_ = line_ + row_bytes_, ++row_;
      }
      prefetch(line_);
      line_ += step_;
    }
  }

 private:
  const char* const* rows_;
  int64_t row_bytes_, step_;
  uint32_t row_ = 0;
  const char *line_ = nullptr, *end_ = nullptr;
};

// One head's rows of a tile.
struct TileRows {
  const char* const* rows;
  int64_t offset;
  SFI_INLINE const char* operator[](int t) const { return rows[t] + offset; }
};

}  // namespace
}  // namespace sfi::cpu
