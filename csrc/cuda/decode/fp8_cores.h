// The two products of attention over an fp8 cache, with the interface of TensorCores.
//
// Tiles stay fp8 in shared memory, and become bf16 in registers by a shift, so sm_80 runs it too.
// ldmatrix moves pairs of codes. It gives a lane four neighbouring channels of a key, or two
// channels of two tokens' values. In both, the even bytes make one operand and the odd bytes
// another. The queries are staged in the keys' order, and the output's fragments keep the values'.
//
// Queries of every dtype are rounded to bf16, whose error is a sixteenth of the cache's. The scales
// multiply the logits and the weights in fp32.
#pragma once

#include "cuda/decode/tiles.h"
#include "cuda/decode/tokens.h"

namespace sfi::cuda {

template <int Dim, int Stages, int VDim = Dim>
class Fp8Cores {
 public:
  static constexpr int kTile = Dim > 128 ? 32 : 64;
  static constexpr int kStages = Stages, kResident = 2;
  static constexpr int kWarpTokens = kTile / kDecodeWarps, kWarpChannels = VDim / kDecodeWarps;
  static constexpr int kValues = VDim == Dim;  // 1 if they are a tile of their own
  static constexpr bool kFp8 = true;

 private:
  static constexpr int kPieces = Dim / 16;  // of 16 bytes, in a row
  static constexpr int kRowLanes = Dim == 64 ? 4 : 8;
  static constexpr bool kHoldsQueries = Dim <= 128;  // in registers
  using Mma = cute::SM80_16x8x16_F32BF16BF16F32_TN;

 public:
  struct Storage {
    uint4 kv[kStages][1 + kValues][kTile * kPieces], q[kUnitQueries * 2 * kPieces];
    // The padding puts a warp's scales of keys and of values in different banks.
    alignas(8) float scales[kStages][1 + kValues][kTile + 16];
  };

  SFI_DEVICE Fp8Cores(const DecodeParams& p, Storage& storage) : p_(p), storage_(storage) {}

  SFI_DEVICE void request_queries(int b, int h, int first) {
    const int row = hw::thread() / 8, query = first + row;
    const char* from = p_.row_of(p_.q, b, h, lesser(query, p_.queries - 1));
    SFI_UNROLL_BY(1)
    for (int piece = lane() % 8; piece < 2 * kPieces; piece += 8) {
      // Of each 16 channels, the even ones make one piece and the odd ones the next.
      float x[2][8] = {};
      const int channel = piece / 2 * 16;
      if (query < p_.queries && channel < p_.head_dim)
        load_eight(p_.q.dtype, from, channel, x[0]),
            load_eight(p_.q.dtype, from, channel + 8, x[1]);
      const auto pair = [&](const float (&y)[8], int i) {
        return piece % 2 ? narrow_pair(SFI_BFLOAT16, y[i + 1], y[i + 3])
                         : narrow_pair(SFI_BFLOAT16, y[i], y[i + 2]);
      };
      hw::store(storage_.q + swizzle<2 * kPieces>(row, piece),
                {pair(x[0], 0), pair(x[0], 4), pair(x[1], 0), pair(x[1], 4)});
    }
  }

  SFI_DEVICE void take_queries() {
    if constexpr (kHoldsQueries) {
      SFI_UNROLL
      for (int step = 0; step < kPieces; ++step) load_queries(step, q_[step]);
    }
  }

  // Lane i brings the key of the warp's i-th token, and lane 16 + i its value.
  SFI_DEVICE void request_tile(int stage, Token own) {
    const uint32_t existing = hw::ballot(own.exists());
    SFI_UNROLL
    for (int first = 0; first < kWarpTokens; first += kWarp / kRowLanes) {
      const int token = first + lane() / kRowLanes, row = warp() * kWarpTokens + token;
      const bool exists = existing >> token & 1;
      copy_row(storage_.kv[stage][0], row, row_of_lane(own, token), p_.head_dim, exists);
      if (kValues)
        copy_row(storage_.kv[stage][kValues], row, row_of_lane(own, 16 + token), p_.v_dim, exists);
    }
    if (lane() % 16 < kWarpTokens && lane() / 16 <= kValues) {
      hw::copy_async(&storage_.scales[stage][lane() / 16][warp() * kWarpTokens + lane() % 16],
                     own.scale, own.exists());
    }
  }

