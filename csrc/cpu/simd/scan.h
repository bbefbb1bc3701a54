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

// Channels are taken in blocks of four vectors, transposed so that each lane has one nibble's.
constexpr int kBlock = 4 * kLanes, kMostBlocks = (SFI_MAX_MLA_DIM + kBlock - 1) / kBlock;
constexpr float kTableRange = 61;  // with four roundings, 63

SFI_INLINE Bytes look_up(const char* table, Bytes nibbles) {
#if defined(__AVX512BW__)
  const __m512i all = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table));
  return (Bytes)_mm512_shuffle_epi8(all, (__m512i)nibbles);
#elif defined(__AVX2__)
  const __m256i all = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return (Bytes)_mm256_shuffle_epi8(all, (__m256i)nibbles);
#elif defined(__ARM_NEON)
  return (Bytes)vqtbl1q_u8(load<uint8x16_t>(table), (uint8x16_t)nibbles);
#else  // x86 without AVX2 has no shuffle of bytes to rely on.
  Bytes picked;
  for (int i = 0; i < 16; ++i) picked[i] = table[nibbles[i]];
  return picked;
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

// Lane 4 j + i gets the j-th nibble of vector i, so no shuffle crosses 128 bits. `tabulate`
// shuffles in the same way, which puts the tables back in the order of their nibbles.
SFI_INLINE void by_nibble(const Vec* in, Vec* out) { interleave<4>(in, out); }

SFI_INLINE Vec to_floats(Bits x) { return __builtin_convertvector((Ints)x, Vec); }

struct Statistics {
  Vec mean[kMostBlocks][4], deviation[kMostBlocks][4];

  SFI_INLINE void read(const char* record, int head_dim, int blocks) {
    for (int block = 0; block < blocks; ++block) {
      Vec words[4], by_bit[4];
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int channel = block * kBlock + i * kLanes;
        words[i] = channel < head_dim ? load(record + 4 * channel) : Vec{};
      }
      by_nibble(words, by_bit);
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) {
        mean[block][i] = (Vec)((Bits)by_bit[i] & 0xffff0000u);
        deviation[block][i] = (Vec)((Bits)by_bit[i] << 16);
      }
    }
  }
};

// Four queries, each in blocks, and once more channel by channel for the fine channels to look up.
struct Quad {
  const Vec* blocks;
  const float* by_channel;  // [head_dim, kQuad]
  Vec anchors;
};

template <int Lane>
struct Spread {
  static constexpr int source(int i) { return i / 4 * 4 + Lane; }
};

// Each run of four lanes takes the value of its i-th.
SFI_INLINE Vec spread_lane(Vec v, int i) {
  const Vec all[4] = {shuffle<Spread<0>>(v, v, Lanes{}), shuffle<Spread<1>>(v, v, Lanes{}),
                      shuffle<Spread<2>>(v, v, Lanes{}), shuffle<Spread<3>>(v, v, Lanes{})};
  return all[i];
}

// Lane 4 j + r holds row(j)[r].
template <class Row>
SFI_INLINE Vec join_rows(Row row) {
  using Four = float __attribute__((vector_size(16)));
  const auto four = [&](int j) { return load<Four>(row(j)); };
#if defined(__AVX2__)
  const auto eight = [&](int j) { return _mm256_set_m128(four(j + 1), four(j)); };
#endif
#if defined(__AVX512DQ__)
  return _mm512_maskz_insertf32x8(0xffff, _mm512_castps256_ps512(eight(0)), eight(2), 1);
#elif defined(__AVX2__)
  return eight(0);
#else
  return four(0);
#endif
}

SFI_INLINE Vec reach(const Vec* w) {
  return (magnitude(w[0]) + magnitude(w[1])) + (magnitude(w[2]) + magnitude(w[3]));
}

// Turns the four weights of each lane's nibble into its table. Returns 1 where that is centred on
// 31.5, and 0 where on 32. Each entry is from 0 to 63, so none borrows from the next.
SFI_INLINE Bits tabulate(Vec* entries, Vec to_steps) {
  constexpr float kRound = 3 << 22;  // adding it leaves the nearest integer in the low bits
  // A lane holds four entries, and these put a number into some of them. In registers, they stay
  // one multiplication.
  const Bits all = held(Bits{} + 0x01010101), odd = held(Bits{} + 0x01000100);
  const Bits upper = held(Bits{} + 0x01010000);
  Bits w[4];
  SFI_UNROLL
  for (int i = 0; i < 4; ++i) w[i] = (Bits)(entries[i] * to_steps + kRound) - (Bits)splat(kRound);
  const Bits lift = 64 - (w[0] + w[1] + w[2] + w[3]);
  const Bits first = (lift >> 1) * all + w[0] * odd + w[1] * upper;
  const Bits second = first + w[2] * all, fourth = w[3] * all;
  const Vec words[4] = {(Vec)first, (Vec)second, (Vec)(first + fourth), (Vec)(second + fourth)};
  interleave<4>(words, entries);
  return lift & 1;
}

