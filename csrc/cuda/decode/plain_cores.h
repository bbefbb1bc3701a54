// The two products of attention in fp32, with the interface and the fragments of TensorCores. It
// reads global memory directly, and is there to be exact, not fast. It also takes the 16-bit heads
// whose tiles a chip's shared memory cannot hold.
#pragma once

#include "cuda/decode/tokens.h"

namespace sfi::cuda {

template <bool Fp32>
class PlainCores {
 public:
  static constexpr int kTile = 32, kStages = 2, kResident = 2, kValues = 1;
  static constexpr bool kFp8 = false;
  static constexpr int kWarpTokens = kTile / kDecodeWarps;
  static constexpr int kWarpChannels = SFI_MAX_MLA_V_DIM / kDecodeWarps;

  struct Storage {
    const char* rows[kStages][2][kTile];  // keys, then values
  };

  SFI_DEVICE PlainCores(const DecodeParams& p, Storage& storage) : p_(p), storage_(storage) {}

  SFI_DEVICE void request_queries(int b, int h, int first) {
    SFI_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int query = first + half * 8 + lane() / 4;
      q_[half] = query < p_.queries ? p_.row_of(p_.q, b, h, query) : nullptr;
    }
  }

  SFI_DEVICE void take_queries() {}

  SFI_DEVICE void request_tile(int stage, Token own) {
    if (lane() % 16 >= kWarpTokens) return;
    hw::store(&storage_.rows[stage][lane() / 16][warp() * kWarpTokens + lane() % 16],
              own.exists() ? own.row : nullptr);
  }

  SFI_DEVICE void logits(int stage, int group, float (&s)[4]) const {
    const int token = warp() * kWarpTokens + group * 8 + lane() % 4 * 2;
    SFI_UNROLL
    for (int i = 0; i < 4; ++i) {
      const char *q = q_[i / 2], *k = hw::load(&storage_.rows[stage][0][token + i % 2]);
      float4 sum{};
      for (int c = 0; q && k && c < p_.head_dim / 4; ++c) {
        const float4 a = load_four(q, c), b = load_four(k, c);
        sum = {sum.x + a.x * b.x, sum.y + a.y * b.y, sum.z + a.z * b.z, sum.w + a.w * b.w};
      }
      s[i] = (sum.x + sum.y) + (sum.z + sum.w);
    }
  }

  SFI_DEVICE void add_values(int stage, const float (&weights)[kTile / 8][4],
                             float (&out)[kWarpChannels / 8][4]) const {
    const int first = warp() * kWarpChannels;
    if (first >= p_.v_dim) return;
    SFI_UNROLL
    for (int i = 0; i < kTile / 4; ++i) {
      for (int holder = 0; holder < 4; ++holder) {
        const int source = lane() / 4 * 4 + holder;
        const float upper = hw::shuffle(weights[i / 2][i % 2], source);
        const float lower = hw::shuffle(weights[i / 2][i % 2 + 2], source);
        const char* row = hw::load(&storage_.rows[stage][1][i / 2 * 8 + holder * 2 + i % 2]);
        SFI_UNROLL
        for (int n = 0; n < kWarpChannels / 8; ++n) {
          if (!row || !q_[0] || first + n * 8 >= p_.v_dim) continue;
          const float2 v = load_two(row, first / 2 + n * 4 + lane() % 4);
          out[n][0] += upper * v.x, out[n][1] += upper * v.y;
          out[n][2] += lower * v.x, out[n][3] += lower * v.y;
        }
      }
    }
  }

 private:
  SFI_DEVICE float2 load_two(const char* row, int pair) const {
    if constexpr (Fp32) return hw::load(reinterpret_cast<const float2*>(row) + pair);
    return widen_pair(p_.q.dtype, hw::load(reinterpret_cast<const uint32_t*>(row) + pair));
  }

  SFI_DEVICE float4 load_four(const char* row, int four) const {
    if constexpr (Fp32) return hw::load(reinterpret_cast<const float4*>(row) + four);
    const float2 a = load_two(row, 2 * four), b = load_two(row, 2 * four + 1);
    return {a.x, a.y, b.x, b.y};
  }

  const DecodeParams& p_;
  Storage& storage_;
  const char* q_[2];
};

}  // namespace sfi::cuda
