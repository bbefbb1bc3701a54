// Builds one record of the sketch, a column of channels at a time.
#pragma once

#include "common/sketch.h"
#include "cpu/kernels.h"
#include "cpu/simd/formats.h"

namespace sfi::cpu {
namespace {

// The mean of term(t) over a group's tokens. Four sums hide the latency of an addition.
template <class Term>
SFI_INLINE Vec mean_over(int count, Term term) {
  Vec sums[4] = {};
  int t = 0;
  for (; t + 4 <= count; t += 4) {
    SFI_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += term(t + i);
  }
  for (; t < count; ++t) sums[0] += term(t);
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) / static_cast<float>(count);
}

SFI_INLINE Vec round_to_bfloat16(Vec x) {
  const Bits bits = (Bits)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u;
  return (Vec)(x != x ? Bits{} + 0x7fc00000 : rounded);
}

// Gives each channel its place when the widest come first, and among equals the lowest.
inline void rank_channels(const uint32_t* words, int head_dim, int32_t* ranks) {
  uint32_t order[SFI_MAX_MLA_DIM];
  for (int c = 0; c < head_dim; ++c) order[c] = ~words[c] << 16 | c;
  for (int c = 0; c < head_dim; c += kLanes) {
    const Bits own = load<Bits>(order + c);
    Ints ahead{};
    for (int other = 0; other < head_dim; ++other) ahead -= order[other] < own;
    store(ranks + c, ahead);
  }
}

template <class Format>
class RecordBuilder {
 public:
  explicit RecordBuilder(const Record& r)
      : r_(r),
        channels_(r.head_dim + r.is_fine * kFine),
        signs_(reinterpret_cast<uint8_t*>(r.words + channels_)) {}

  void build() {
    for (int c = 0; c < r_.head_dim; c += kLanes) describe(c);
    int32_t ranks[SFI_MAX_MLA_DIM];
    if (r_.is_fine) rank_channels(r_.words, r_.head_dim, ranks);
    __builtin_memset(signs_, 0, (channels_ / 8 + 1) * kGroup);
    for (int c = 0; c < r_.head_dim; c += kLanes) {
      const Bits words = load<Bits>(r_.words + c);
      const Vec deviation = (Vec)(words << 16);
      read_column(c, (Vec)(words & 0xffff0000u));
      first_bits(c, deviation);
      if (r_.is_fine) second_bits(c, deviation, load<Ints>(ranks + c));
    }
    write_gains();
  }

 private:
  SFI_INLINE void read_column(int c, Vec mean) {
    for (int t = 0; t < r_.count; ++t) {
      const Vec x = Format::widen(r_.keys[t] + c * sizeof(typename Format::Scalar));
      column_[t] = (kIsScaled<Format> ? x * r_.scales[t] : x) - mean;
    }
  }

  void describe(int c) {
    read_column(c, Vec{});
    const Vec mean = round_to_bfloat16(mean_over(r_.count, [&](int t) { return column_[t]; }));
    const Vec deviation = mean_over(r_.count, [&](int t) { return magnitude(column_[t] - mean); });
    store(r_.words + c, (Bits)mean | (Bits)round_to_bfloat16(deviation) >> 16);
  }

  void first_bits(int c, Vec deviation) {
    uint8_t* const signs = signs_ + c / 8 * kGroup;
    for (int t = 0, count = r_.count; t < count; ++t) {
      const Vec rest = column_[t];
      squares_[t] += rest * rest, overlaps_[t] += magnitude(rest) * deviation;
      const uint32_t bits = lane_bits(rest > 0) << c % 8;
      for (int i = 0; i < kLanes; i += 8) signs[i / 8 * kGroup + t] |= bits >> i;
    }
  }

  void second_bits(int c, Vec deviation, Ints ranks) {
    const Ints is_fine = ranks < kFine;
    if (!lane_bits(is_fine)) return;
    const int count = r_.count;
    const auto left_over = [&](int t) {
      return column_[t] - (column_[t] > 0 ? deviation : -deviation);
    };
    const Vec second =
        round_to_bfloat16(mean_over(count, [&](int t) { return magnitude(left_over(t)); }));
    uint16_t above[kGroup];
    for (int t = 0; t < count; ++t) {
      const Ints is_above = left_over(t) > 0;
      overlaps_[t] += is_fine ? column_[t] * (is_above ? second : -second) : Vec{};
      above[t] = static_cast<uint16_t>(lane_bits(is_above));
    }
    for (uint32_t lanes = lane_bits(is_fine); lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes), place = r_.head_dim + ranks[lane];
      r_.words[place] = (c + lane) << 16 | ((Bits)second)[lane] >> 16;
      uint8_t* const signs = signs_ + place / 8 * kGroup;
      for (int t = 0; t < count; ++t) signs[t] |= (above[t] >> lane & 1) << place % 8;
    }
  }

  void write_gains() {
    uint8_t* const gains = signs_ + channels_ / 8 * kGroup;
    for (int t = 0; t < r_.count; t += kLanes) {
      // It is NaN for a key that is the mean, and past the group's last token.
      const Vec gain = sum_each(squares_ + t) / (sum_each(overlaps_ + t) * kGainUnit);
      const Vec steps = gain > 0 ? min(gain, splat(255)) + 0.5f : Vec{};
      for (int i = 0; i < kLanes; ++i) gains[t + i] = static_cast<uint8_t>(steps[i]);
    }
  }

  const Record r_;
  const int channels_;
  uint8_t* const signs_;
  Vec column_[kGroup], squares_[kGroup] = {}, overlaps_[kGroup] = {};
};

void build_record(const Record& r) {
  with_cache_format(r.dtype, [&](auto format) {
    using Format = decltype(format);
    // Memory delivers rows faster than columns.
    const int row_bytes = r.head_dim * sizeof(typename Format::Scalar);
    for (int t = 0; t < r.count; ++t) {
      for (int line = 0; line < row_bytes; line += kLine) prefetch(r.keys[t] + line);
    }
    RecordBuilder<Format>(r).build();
  });
}

}  // namespace
}  // namespace sfi::cpu
