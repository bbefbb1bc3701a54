// Whole rows of the cache: gathering them, and their norms.
#pragma once

#include "cpu/simd/formats.h"
#include "cpu/simd/tile.h"

namespace sfi::cpu {
namespace {

// Writes past the processor's cache where it can: that saves reading the lines first, and the
// buffer is not needed before the next step.
SFI_INLINE void copy_row(char* to, const char* from, int32_t bytes) {
#if defined(__SSE2__)
  if ((reinterpret_cast<intptr_t>(to) | bytes) % kLine == 0) {
    for (int32_t line = 0; line < bytes; line += kLine) {
      SFI_UNROLL
      for (int32_t i = line; i < line + kLine; i += 16) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + i), load<__m128i>(from + i));
      }
    }
    return;
  }
#endif
  __builtin_memcpy(to, from, bytes);
}

void gather(const Rows& source, const Tokens& tokens, int32_t row_bytes, char* out,
            int64_t out_stride) {
  constexpr int kAhead = 16;
  const Rows rows = source;
  const char* ring[kAhead];
  Cursor cursor(tokens);
  const int32_t count = tokens.end - tokens.begin;
  for (int32_t i = 0; i < count + kAhead; ++i) {
    const char*& row = ring[i % kAhead];
    if (i >= kAhead) copy_row(out + (i - kAhead) * out_stride, row, row_bytes);
    if (i >= count) continue;
    cursor.seek(tokens.begin + i);
    row = cursor.address(rows);
    for (int32_t line = 0; line < row_bytes; line += kLine) prefetch(row + line);
  }
#if defined(__SSE2__)
  _mm_sfence();
#endif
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
