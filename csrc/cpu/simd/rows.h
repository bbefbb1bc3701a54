// Whole rows of the cache: gathering, widening and quantizing them, their norms, and a few logits.
#pragma once

#include "cpu/simd/formats.h"
#include "cpu/simd/math.h"
#include "cpu/simd/tile.h"

namespace sfi::cpu {
namespace {

void gather(const Rows& source, const Tokens& tokens, int32_t row_bytes, char* out,
            int64_t out_stride) {
  constexpr int kBatch = 32;
  const Rows rows = source;
  Cursor cursor(tokens);
  for (int32_t begin = tokens.begin; begin < tokens.end; begin += kBatch) {
    // Touching all rows first lets their address translations overlap.
    const char* batch[kBatch];
    const int count = min(kBatch, tokens.end - begin);
    for (int i = 0; i < count; ++i) {
      cursor.seek(begin + i);
      prefetch(batch[i] = cursor.address(rows));
    }
    for (int i = 0; i < count; ++i) {
      for (int32_t line = kLine; line < row_bytes; line += kLine) prefetch(batch[i] + line);
    }
    for (int i = 0; i < count; ++i, out += out_stride) __builtin_memcpy(out, batch[i], row_bytes);
  }
}

float norm(int32_t dtype, const char* row, int32_t head_dim) {
  return with_format(dtype, [&](auto format) {
    Vec sum{};
    for_steps(head_dim, [&](int channel, auto half) {
      const Step x = read_step<decltype(format)>(row, channel, half);
      sum += x.first * x.first + x.second * x.second;
    });
    return __builtin_sqrtf(lane_sum(sum)[0]);
  });
}

void widen(int32_t dtype, const char* row, int32_t head_dim, float scale, float* out) {
  with_cache_format(dtype, [&](auto format) {
    using Format = decltype(format);
    for (int c = 0; c < head_dim; c += kLanes)
      store(out + c, Format::widen(row + c * sizeof(typename Format::Scalar)) * scale);
  });
}

float quantize(int32_t dtype, const char* row, int32_t head_dim, char* codes) {
  float x[SFI_MAX_MLA_DIM];
  widen(dtype, row, head_dim, 1, x);
  Vec largest{}, poison{};  // The second is NaN if a channel is not finite, and otherwise zero.
  for (int c = 0; c < head_dim; c += kLanes)
    largest = max(magnitude(load(x + c)), largest), poison += load(x + c) * 0.f;
  const float scale = max(lane_max(largest)[0] / kFp8Largest, kLeastScale) + lane_sum(poison)[0];
  const float inverse = 1 / scale;
  for (int c = 0; c < head_dim; c += kLanes) store(codes + c, Float8::round(load(x + c) * inverse));
  return scale;
}

void correct(const Correction& c) {
  float lost[SFI_MAX_MLA_DIM];
  widen(c.dtype, c.exact, c.head_dim, 1, lost);
  Ints is_rounding = ~Ints{};
  for (int i = 0; i < c.head_dim; i += kLanes) {
    const Vec held = Float8::widen(c.codes + i) * c.scale, rest = load(lost + i) - held;
    is_rounding &= magnitude(rest) <= magnitude(held) * kRoundingShare + c.scale * kRoundingFloor;
    store(lost + i, rest);
  }
  if (lane_bits(~is_rounding)) return;
  for (int r = 0; r < c.queries; ++r) {
    Vec sum{};
    for (int i = 0; i < c.head_dim; i += kLanes)
      sum += load(c.q + r * c.head_dim + i) * load(lost + i);
    c.out[r * c.out_stride] = lane_sum(sum)[0];
  }
}

float lse(int32_t dtype, const char* q, const char* const* keys, int32_t count, int32_t head_dim,
          float scale, float extra) {
  Vec logits[kSlack / kLanes], top = splat(extra), sum{};
  with_format(dtype, [&](auto format) {
    using Format = decltype(format);
    for (int first = 0; first < count; first += kLanes) {
      Vec sums[kLanes] = {};
      for_steps(head_dim, [&](int channel, auto half) {
        const Step x = read_step<Format>(q, channel, half);
        SFI_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          const Step y = read_step<Format>(keys[min(first + i, count - 1)], channel, half);
          sums[i] += x.first * y.first + x.second * y.second;
        }
      });
      logits[first / kLanes] = iota() + first < count ? sum_each(sums) * scale : splat(-kInf);
      top = max(logits[first / kLanes], top);
    }
  });
  top = lane_max(top);
  for (int first = 0; first < count; first += kLanes) sum += exp(logits[first / kLanes] - top);
  return (top + log(lane_sum(sum) + exp(extra - top)))[0];
}

}  // namespace
}  // namespace sfi::cpu
