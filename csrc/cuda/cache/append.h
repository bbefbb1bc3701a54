// Writes a new token into the paged cache, with its key's norm.
#pragma once

#include "cuda/cache/rows.h"

namespace sfi::cuda {

using AppendParams = CopyParams<sfi_append_params>;

// How many of row b's new tokens are real, or -1 if its length or its count is impossible.
SFI_DEVICE int32_t new_tokens(const AppendParams& p, int64_t b, int32_t length) {
  const auto most = static_cast<int32_t>(lesser<int64_t>(p.k.shape[1], length));
  const int32_t count = present(p.counts) ? read<int32_t>(p.counts, b) : most;
  return p.fits(length) && within(count, most) ? count : -1;
}

SFI_DEVICE float squares(int32_t dtype, uint32_t word) {
  const float2 x =
      dtype == SFI_FLOAT32 ? float2{bit_cast<float>(word), 0} : widen_pair(dtype, word);
  return x.x * x.x + x.y * x.y;
}

// Writes the codes and the scale of a row of `from`, as `scale_for` is called. Returns this lane's
// part of the row's squared norm.
SFI_DEVICE float quantize(const sfi_tensor& from, const char* row, uint2* codes, float* scale_out) {
  const auto dim = static_cast<int>(from.shape[3]);
  const float scale = scale_for(from.dtype, row, dim), inverse = 1 / scale;
  if (row && lane() % kRowLanes == 0) hw::store(scale_out, scale);
  float sum = 0;
  for (int eight = lane() % kRowLanes; row && eight < dim / 8; eight += kRowLanes) {
    float x[8];
    load_eight(from.dtype, row, 8 * eight, x);
    uint32_t words[2] = {};
    SFI_UNROLL
    for (int i = 0; i < 8; ++i)
      words[i / 4] |= narrow_code(x[i] * inverse) << i % 4 * 8, sum += x[i] * x[i];
    hw::store(codes + eight, {words[0], words[1]});
  }
  return sum;
}

// A whole warp calls this. Each eight of its lanes name a token, or have none.
SFI_DEVICE void append_token(const AppendParams& p, int64_t b, int64_t t, int64_t h, bool exists) {
  int32_t page = -1, slot = 0;
  if (exists) {
    const int32_t length = read<int32_t>(p.cache.seq_lens, b), count = new_tokens(p, b, length);
    if (count < 0) {
      report(p.fault, SFI_FAULT_LENGTH);
    } else if (t >= p.k.shape[1] - count) {
      const auto position = static_cast<int32_t>(length - p.k.shape[1] + t);
      page = p.page(b, position), slot = position % p.page_size();
    }
  }

  float sum = 0;
  if (is_fp8(p.cache)) {
    SFI_UNROLL_BY(1)
    for (int i = present(p.v); i >= 0; --i) {  // The key comes last, and leaves its sum.
      const sfi_tensor &from = i ? p.v : p.k, &to = i ? p.cache.v : p.cache.k;
      sum = quantize(from, page < 0 ? nullptr : at(from, b, t, h), at<uint2>(to, page, slot, h),
                     at<float>(p.scales, page, slot, h) + i);
    }
  } else if (page >= 0) {
    for (int piece = lane() % kRowLanes; piece < greater(pieces(p.k), pieces(p.v));
         piece += kRowLanes) {
      const bool has_k = piece < pieces(p.k), has_v = piece < pieces(p.v);
      const uint4 k = has_k ? hw::load(at<uint4>(p.k, b, t, h) + piece) : uint4{};
      const uint4 v = has_v ? hw::load(at<uint4>(p.v, b, t, h) + piece) : k;
      if (has_k) hw::store(at<uint4>(p.cache.k, page, slot, h) + piece, k);
      if (has_v) hw::store(at<uint4>(p.cache.v, page, slot, h) + piece, v);
      const int32_t dtype = p.k.dtype;
      sum += squares(dtype, k.x) + squares(dtype, k.y) + squares(dtype, k.z) + squares(dtype, k.w);
    }
  }
  sum = warp_sum<kRowLanes>(sum);
  if (page >= 0 && present(p.key_norms) && lane() % kRowLanes == 0) {
    hw::store(at<float>(p.key_norms, page, slot, h), sqrtf(sum));
  }
}

}  // namespace sfi::cuda