// A quad of queries against one group: a guess is `base + gain * (picks * unit - shift)`. The fine
// channels of all four queries fill whole vectors together.
template <int Queries>
struct Tables {
  static constexpr int kSpans = kLanes / 4, kFineBlocks = kFine / 4 / kSpans;

  Vec entries[Queries][kMostBlocks][4];  // 16 bytes for each nibble
  Vec fine[kFineBlocks][kQuad];          // nibble j of a block: the j-th 16 bytes of its query's
  float mean_logit[kLanes], base[kLanes], unit[kLanes], shift[kLanes];  // by query

  // The next record lies `ahead` bytes on. Its statistics are prefetched meanwhile.
  SFI_INLINE void build(const Quad& q, const Statistics& group, const char* record, int64_t ahead,
                        int head_dim, bool is_fine) {
    const int blocks = (head_dim + kBlock - 1) / kBlock;
    Vec dots[kQuad] = {}, reaches[kQuad] = {}, halves[kQuad] = {};
    for (int block = 0; block < blocks; ++block) {
      SFI_UNROLL
      for (int r = 0; r < Queries; ++r) {
        Vec* w = entries[r][block];
        const Vec *x = q.blocks + 4 * (r * blocks + block), *mean = group.mean[block];
        SFI_UNROLL
        for (int i = 0; i < 4; ++i) w[i] = x[i] * group.deviation[block][i];
        dots[r] += x[0] * mean[0] + x[1] * mean[1] + x[2] * mean[2] + x[3] * mean[3];
        reaches[r] = max(reach(w), reaches[r]);
      }
    }
    Vec widest = fold_quad(reaches, [](Vec a, Vec b) { return max(a, b); });
    if (is_fine) widest = max(weigh_fine(q, record + 4 * head_dim, head_dim), widest);
    widest = max(widest, splat(1e-30f));
    const Vec to_steps = kTableRange / widest;
    float steps[kLanes];
    store(steps, to_steps);
    prefetch(record + ahead + 4 * head_dim);
    for (int block = 0; block < blocks; ++block) {
      SFI_UNROLL
      for (int line = 0; line < 4 * kBlock; line += kLine)
        prefetch(record + ahead + 4 * kBlock * block + line);
      SFI_UNROLL
      for (int r = 0; r < Queries; ++r)
        halves[r] += to_floats(tabulate(entries[r][block], splat(steps[r])));
    }
    Vec centre = 8.f * head_dim - 0.5f * sum_quad(halves);
    if (is_fine) {
      Bits more{};
      for (Vec* block : fine) more += tabulate(block, to_steps);
      centre += 8.f * kFine - 0.5f * lane_sum<kQuad>(to_floats(more));
    }
    const Vec dot = sum_quad(dots), step = widest * (2 * kGainUnit / kTableRange);
    store(mean_logit, dot), store(base, dot - q.anchors);
    store(unit, step), store(shift, centre * step);
  }

  // Leaves the weights in `fine`, and returns each query's widest nibble.
  SFI_INLINE Vec weigh_fine(const Quad& q, const char* words, int head_dim) {
    Vec widest{};
    SFI_UNROLL
    for (int block = 0; block < kFineBlocks; ++block, words += sizeof(Vec)) {
      const Vec deviations = (Vec)(load<Bits>(words) << 16);
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Vec x = join_rows([&](int j) {
          const int channel = load<uint16_t>(words + 4 * (4 * j + i) + 2);
          return q.by_channel + min(channel, head_dim - 1) * kQuad;
        });
        fine[block][i] = x * spread_lane(deviations, i);
      }
      widest = max(reach(fine[block]), widest);
    }
    return lane_max<kQuad>(widest);
  }
};

