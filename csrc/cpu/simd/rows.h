// Whole rows of the cache: gathering them, and their norms.
#pragma once

#include "cpu/simd/formats.h"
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

}  // namespace
}  // namespace sfi::cpu
