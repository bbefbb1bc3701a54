// One warp guesses a record's logits on the tensor cores.
//
// The signs are the left operand. A word of them holds four tokens of eight channels. One shift
// puts the bytes of two tokens into the exponents of a pair of bf16, where a mask then leaves a
// power of two or zero: one instruction for each register of the operand. The queries carry the
// inverse powers, so the products are exact.
//
// The two tokens of a pair stand side by side along k. So the right operand has four queries times
// the deviations twice: columns 0 to 3 see only the first token, and columns 4 to 7 the second.
//
// Lane 4 n + j takes tokens 16 n to 16 n + 15 of every fourth row of signs, from row j on.
#pragma once

#include "common/sketch.h"
#include "cuda/common.h"

namespace sfi::cuda {

// The exponent 2^i makes 2^(2^i - 127). Times this, that is 2^-63 for each of the eight bits.
SFI_DEVICE float inverse_power(int i) { return bit_cast<float>((191 - (1 << i)) << 23); }
constexpr float kProductUnit = 0x1p63f;

// A record in shared memory, in pieces of 16 bytes.
struct StagedRecord {
  uint4* pieces;
  int channels;

  SFI_ANYWHERE static int size(int channels) { return SFI_SKETCH_WORDS(channels) / 4; }

  // Four neighbouring rows of signs are spread over the banks. The gains are one more row.
  SFI_DEVICE uint4* signs(int row, int piece) const {
    return pieces + channels / 4 + row * 8 + (piece ^ row % 4 * 2);
  }

  SFI_DEVICE void request(const uint4* from) const {
    copy<2>(pieces + lane(), from + lane(), channels / 4);
    copy<5>(signs(lane() / 8, lane() % 8), from + channels / 4 + lane(), channels + 8);
  }

 private:
  // Heads of up to 128 take one turn of the loop.
  template <int Batch>
  SFI_DEVICE static void copy(uint4* to, const uint4* from, int count) {
    SFI_UNROLL_BY(1)
    for (int left = count - lane(); left > 0; left -= Batch * kWarp) {
      SFI_UNROLL
      for (int i = 0; i < Batch * kWarp; i += kWarp) {
        if (i < left) hw::copy_async(to + i, from + i, true);
      }
      to += Batch * kWarp, from += Batch * kWarp;
    }
  }
};

// Queries in shared memory, in two forms. Their rows have odd sizes, to spread them over the banks.
struct StagedQueries {
  uint4* pieces;
  int dim;

  SFI_ANYWHERE static int size(int dim) { return dim / 4 + dim / 8 + 1; }

  SFI_DEVICE float4* exact(int query) const {
    return reinterpret_cast<float4*>(pieces + query * size(dim));
  }
  // In bf16, times the inverse powers.
  SFI_DEVICE uint4* scaled(int query) const { return pieces + query * size(dim) + dim / 4; }

  SFI_DEVICE void put(int query, int eight, const float (&x)[8]) const {
    hw::store(exact(query) + 2 * eight, {x[0], x[1], x[2], x[3]});
    hw::store(exact(query) + 2 * eight + 1, {x[4], x[5], x[6], x[7]});
    const auto pair = [&](int i) {
      return narrow_pair(SFI_BFLOAT16, x[i] * inverse_power(i), x[i + 1] * inverse_power(i + 1));
    };
    hw::store(scaled(query) + eight, {pair(0), pair(2), pair(4), pair(6)});
  }
};

// The guesses for `Quads` times four queries. They share the work on the signs. `Unrolled` says
// that the head's size is a constant.
template <int Quads, bool Unrolled>
class Guesses {
  using Mma = cute::SM80_16x8x16_F32BF16BF16F32_TN;

