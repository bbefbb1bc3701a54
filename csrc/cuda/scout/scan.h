// Guesses logits from the sketch on tensor cores. A warp takes one record: the signs, as +-1 in
// bf16, are the left operand, and the channels of eight queries times the deviations the right.
//
// A product may take its channels in any order, so lane 4 n + j simply takes the j-th eight of each
// 32, for query n and for tokens 16 n to 16 n + 15: every operand is then one load of 16 bytes.
#pragma once

#include "cuda/scout/params.h"

namespace sfi::cuda {

struct ScoutScan {
  struct Params : ScoutParams {
    int32_t groups_per_block, blocks_per_list;
  };
  static constexpr const char* kName = "scout_scan";
  static constexpr int kWarps = 4, kThreads = kWarps * kWarp, kResident = 4;
  static constexpr int kPassQueries = 16;  // more of them read the sketch again

  using Mma = cute::SM80_16x8x16_F32BF16BF16F32_TN;

  // Shared memory holds the records, then the queries. All sizes count pieces of 16 bytes.
  SFI_ANYWHERE static int record_pieces(int channels) { return SFI_SKETCH_WORDS(channels) / 4; }
  SFI_ANYWHERE static int query_pieces(int dim) { return dim / 4 + 1; }  // odd, to spread banks
  static size_t shared_bytes(const ScoutParams& p) {
    const int queries = p.queries < kPassQueries ? p.queries : kPassQueries;
    return 16 * (kWarps * record_pieces(p.channels) + queries * query_pieces(p.dim));
  }

  // Spreads four neighbouring rows of signs over the banks. The gains are one more row.
  SFI_DEVICE static int swizzle(int row, int piece) { return row * 8 + (piece ^ row % 4 * 2); }

  SFI_DEVICE static void run(const Params& p) {
    const int list = hw::block() / p.blocks_per_list, b = list / p.heads, h = list % p.heads;
    const auto groups = static_cast<int>(ceil_div(hw::load(p.ends + list), kGroup));
    const int begin = hw::block() % p.blocks_per_list * p.groups_per_block;
    const int end = lesser(begin + p.groups_per_block, groups);
    if (begin >= end) return;
    uint4* record = hw::shared<uint4>() + warp() * record_pieces(p.channels);
    float4* q = hw::shared<float4>() + kWarps * record_pieces(p.channels);

    for (int first = 0; first < p.queries; first += kPassQueries) {
      const int queries = lesser(p.queries - first, kPassQueries);
      stage_queries(p, b, h * p.queries + first, queries, q);
      // Lane i keeps the anchor of query i.
      const float anchor =
          lane() < queries ? hw::load(p.anchors + int64_t{list} * p.queries + first + lane()) : 0;
      for (int base = begin; base < end; base += kWarps) {
        const int group = base + warp();
        if (group < end) stage_record(p, read<int32_t>(p.sketch.table, b, group), h, record);
        hw::commit_copies();
        hw::wait_copies<0>();
        hw::sync_block();  // the records and the queries are there
        if (group < end) {
          auto* to =
              reinterpret_cast<float4*>(p.scores + list * p.stride + group * kGroup) + lane();
          float4 best = first ? hw::load(to) : float4{-kInf, -kInf, -kInf, -kInf};
          for (int r = 0; r < queries; r += 8) {
            const float mean_logit = guess(p, record, q, anchor, r, queries, best);
            const int query = first + r + lane() / 4;
            if (present(p.step.group_logits) && lane() % 4 == 0 && query < p.queries)
              hw::store(at<float>(p.step.group_logits, list, query / 4, group) + query % 4,
                        mean_logit);
          }
          hw::store(to, best);
        }
        hw::sync_block();  // both may be overwritten
      }
    }
  }

 private:
  SFI_DEVICE static void stage_queries(const Params& p, int b, int first, int count, float4* q) {
    const int eights = p.dim / 8;
    for (int i = hw::thread(); i < count * eights; i += kThreads) {
      float x[8];
      load_eight(p.q.dtype, at(p.q, b, 0, first + i / eights), i % eights * 8, x);
      float4* to = q + i / eights * query_pieces(p.dim) + i % eights * 2;
      hw::store(to, {x[0] * p.scale, x[1] * p.scale, x[2] * p.scale, x[3] * p.scale});
      hw::store(to + 1, {x[4] * p.scale, x[5] * p.scale, x[6] * p.scale, x[7] * p.scale});
    }
  }

  SFI_DEVICE static void stage_record(const Params& p, int32_t number, int h, uint4* to) {
    const uint4* from = at<uint4>(p.sketch.records, number, h);
    const int signs = p.channels / 4;
    for (int i = lane(); i < record_pieces(p.channels); i += kWarp) {
      const int place = i < signs ? i : signs + swizzle((i - signs) / 8, (i - signs) % 8);
      hw::copy_async(to + place, from + i, true);
    }
  }

