// Guesses logits from the sketch without unpacking its bits. Four sign bits pick one of 16 sums of
// weights, so a byte shuffle serves four channels of a whole vector of tokens. The weights, a
// query's channels times the group's deviations, are rounded so that four picks fit a byte.
#pragma once

#include "common/sketch.h"
#include "cpu/simd/formats.h"
#include "cpu/simd/tile.h"

namespace sfi::cpu {
namespace {

using Bytes = uint8_t __attribute__((vector_size(sizeof(Vec))));
using Shorts = uint16_t __attribute__((vector_size(sizeof(Vec))));

// Channels are taken in blocks of four vectors, transposed: lane i holds the i-th nibble's.
constexpr int kBlock = 4 * kLanes, kMostBlocks = (SFI_MAX_MLA_DIM + kBlock - 1) / kBlock;
constexpr float kTableRange = 61;  // with four roundings, 63

SFI_INLINE Bytes look_up(const char* table, Bytes nibbles) {
#if defined(__AVX512BW__)
  const __m512i all = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table));
  return (Bytes)_mm512_shuffle_epi8(all, (__m512i)nibbles);
#elif defined(__AVX2__)
  const __m256i all = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return (Bytes)_mm256_shuffle_epi8(all, (__m256i)nibbles);
#elif defined(__clang__)
  Bytes picked;
  for (int i = 0; i < 16; ++i) picked[i] = table[nibbles[i]];
  return picked;
#else
  return __builtin_shuffle(load<Bytes>(table), nibbles);
#endif
}

// Within each span of lanes, the first or second halves of a and b, in turn.
template <int Span, int High>
struct Zip {
  static constexpr int source(int i) {
    return i / Span * Span + High * Span / 2 + i % Span / 2 + i % 2 * kLanes;
  }
};

// Within each span of lanes, turns four vectors of [4, Span] into [Span, 4].
template <int Span>
SFI_INLINE void interleave(const Vec* in, Vec* out) {
  const auto low = [](Vec a, Vec b) { return shuffle<Zip<Span, 0>>(a, b, Lanes{}); };
  const auto high = [](Vec a, Vec b) { return shuffle<Zip<Span, 1>>(a, b, Lanes{}); };
  const Vec l0 = low(in[0], in[2]), l1 = low(in[1], in[3]);
  const Vec h0 = high(in[0], in[2]), h1 = high(in[1], in[3]);
  out[0] = low(l0, l1), out[1] = high(l0, l1), out[2] = low(h0, h1), out[3] = high(h0, h1);
}

SFI_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & INT32_MAX); }
SFI_INLINE Vec to_floats(Bits x) { return __builtin_convertvector((Ints)x, Vec); }

struct Statistics {
  Vec mean[kMostBlocks][4], deviation[kMostBlocks][4];

  SFI_INLINE void read(const char* record, int head_dim, int blocks) {
    for (int block = 0; block < blocks; ++block) {
      Vec words[4], by_bit[4];
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) words[i] = load(record + (4 * block + i) * sizeof(Vec));
      transpose_quads(words, by_bit);
      const auto exists = (Bits)(iota() * 4 + block * kBlock < head_dim);
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) {
        mean[block][i] = (Vec)((Bits)by_bit[i] & exists & 0xffff0000u);
        deviation[block][i] = (Vec)(((Bits)by_bit[i] & exists) << 16);
      }
    }
  }
};

// One query against one group: a guess is `base + gain * (picks * unit - shift)`.
struct Tables {
  Vec entries[kMostBlocks][4];  // nibble 4 j + i of a block has the j-th 16 bytes of vector i
  Vec base, unit, shift;

  SFI_INLINE void build(const Vec* q, float anchor, const Statistics& group, int head_dim,
                        int blocks) {
    Vec dot{}, widest{};
    for (int block = 0; block < blocks; ++block) {
      Vec* w = entries[block];
      const Vec *x = q + 4 * block, *mean = group.mean[block];
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) w[i] = x[i] * group.deviation[block][i];
      dot += x[0] * mean[0] + x[1] * mean[1] + x[2] * mean[2] + x[3] * mean[3];
      widest =
          max((magnitude(w[0]) + magnitude(w[1])) + (magnitude(w[2]) + magnitude(w[3])), widest);
    }
    widest = max(lane_max(widest), splat(1e-30f));
    const Vec to_steps = kTableRange / widest;
    // A lane holds four entries, and these put a number into some of them. In registers, they stay
    // one multiplication.
    const Bits all = held(Bits{} + 0x01010101), odd = held(Bits{} + 0x01000100);
    const Bits upper = held(Bits{} + 0x01010000);
    Bits halves{};
    for (int block = 0; block < blocks; ++block) {
      constexpr float kRound = 3 << 22;  // adding it leaves the nearest integer in the low bits
      Bits w[4];
      SFI_UNROLL
      for (int i = 0; i < 4; ++i)
        w[i] = (Bits)(entries[block][i] * to_steps + kRound) - (Bits)splat(kRound);
      // Centred on 31.5 or 32, each entry is from 0 to 63, so none borrows from the next.
      const Bits lift = 64 - (w[0] + w[1] + w[2] + w[3]);
      halves += lift & 1;
      const Bits first = (lift >> 1) * all + w[0] * odd + w[1] * upper;
      const Bits second = first + w[2] * all, fourth = w[3] * all;
      const Vec words[4] = {(Vec)first, (Vec)second, (Vec)(first + fourth), (Vec)(second + fourth)};
      interleave<4>(words, entries[block]);
    }
    base = lane_sum(dot) - anchor;
    unit = widest * (2 * kGainUnit / kTableRange);
    shift = (8.f * head_dim - 0.5f * lane_sum(to_floats(halves))) * unit;
  }
};