 public:
  // Columns past the last of `count` queries repeat it.
  SFI_DEVICE Guesses(const StagedRecord& record, const StagedQueries& q, int first, int count)
      : record_(record), q_(q) {
    SFI_UNROLL
    for (int quad = 0; quad < Quads; ++quad)
      query_[quad] = lesser(first + 4 * quad + n_ % 4, count - 1);
    const int whole = q.dim / 32;
    if constexpr (Unrolled) {
      SFI_UNROLL
      for (int step = 0; step < whole; ++step) add_four_rows(step);
      if (record.channels > q.dim) add_two_rows(4 * whole);
    } else {
      SFI_UNROLL_BY(1)
      for (int step = 0; step < whole; ++step) add_four_rows(step);
      SFI_UNROLL_BY(1)
      for (int row = 4 * whole; row < record.channels / 8; row += 2) add_two_rows(row);
    }

    // Even lanes finish the products with the means, and odd ones those with the deviations.
    SFI_UNROLL
    for (int quad = 0; quad < Quads; ++quad) {
      const float2 own = dots_[quad];
      float dot = (j_ % 2 ? own.y : own.x) + hw::shuffle(j_ % 2 ? own.x : own.y, lane() ^ 1);
      dot += hw::shuffle(dot, lane() ^ 2);
      dots_[quad].x = dot + hw::shuffle(dot, lane() ^ 16);
    }
  }

  // Lane 4 n has query n of the quad.
  SFI_DEVICE float mean_dot(int quad) const { return dots_[quad].x; }

  // Where this lane's i-th pair of scores belongs among the record's tokens.
  SFI_DEVICE static int token(int i) {
    return lane() / 4 * 16 + 8 * i + lane() % 2 * 4 + (lane() & 2);
  }

  // Raises the scores to each token's best `guess - anchor`. None becomes NaN or +inf.
  SFI_DEVICE void raise(float scale, const float* anchors, float2 (&scores)[2]) const {
    float bases[Quads][2], offsets[Quads][2];
    const float unit = scale * kGainUnit;
    SFI_UNROLL
    for (int quad = 0; quad < Quads; ++quad) {
      const float base = dots_[quad].x * scale - hw::load(anchors + query_[quad]);
      SFI_UNROLL
      for (int e = 0; e < 2; ++e) {
        bases[quad][e] = hw::shuffle(base, j_ % 2 * 8 + 4 * e);
        offsets[quad][e] = hw::shuffle(dots_[quad].x * unit, j_ % 2 * 8 + 4 * e + 1);
      }
    }

    const uint4 all_gains = hw::load(record_.signs(record_.channels / 8, n_));
    float best[4][2];
    SFI_UNROLL
    for (int m = 0; m < 4; ++m) {
      const uint32_t gains = word_of(all_gains, m) >> j_ / 2 * 16;
      SFI_UNROLL
      for (int t = 0; t < 2; ++t) {
        const auto gain = static_cast<float>(static_cast<uint8_t>(gains >> 8 * t));
        SFI_UNROLL
        for (int i = 0; i < 2 * Quads; ++i) {
          // With signs of 0 and 1, the sum over signs of -1 and 1 is twice theirs, less all
          // weights.
          const float sum =
              sums_[i / 2][m][2 * t + i % 2] * (2 * kProductUnit * unit) - offsets[i / 2][i % 2];
          const float score = sum * gain + bases[i / 2][i % 2];
          best[m][t] = i ? fmaxf(best[m][t], score) : score;
        }
      }
    }

    // The neighbouring lane has the same tokens for the other two queries of each quad.
    const bool is_odd = j_ % 2;
    SFI_UNROLL
    for (int i = 0; i < 2; ++i) {
      const auto both = [&](int t, float before) {
        const float even = best[2 * i][t], odd = best[2 * i + 1][t];
        const float other = hw::shuffle(is_odd ? even : odd, lane() ^ 1);
        return fminf(fmaxf(fmaxf(is_odd ? odd : even, other), before), FLT_MAX);
      };
      scores[i] = {both(0, scores[i].x), both(1, scores[i].y)};
    }
  }

 private:
  SFI_DEVICE static uint32_t word_of(const uint4& x, int i) {
    return i == 0 ? x.x : i == 1 ? x.y : i == 2 ? x.z : x.w;
  }

  // `query` times the deviation, in the half of a pair that this lane's column sees.
  SFI_DEVICE uint32_t weight(__nv_bfloat162 query, uint32_t statistics) const {
    const uint32_t deviation = hw::pick_bytes(statistics, n_ < 4 ? 0x4410 : 0x1044);
    return bit_cast<uint32_t>(__hmul2(query, bit_cast<__nv_bfloat162>(deviation)));
  }