  // Bits 2 pair and the next of a byte, as two numbers: 1 where set, and -1 elsewhere.
  SFI_DEVICE static uint32_t expand(uint32_t byte, int pair) {
    return (byte * (0x8001u << (15 - 2 * pair)) & 0x80008000u) ^ 0xbf80bf80u;
  }

  SFI_DEVICE static uint32_t byte_of(const uint4& bytes, int i) {
    const uint32_t words[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
    return words[i / 4] >> i % 4 * 8 & 255;
  }

  // One more product takes the fine channels, four to a lane.
  SFI_DEVICE static void add_fine(int dim, const uint4* record, const float4* q,
                                  float (&sums)[8][4]) {
    static_assert(kFine == 16);
    const int j = lane() % 4;
    const uint4 w = hw::load(record + dim / 4 + j);
    const uint4 signs = hw::load(record + (dim + kFine) / 4 + swizzle(dim / 8 + j / 2, lane() / 4));
    const auto weight = [&](uint32_t word) {
      const float* x = reinterpret_cast<const float*>(q) + lesser<int>(word >> 16, dim - 1);
      return hw::load(x) * widen_pair(SFI_BFLOAT16, word).x;
    };
    const uint32_t low = narrow_pair(SFI_BFLOAT16, weight(w.x), weight(w.y));
    const uint32_t high = narrow_pair(SFI_BFLOAT16, weight(w.z), weight(w.w));
    SFI_UNROLL
    for (int i = 0; i < 8; ++i) {
      const uint32_t even = byte_of(signs, 2 * i) >> j % 2 * 4;
      const uint32_t odd = byte_of(signs, 2 * i + 1) >> j % 2 * 4;
      const uint32_t a[4] = {expand(even, 0), expand(odd, 0), expand(even, 1), expand(odd, 1)};
      hw::mma<Mma>(sums[i], a, low, high);
    }
  }

  // Raises `best`, the scores of tokens 4 lane to 4 lane + 3, to those of eight queries. Returns
  // the logit of the group's mean for this lane's query.
  SFI_DEVICE static float guess(const Params& p, const uint4* record, const float4* q, float anchor,
                                int first, int queries, float4& best) {
    const int dim = p.dim;
    const int n = lane() / 4, j = lane() % 4, query = lesser(first + n, queries - 1);
    const uint4* rows = record + p.channels / 4;
    float sums[8][4] = {}, base = 0;  // sums[i]: tokens 2 i and 2 i + 1, by queries 2 j and 2 j + 1
    for (int step = 0; step < dim / 8; step += 4) {
      const int row = step + j;
      uint32_t weights[4] = {};
      uint4 signs{};
      if (row < dim / 8) {
        signs = hw::load(rows + swizzle(row, n));
        SFI_UNROLL
        for (int half = 0; half < 2; ++half) {
          const uint4 w = hw::load(record + 2 * row + half);
          const float4 x = hw::load(q + query * query_pieces(dim) + 2 * row + half);
          const float2 s[4] = {widen_pair(SFI_BFLOAT16, w.x), widen_pair(SFI_BFLOAT16, w.y),
                               widen_pair(SFI_BFLOAT16, w.z), widen_pair(SFI_BFLOAT16, w.w)};
          base += x.x * s[0].y + x.y * s[1].y + x.z * s[2].y + x.w * s[3].y;
          weights[2 * half] = narrow_pair(SFI_BFLOAT16, x.x * s[0].x, x.y * s[1].x);
          weights[2 * half + 1] = narrow_pair(SFI_BFLOAT16, x.z * s[2].x, x.w * s[3].x);
        }
      }
      SFI_UNROLL
      for (int i = 0; i < 8; ++i) {
        const uint32_t even = byte_of(signs, 2 * i), odd = byte_of(signs, 2 * i + 1);
        SFI_UNROLL
        for (int pair = 0; pair < 4; pair += 2) {
          const uint32_t a[4] = {expand(even, pair), expand(odd, pair), expand(even, pair + 1),
                                 expand(odd, pair + 1)};
          hw::mma<Mma>(sums[i], a, weights[pair], weights[pair + 1]);
        }
      }
    }

    if (p.channels > dim) add_fine(dim, record, q + query * query_pieces(dim), sums);

    const float mean_logit = warp_sum<4>(base);
    base = mean_logit - hw::shuffle(anchor, query);
    const float bases[2] = {hw::shuffle(base, 8 * j), hw::shuffle(base, 8 * j + 4)};
    const uint4 gains = hw::load(rows + swizzle(p.channels / 8, n));
    float own[4] = {best.x, best.y, best.z, best.w};
    SFI_UNROLL
    for (int t = 0; t < 16; ++t) {
      const float gain = byte_of(gains, t) * kGainUnit;
      const float* sum = sums[t / 2] + t % 2 * 2;
      const float top = warp_max<4>(fmaxf(sum[0] * gain + bases[0], sum[1] * gain + bases[1]));
      if (t / 4 == j) own[t % 4] = fminf(fmaxf(top, own[t % 4]), FLT_MAX);
    }
    best = {own[0], own[1], own[2], own[3]};
    return mean_logit;
  }
};

}  // namespace sfi::cuda