// Raises `best`, the scores of a vector of tokens as [token % 4, token / 4], to these queries'.
// It prefetches the `next` record in the order of its addresses, as fast as it reads this one.
template <int Queries>
SFI_INLINE void scan_tokens(const Tables<Queries>& t, const char* signs, const char*& next,
                            int head_dim, bool is_fine, Vec* best) {
  // The sums of even bytes overflow into the odd ones, which are summed apart and taken out again.
  Shorts both[Queries] = {}, odd[Queries] = {};
  const auto prefetch_next = [&](int bytes) __attribute__((always_inline)) {
    for (int line = 0; line < bytes; line += kLine) prefetch(next + line);
    next += bytes;
  };
  const auto add_sixteen_channels = [&](auto table) __attribute__((always_inline)) {
    prefetch_next(2 * sizeof(Vec));
    const Bytes a = load<Bytes>(signs), b = load<Bytes>(signs + kGroup);
    const Bytes nibbles[4] = {a & 15, (Bytes)((Shorts)a >> 4) & 15, b & 15,
                              (Bytes)((Shorts)b >> 4) & 15};
    SFI_UNROLL
    for (int r = 0; r < Queries; ++r) {
      Bytes picks{};
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) picks += look_up(table(r, i), nibbles[i]);
      both[r] = held(both[r] + (Shorts)picks), odd[r] = held(odd[r] + ((Shorts)picks >> 8));
    }
    signs += 2 * kGroup;
  };
  for (uint32_t c = 0; c < uint32_t(head_dim); c += 16) {
    add_sixteen_channels(
        [&](int r, int i) { return reinterpret_cast<const char*>(t.entries[r]) + 4 * c + 16 * i; });
  }
  static_assert(kFine == 16);
  if (is_fine) {
    add_sixteen_channels([&](int r, int i) {
      return reinterpret_cast<const char*>(&t.fine[i / t.kSpans][r]) + i % t.kSpans * 16;
    });
  }
  prefetch_next(sizeof(Vec));
  const Bits gains = load<Bits>(signs);
  const Vec gain[4] = {to_floats(gains & 255), to_floats(gains >> 8 & 255),
                       to_floats(gains >> 16 & 255), to_floats(gains >> 24)};
  SFI_UNROLL
  for (int r = 0; r < Queries; ++r) {
    const Bits evens = (Bits)(both[r] - (odd[r] << 8)), odds = (Bits)odd[r];
    const Bits picks[4] = {evens & 0xffff, odds & 0xffff, evens >> 16, odds >> 16};
    SFI_UNROLL
    for (int i = 0; i < 4; ++i) {
      best[i] = max((to_floats(picks[i]) * t.unit[r] - t.shift[r]) * gain[i] + t.base[r], best[i]);
    }
  }
}

template <int Queries>
[[gnu::noinline]] void scan_quad(const Scan& s, const Quad& q, const Statistics& group,
                                 const char* record, int64_t ahead, float* mean_logits, Vec* best) {
  const int head_dim = s.head_dim;
  const bool is_fine = s.is_fine;
  Tables<Queries> tables;
  tables.build(q, group, record, ahead, head_dim, is_fine);
  if (mean_logits) __builtin_memcpy(mean_logits, tables.mean_logit, kQuad * sizeof(float));
  const char* signs = record + 4 * (head_dim + is_fine * kFine);
  const char* next = signs + ahead;
  for (int t = 0; t < kGroup; t += sizeof(Vec)) {
    scan_tokens(tables, signs + t, next, head_dim, is_fine, best + t / kLanes);
  }
}

void scan(const Scan& s, float* scratch) {
  const int blocks = (s.head_dim + kBlock - 1) / kBlock, padded = (s.queries + 3) / kQuad * kQuad;
  Vec* q = reinterpret_cast<Vec*>(scratch);
  float* by_channel = scratch + padded * blocks * kBlock;
  for (int r = 0; r < padded; ++r) {
    const float* query = s.q + min(r, s.queries - 1) * s.head_dim;
    for (int block = 0; block < blocks; ++block) {
      Vec channels[4];
      for (int i = 0; i < 4; ++i)
        channels[i] = load_within(query, block * kBlock + i * kLanes, s.head_dim, 0);
      by_nibble(channels, q + (r * blocks + block) * 4);
    }
    float* to = by_channel + r / kQuad * kQuad * s.head_dim + r % kQuad;
    for (int c = 0; s.is_fine && c < s.head_dim; ++c) to[c * kQuad] = query[c];
  }

  constexpr decltype(&scan_quad<1>) kBySize[] = {scan_quad<1>, scan_quad<2>, scan_quad<3>,
                                                 scan_quad<4>};
  Statistics group;
  for (int32_t g = s.begin; g < s.end; ++g) {
    const char* record = s.records + s.table[g] * s.record_stride;
    const char* next = s.records + s.table[min(g + 1, s.end - 1)] * s.record_stride;
    group.read(record, s.head_dim, blocks);
    Vec best[kGroup / kLanes];
    for (Vec& scores : best) scores = splat(-kInf);
    for (int r = 0; r < s.queries; r += kQuad) {
      const Quad quad{q + r * 4 * blocks, by_channel + r * s.head_dim,
                      join_rows([&](int) { return s.anchors + r; })};
      float* mean_logits =
          s.group_logits ? s.group_logits + r / kQuad * s.quad_stride + g * kQuad : nullptr;
      kBySize[min(s.queries - r, kQuad) - 1](s, quad, group, record, next - record, mean_logits,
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