  SFI_DEVICE static float mean_of(uint32_t word) { return bit_cast<float>(word & 0xffff0000); }
  SFI_DEVICE static float deviation_of(uint32_t word) { return bit_cast<float>(word << 16); }

  // Each lane takes the eight channels of one row.
  SFI_DEVICE void add_four_rows(int step) {
    const uint4* words = record_.pieces + 2 * j_ + 8 * step;
    // The two columns of a query each take half of its exact products.
    const uint4 low = hw::load(words), high = hw::load(words + 1), own = hw::load(words + n_ / 4);
    uint32_t weights[Quads][8];
    SFI_UNROLL
    for (int quad = 0; quad < Quads; ++quad) {
      const uint4 pairs = hw::load(q_.scaled(query_[quad]) + j_ + 4 * step);
      SFI_UNROLL
      for (int i = 0; i < 8; ++i) {
        const auto pair = bit_cast<__nv_bfloat162>(word_of(pairs, i / 2));
        weights[quad][i] = weight(i % 2 ? __high2bfloat162(pair) : __low2bfloat162(pair),
                                  word_of(i < 4 ? low : high, i % 4));
      }
      const float4 four = hw::load(q_.exact(query_[quad]) + 2 * j_ + n_ / 4 + 8 * step);
      const float x[4] = {four.x, four.y, four.z, four.w};
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) {
        dots_[quad].x += x[i] * mean_of(word_of(own, i));
        dots_[quad].y += x[i] * deviation_of(word_of(own, i));
      }
    }
    multiply(hw::load(record_.signs(j_, n_) + 32 * step), 0, weights);
  }

  // Each lane takes four channels. This serves the fine ones, and a head's last 16.
  SFI_DEVICE void add_two_rows(int row) {
    static_assert(kFine == 16);
    const bool is_fine = 8 * row >= q_.dim;
    const uint4 words = hw::load(record_.pieces + 2 * row + j_);
    uint32_t weights[Quads][4];
    SFI_UNROLL
    for (int quad = 0; quad < Quads; ++quad) {
      float2 dots{};
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t word = word_of(words, i);
        const int channel = lesser<int>(is_fine ? word >> 16 : 8 * row + 4 * j_ + i, q_.dim - 1);
        const float x = hw::load(reinterpret_cast<float*>(q_.exact(query_[quad])) + channel);
        weights[quad][i] = weight(__float2bfloat162_rn(x * inverse_power(i)), word);
        dots.x += x * mean_of(word), dots.y += x * deviation_of(word);
      }
      // Both columns of the query have these products whole.
      if (!is_fine) dots_[quad].x += dots.x / 2;
      dots_[quad].y += dots.y / 2;
    }
    multiply(hw::load(record_.signs(row + j_ / 2, n_)), j_ % 2 * 4, weights);
  }

  // Adds `Bits` channels, which start at bit `first` of each byte.
  template <int Bits>
  SFI_DEVICE void multiply(const uint4& signs, int first, const uint32_t (&weights)[Quads][Bits]) {
    SFI_UNROLL
    for (int i = 0; i < Bits; i += 2) {
      const uint32_t mask = 0x00800080u << i, next = mask << 1;
      SFI_UNROLL
      for (int m = 0; m < 4; ++m) {
        const uint32_t even = word_of(signs, m) << (7 - first),
                       odd = word_of(signs, m) >> (1 + first);
        const uint32_t a[4] = {even & mask, odd & mask, even & next, odd & next};
        SFI_UNROLL
        for (int quad = 0; quad < Quads; ++quad)
          hw::mma<Mma>(sums_[quad][m], a, weights[quad][i], weights[quad][i + 1]);
      }
    }
  }

  const int n_ = lane() / 4, j_ = lane() % 4;
  const StagedRecord record_;
  const StagedQueries q_;
  int query_[Quads];
  float2 dots_[Quads] = {};  // of the query with the means, and with the deviations
  // sums_[quad][m][2 t + e] is token 16 n + 4 m + 2 (j / 2) + t, for query 2 (j % 2) + e.
  float sums_[Quads][4][4] = {};
};

}  // namespace sfi::cuda
