// Where a tile's tokens lie: the only thing in which dense, sparse and packed decode differ.
//
// Finding a token takes two dependent reads, its index and its page. The main loop runs `fetch`,
// `locate` and `resolve` a tile apart, and none of them looks at the value that it has just asked
// for, so the loop never waits for either read.
#pragma once

#include "cuda/decode/plan.h"

namespace sfi::cuda {

// A query sees the tokens whose position is at most its own, which these extend.
constexpr int32_t kSeenByAll = INT32_MIN, kNoToken = INT32_MAX, kBadToken = INT32_MAX - 1;

struct Entry {
  int32_t index, previous;
};

struct Place {
  int32_t position, page, slot;
};

struct Token {
  int32_t position;
  const char* row;     // not to be read unless the token exists
  const float* scale;  // only for fp8
  SFI_DEVICE bool exists() const { return position < kBadToken; }
};

// The row that another lane has found.
SFI_DEVICE const char* row_of_lane(Token own, int source) {
  return reinterpret_cast<const char*>(hw::shuffle(reinterpret_cast<uint64_t>(own.row), source));
}

// Serves the `token`-th token of each tile: its key, or its value.
template <int Tile, bool Fp8>
class TokenList {
 public:
  // Tiles from `end` on are empty.
  SFI_DEVICE TokenList(const DecodeParams& p, const Row<Tile>& row, int b, int h, int token,
                       bool value, int end)
      : p_(p),
        row_(row),
        b_(b),
        h_(h),
        token_(token),
        end_(end),
        value_(value),
        cache_(value ? values_of(p.cache.k, p.cache.v) : p.cache.k, h),
        buffer_(value ? values_of(p.k_packed, p.v_packed) : p.k_packed, h) {
    if (end > row.indices_end) packed_ = read<int32_t>(p.packed_lens, row.slot, h);
  }

  SFI_DEVICE Entry fetch(int tile) const {
    Entry entry{-1, -1};
    if (tile < row_.window_end || tile >= lesser(row_.indices_end, end_)) return entry;
    const int32_t i = (tile - row_.window_end) * Tile + token_;
    if (i >= p_.indices.shape[2]) return entry;
    const int32_t* index = at<int32_t>(p_.indices, p_.step.indices_by_slot ? row_.slot : b_, h_, i);
    return {hw::load(index), hw::load(index - (i > 0))};
  }

  SFI_DEVICE Place locate(int tile, Entry entry) {
    if (tile >= end_) return {kNoToken, 0, 0};
    if (row_.bad) return bad(row_.slot < 0 ? SFI_FAULT_PAGE : SFI_FAULT_LENGTH);
    if (tile >= row_.indices_end) {
      if (!within(packed_, p_.k_packed.shape[1])) return bad(SFI_FAULT_LENGTH);
      const int32_t slot = (tile - row_.indices_end) * Tile + token_;
      return {slot < packed_ ? kSeenByAll : kNoToken, row_.slot, slot};
    }
    int32_t position = entry.index, limit = row_.start;
    if (tile < row_.window_end) {
      position = row_.start + tile * Tile + token_, limit = row_.length;
    } else if (!index_is_good(position, entry.previous, tile == row_.window_end && token_ == 0,
                              row_.length)) {
      return bad(SFI_FAULT_INDEX);
    }
    if (position < 0 || position >= limit) return {kNoToken, 0, 0};
    const auto page_size = static_cast<int32_t>(p_.cache.k.shape[1]), number = position / page_size;
    return {position, read<int32_t>(p_.cache.block_table, b_, number),
            position - number * page_size};
  }

  SFI_DEVICE Token resolve(Place place) {
    if (place.position == kSeenByAll)
      return {kSeenByAll, buffer_.row(place), scale(p_.packed_scales, place)};
    if (place.position < kBadToken && !within(place.page, p_.cache.k.shape[0] - 1)) {
      place = bad(SFI_FAULT_PAGE);
    }
    return {place.position, cache_.row(place), scale(p_.scales, place)};
  }

  SFI_DEVICE void report_faults() const {
    if (faults_) report(p_.fault, static_cast<sfi_fault>(faults_));
  }

 private:
  // One head of a tensor of [pages, page_size, kv_heads, head_dim].
  struct Head {
    const char* base;
    int64_t page_bytes, slot_bytes;

    SFI_DEVICE Head(const sfi_tensor& t, int h)
        : base(at(t, 0, 0, h)), page_bytes(byte_stride(t, 0)), slot_bytes(byte_stride(t, 1)) {}
    SFI_DEVICE const char* row(Place place) const {
      return base + static_cast<uint32_t>(place.page) * page_bytes +
             static_cast<uint32_t>(place.slot) * slot_bytes;
    }
  };

  SFI_DEVICE const float* scale(const sfi_tensor& scales, Place place) const {
    return Fp8 ? at<float>(scales, place.page, place.slot, h_) + value_ : nullptr;
  }

  SFI_DEVICE Place bad(sfi_fault kind) {
    faults_ |= kind;
    return {kBadToken, 0, 0};
  }

  const DecodeParams& p_;
  const Row<Tile>& row_;
  const int b_, h_, token_, end_;
  const bool value_;
  const Head cache_, buffer_;
  int32_t packed_ = 0, faults_ = 0;
};

}  // namespace sfi::cuda