// Raises `best`, the scores of a vector of tokens as [token % 4, token / 4], to these queries'.
// The next record lies `ahead` bytes on, and is prefetched at the pace at which this one is read.
template <int Queries>
SFI_INLINE void scan_tokens(const Tables* tables, const char* signs, int64_t ahead, int head_dim,
                            Vec* best) {
  // The sums of even bytes overflow into the odd ones, which are summed apart and taken out again.
  Shorts both[Queries] = {}, odd[Queries] = {};
  for (int c = 0; c < head_dim; c += 16, signs += 2 * kGroup) {
    prefetch(signs + ahead), prefetch(signs + ahead + kGroup);
    const Bytes a = load<Bytes>(signs), b = load<Bytes>(signs + kGroup);
    const Bytes nibbles[4] = {a & 15, (Bytes)((Shorts)a >> 4) & 15, b & 15,
                              (Bytes)((Shorts)b >> 4) & 15};
    const uint32_t offset = uint32_t(c) / kBlock * 4 * sizeof(Vec) + uint32_t(c) % kBlock;
    SFI_UNROLL
    for (int r = 0; r < Queries; ++r) {
      const char* table = reinterpret_cast<const char*>(tables[r].entries) + offset;
      Bytes picks{};
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) picks += look_up(table + i * sizeof(Vec), nibbles[i]);
      both[r] = held(both[r] + (Shorts)picks), odd[r] = held(odd[r] + ((Shorts)picks >> 8));
    }
  }
  prefetch(signs + ahead);
  const Bits gains = load<Bits>(signs);
  const Vec gain[4] = {to_floats(gains & 255), to_floats(gains >> 8 & 255),
                       to_floats(gains >> 16 & 255), to_floats(gains >> 24)};
  SFI_UNROLL
  for (int r = 0; r < Queries; ++r) {
    const Bits evens = (Bits)(both[r] - (odd[r] << 8)), odds = (Bits)odd[r];
    const Bits picks[4] = {evens & 0xffff, odds & 0xffff, evens >> 16, odds >> 16};
    const Tables& t = tables[r];
    SFI_UNROLL
    for (int i = 0; i < 4; ++i) {
      best[i] = max((to_floats(picks[i]) * t.unit - t.shift) * gain[i] + t.base, best[i]);
    }
  }
}

template <int Queries>
[[gnu::noinline]] void scan_quad(const Vec* q, const float* anchors, const Statistics& group,
                                 const char* signs, int64_t ahead, int head_dim, Vec* best) {
  const int blocks = (head_dim + kBlock - 1) / kBlock;
  Tables tables[Queries];
  for (int r = 0; r < Queries; ++r)
    tables[r].build(q + r * 4 * blocks, anchors[r], group, head_dim, blocks);
  for (int t = 0; t < kGroup; t += sizeof(Vec)) {
    scan_tokens<Queries>(tables, signs + t, ahead, head_dim, best + t / kLanes);
  }
}

void scan(const Scan& s, float* scratch) {
  const int blocks = (s.head_dim + kBlock - 1) / kBlock;
  Vec* q = reinterpret_cast<Vec*>(scratch);
  for (int r = 0; r < s.queries; ++r) {
    for (int block = 0; block < blocks; ++block) {
      Vec channels[4];
      for (int i = 0; i < 4; ++i) {
        channels[i] = load_within(s.q + r * s.head_dim, block * kBlock + i * kLanes, s.head_dim, 0);
      }
      transpose_quads(channels, q + (r * blocks + block) * 4);
    }
  }

  constexpr decltype(&scan_quad<1>) kBySize[] = {scan_quad<1>, scan_quad<2>, scan_quad<3>,
                                                 scan_quad<4>};
  Statistics group;
  for (int32_t g = s.begin; g < s.end; ++g) {
    const char* record = s.records + s.table[g] * s.record_stride;
    const char* next = s.records + s.table[min(g + 1, s.end - 1)] * s.record_stride;
    for (int line = 0; line < 4 * s.head_dim; line += kLine) prefetch(next + line);
    group.read(record, s.head_dim, blocks);
    Vec best[kGroup / kLanes];
    for (Vec& scores : best) scores = splat(-kInf);
    for (int r = 0; r < s.queries; r += kQuad) {
      kBySize[min(s.queries - r, kQuad) - 1](q + r * 4 * blocks, s.anchors + r, group,
                                             record + 4 * s.head_dim, next - record, s.head_dim,
                                             best);
    }
    for (int t = 0; t < kGroup; t += 4 * kLanes) {
      Vec in_order[4];
      interleave<kLanes>(best + t / kLanes, in_order);
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) {
        store(s.scores + int64_t{g} * kGroup + t + i * kLanes, min(in_order[i], splat(-kLowest)));
      }
    }
  }
}

}  // namespace
}  // namespace sfi::cpu
