// The two products of attention on tensor cores, for fp16 and bf16.
//
// For Q K^T each warp takes a quarter of the tile's tokens; for P V it takes a quarter of the
// channels. So no warp holds a whole output row, and no sums cross warps. In a 16 x 8 fragment,
// lane i holds columns 2 (i % 4) and the next, of rows i / 4 (entries 0, 1) and i / 4 + 8 (2, 3).
#pragma once

#include "cuda/decode/tiles.h"
#include "cuda/decode/tokens.h"

namespace sfi::cuda {

// Serves every head size up to Dim: the missing channels arrive as zeros. With a smaller VDim it
// is MLA, where a key's first channels are the value and one tile serves both products.
template <int32_t Dtype, int Dim, int Stages, int VDim = Dim>
class TensorCores {
 public:
  static constexpr int kTile = Dim > 128 ? 32 : 64;
  static constexpr int kStages = Stages, kResident = 2;
  static constexpr int kWarpTokens = kTile / kDecodeWarps, kWarpChannels = VDim / kDecodeWarps;
  static constexpr int kValues = VDim == Dim;  // 1 if they are a tile of their own
  static constexpr bool kFp8 = false;

 private:
  static constexpr int kPieces = Dim / 8;            // of 16 bytes, in a row
  static constexpr bool kHoldsQueries = Dim <= 128;  // in registers
  using Mma = std::conditional_t<Dtype == SFI_FLOAT16, cute::SM80_16x8x16_F32F16F16F32_TN,
                                 cute::SM80_16x8x16_F32BF16BF16F32_TN>;

 public:
  struct Storage {
    uint4 kv[kStages][1 + kValues][kTile * kPieces], q[kUnitQueries * kPieces];
  };

  SFI_DEVICE TensorCores(const DecodeParams& p, Storage& storage) : p_(p), storage_(storage) {}

  SFI_DEVICE void request_queries(int b, int h, int first) {
    const int row = hw::thread() / 8, query = first + row;
    copy_row(storage_.q, row, p_.row_of(p_.q, b, h, lesser(query, p_.queries - 1)), p_.head_dim,
             query < p_.queries);
  }

  SFI_DEVICE void take_queries() {
    if constexpr (kHoldsQueries) {
      SFI_UNROLL
      for (int step = 0; step < Dim / 16; ++step) load_queries(step, q_[step]);
    }
  }

  // Lane i brings the key of the warp's i-th token, and lane 16 + i its value.
  SFI_DEVICE void request_tile(int stage, Token own) {
    const uint32_t existing = hw::ballot(own.exists());
    SFI_UNROLL
    for (int first = 0; first < kWarpTokens; first += 4) {
      const int token = first + lane() / 8, row = warp() * kWarpTokens + token;
      copy_row(storage_.kv[stage][0], row, row_of_lane(own, token), p_.head_dim,
               existing >> token & 1);
      if (kValues)
        copy_row(storage_.kv[stage][kValues], row, row_of_lane(own, 16 + token), p_.v_dim,
                 existing >> token & 1);
    }
  }

  // The warp's own tokens, `group` of eight.
  SFI_DEVICE void logits(int stage, int group, float (&s)[4]) const {
    const int row = warp() * kWarpTokens + group * 8 + lane() % 8;
    float odd[4] = {};  // two chains hide the tensor cores' latency
    const auto two_steps = [&](int step) {
      uint32_t k[4];
      hw::load_matrices<cute::SM75_U32x4_LDSM_N>(
          storage_.kv[stage][0] + swizzle<kPieces>(row, 2 * step + lane() / 8), k);
      multiply(s, step, k[0], k[1]);
      multiply(odd, step + 1, k[2], k[3]);
    };
    if constexpr (Dim <= 256) {
      SFI_UNROLL
      for (int step = 0; step < Dim / 16; step += 2) two_steps(step);
    } else {  // unrolled whole, its loads would spill registers
      SFI_UNROLL_BY(4)
      for (int step = 0; step < Dim / 16; step += 2) two_steps(step);
    }
    SFI_UNROLL
    for (int i = 0; i < 4; ++i) s[i] += odd[i];
  }

  SFI_DEVICE void add_values(int stage, const float (&weights)[kTile / 8][4],
                             float (&out)[kWarpChannels / 8][4]) const {
    SFI_UNROLL
    for (int first = 0; first < kTile; first += 32) {
      // Two neighbouring fragments of weights are, once narrowed, one left operand.
      uint32_t p[2][4];
      SFI_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float (&w)[4] = weights[first / 8 + i / 2];
        p[i / 4][i % 4] = narrow_pair(Dtype, w[i % 2 * 2], w[i % 2 * 2 + 1]);
      }
      SFI_UNROLL
      for (int n = 0; n < kWarpChannels / 8; ++n) {
        uint32_t v[4];
        const int piece = warp() * (kWarpChannels / 8) + n;
        hw::load_matrices<cute::SM75_U16x8_LDSM_T>(
            storage_.kv[stage][kValues] + swizzle<kPieces>(first + lane(), piece), v);
        hw::mma<Mma>(out[n], p[0], v[0], v[1]);
        hw::mma<Mma>(out[n], p[1], v[2], v[3]);
      }
    }
  }

 private:
  SFI_DEVICE void load_queries(int step, uint32_t (&q)[4]) const {
    hw::load_matrices<cute::SM75_U32x4_LDSM_N>(
        storage_.q + swizzle<kPieces>(lane() % 16, 2 * step + lane() / 16), q);
  }

  SFI_DEVICE void multiply(float (&s)[4], int step, uint32_t k0, uint32_t k1) const {
    if constexpr (kHoldsQueries) {
      hw::mma<Mma>(s, q_[step], k0, k1);
    } else {
      uint32_t q[4];
      load_queries(step, q);
      hw::mma<Mma>(s, q, k0, k1);
    }
  }

  SFI_DEVICE static void copy_row(uint4* tile, int row, const char* from, int dim, bool exists) {
    request_row<kPieces>(tile, row, from, exists ? dim / 8 : 0);
  }

  const DecodeParams& p_;
  Storage& storage_;
  uint32_t q_[kHoldsQueries ? Dim / 16 : 1][4];
};

}  // namespace sfi::cuda