  // The warp's own tokens, `group` of eight.
  SFI_DEVICE void logits(int stage, int group, float (&s)[4]) const {
    const int first = warp() * kWarpTokens + group * 8;
    float odd[4] = {};  // two chains hide the tensor cores' latency
    SFI_UNROLL_BY(2)
    for (int step = 0; step < kPieces; step += 4) {
      uint32_t k[4];
      hw::load_matrices<cute::SM75_U32x4_LDSM_N>(
          storage_.kv[stage][0] + swizzle<kPieces>(first + lane() % 8, step + lane() / 8), k);
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) multiply(i % 2 ? odd : s, step + i, k[i]);
    }
    const float2 scale = scales(stage, 0, first);
    SFI_UNROLL
    for (int i = 0; i < 4; ++i) s[i] = (s[i] + odd[i]) * (i % 2 ? scale.y : scale.x);
  }

  SFI_DEVICE void add_values(int stage, const float (&weights)[kTile / 8][4],
                             float (&out)[kWarpChannels / 8][4]) const {
    SFI_UNROLL
    for (int first = 0; first < kTile; first += 32) {
      uint32_t p[2][4];
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float (&w)[4] = weights[first / 8 + i];
        const float2 scale = scales(stage, kValues, first + 8 * i);
        p[i / 2][i % 2 * 2] = narrow_pair(SFI_BFLOAT16, w[0] * scale.x, w[1] * scale.y);
        p[i / 2][i % 2 * 2 + 1] = narrow_pair(SFI_BFLOAT16, w[2] * scale.x, w[3] * scale.y);
      }
      SFI_UNROLL
      for (int n = 0; n < kWarpChannels / 16; ++n) {
        uint32_t v[4];
        const int piece = warp() * (kWarpChannels / 16) + n;
        hw::load_matrices<cute::SM75_U16x8_LDSM_T>(
            storage_.kv[stage][kValues] + swizzle<kPieces>(first + lane(), piece), v);
        SFI_UNROLL
        for (int i = 0; i < 2; ++i) {
          hw::mma<Mma>(out[2 * n], p[i], widen(v[2 * i] << 8), widen(v[2 * i + 1] << 8));
          hw::mma<Mma>(out[2 * n + 1], p[i], widen(v[2 * i]), widen(v[2 * i + 1]));
        }
      }
    }
  }

 private:
  // The odd bytes, as two bf16.
  SFI_DEVICE static uint32_t widen(uint32_t codes) {
    const uint32_t small = (codes & 0x80008000) | (codes >> 4 & 0x07f007f0);
    return hw::multiply_bf16(small, narrow_pair(SFI_BFLOAT16, kFp8Shortfall, kFp8Shortfall));
  }

  // Those of this lane's two columns, among the eight tokens from `first` on.
  SFI_DEVICE float2 scales(int stage, int of_values, int first) const {
    return hw::load(reinterpret_cast<const float2*>(&storage_.scales[stage][of_values][first]) +
                    lane() % 4);
  }

  SFI_DEVICE void load_queries(int step, uint32_t (&q)[4]) const {
    hw::load_matrices<cute::SM75_U32x4_LDSM_N>(
        storage_.q + swizzle<2 * kPieces>(lane() % 16, 2 * step + lane() / 16), q);
  }

  SFI_DEVICE void multiply(float (&s)[4], int step, uint32_t codes) const {
    if constexpr (kHoldsQueries) {
      hw::mma<Mma>(s, q_[step], widen(codes << 8), widen(codes));
    } else {
      uint32_t q[4];
      load_queries(step, q);
      hw::mma<Mma>(s, q, widen(codes << 8), widen(codes));
    }
  }

  SFI_DEVICE static void copy_row(uint4* tile, int row, const char* from, int dim, bool exists) {
    request_row<kPieces, kRowLanes>(tile, row, from, exists ? dim / 16 : 0);
  }

  const DecodeParams& p_;
  Storage& storage_;
  uint32_t q_[kHoldsQueries ? kPieces : 1][4];
};

}  // namespace sfi::cuda
