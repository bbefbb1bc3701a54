// The main loop of dense, scored, sparse and packed decode.
//
// The grid is fixed, and fills the GPU. Each block computes its equal share of all tiles from the
// lengths on the device, so one slow row spreads over all multiprocessors. The last block to finish
// a head merges it.
//
// Tiles of 64 tokens, or 32 for a head_dim above 128, arrive by cp.async in two to four stages. Up
// to 16 queries of a KV head fill the M dimension of mma.m16n8k16; every further 16 read K and V
// again. Four warps split Q K^T by tokens and P V by channels. That costs a second barrier for each
// tile, but each thread holds only a quarter of the accumulators.
#pragma once

#include "cuda/decode/count.h"
#include "cuda/decode/merge.h"
#include "cuda/decode/tokens.h"
#include "cuda/unread/logit.h"

namespace sfi::cuda {

template <class Cores>
struct alignas(128) AttendStorage {
  typename Cores::Storage tiles;
  union alignas(16) {
    // A tile's logits, on their way from the warps that made them to all warps. The padding puts
    // the four rows of a half warp in different banks.
    float2 logits[kUnitQueries][Cores::kTile / 2 + 4];
    UnreadLogits::Storage unread;
    Merge::Storage merge;
  };
  int32_t positions[Cores::kStages][Cores::kTile];
  Stretch stretch;
};

// One block's work on one unit. A thread serves two queries: `half` 0 and 1 of its fragments.
template <class Cores>
class Segment {
  static constexpr int kTile = Cores::kTile, kStages = Cores::kStages;
  static constexpr int kWarpTokens = Cores::kWarpTokens, kFragments = Cores::kWarpChannels / 8;
  using List = TokenList<kTile, Cores::kFp8>;

 public:
  SFI_DEVICE Segment(const DecodeParams& p, AttendStorage<Cores>& storage, const Row<kTile>& row,
                     int b, int h, int first_query)
      : p_(p),
        storage_(storage),
        cores_(p, storage.tiles),
        row_(row),
        b_(b),
        h_(h),
        first_query_(first_query) {
    SFI_UNROLL
    for (int half = 0; half < 2; ++half) own_[half] = row.length - p.q_len + query(half) % p.q_len;
  }

  // Attends to tiles [begin, end).
  SFI_DEVICE void attend(int begin, int end) {
    const int token = warp() * kWarpTokens + lane() % kWarpTokens;
    List list(p_, row_, b_, h_, token, Cores::kValues && lane() >= 16, end);

    // Fill the pipeline. The reads of each kind go out together, so their latencies overlap.
    Entry entries[kStages + 1];
    Place places[kStages];
    SFI_UNROLL
    for (int i = 0; i <= kStages; ++i) entries[i] = list.fetch(begin + i);
    hw::sync_block();  // the last segment has finished with the stages
    cores_.request_queries(b_, h_, first_query_);
    hw::commit_copies();
    SFI_UNROLL
    for (int i = 0; i < kStages; ++i) places[i] = list.locate(begin + i, entries[i]);
    SFI_UNROLL
    for (int i = 0; i < kStages - 1; ++i) request(list, i, places[i], begin + i < end);
    hw::wait_copies<kStages - 1>();
    hw::sync_block();  // the queries have landed
    cores_.take_queries();

    Entry entry = entries[kStages];
    Place place = places[kStages - 1];
    for (int tile = begin, stage = 0; tile < end;
         ++tile, stage = stage + 1 < kStages ? stage + 1 : 0) {
      hw::wait_copies<kStages - 2>();
      hw::sync_block();  // this tile has landed, and all warps have finished with the last
      request(list, stage > 0 ? stage - 1 : kStages - 1, place, tile + kStages - 1 < end);
      place = list.locate(tile + kStages, entry);
      entry = list.fetch(tile + kStages + 1);

      publish_logits(stage, tile);
      hw::sync_block();  // all warps' logits are there
      float weights[kTile / 8][4];
      update_softmax(weights);
      cores_.add_values(stage, weights, out_);
    }
    list.report_faults();
  }

  // Writes the result if it is `whole`, and otherwise a part for the merge.
  SFI_DEVICE void write(int64_t unit, Split split, bool whole) const {
    SFI_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = query(half) % kUnitQueries;
      const Softmax total{sums_[half].max, warp_sum<4>(sums_[half].sum)};
      const Softmax candidates = candidates_[half].template across_lanes<4>();
      if (query(half) >= p_.queries) continue;
      if (scored() && lane() % 4 == 0) {
        const int64_t part = (unit + hw::block()) * kDecodeWarps + warp();
        hw::store(p_.candidate_sums + part * kUnitQueries + row, candidates);
      }

      const bool leader = warp() == 0 && lane() % 4 == 0;
      const int slot = split.slot(hw::block() - split.first) * kUnitQueries + row;
      if (!whole && leader) hw::store(p_.partial_sums + slot, total);
      const float factor = whole ? p_.finish(b_, h_, query(half), total, leader) : 1;
      char* to = whole ? p_.row_of(p_.out, b_, h_, query(half))
                       : reinterpret_cast<char*>(p_.partial_out + slot * p_.v_dim);
      SFI_UNROLL
      for (int n = 0; n < kFragments; ++n) {
        int channel = warp() * Cores::kWarpChannels + n * 8 + lane() % 4 * 2;
        float2 pair{out_[n][2 * half], out_[n][2 * half + 1]};
        if constexpr (Cores::kFp8) {  // Two fragments hold the even and the odd ones of 16
                                      // channels.
          channel = warp() * Cores::kWarpChannels + n / 2 * 16 + lane() % 4 * 4 + n % 2 * 2;
          pair = {out_[n & ~1][2 * half + n % 2], out_[n | 1][2 * half + n % 2]};
        }
        if (channel >= p_.v_dim) continue;
        store_pair(whole ? p_.out.dtype : SFI_FLOAT32, to, channel, pair.x * factor,
                   pair.y * factor);
      }
    }
  }

 private:
  SFI_DEVICE int query(int half) const { return first_query_ + half * 8 + lane() / 4; }
  // Most groups fill only the upper half of the fragments, and skip the other's softmax.
  SFI_DEVICE bool used(int half) const { return half == 0 || first_query_ + 8 < p_.queries; }
  SFI_DEVICE bool scored() const { return row_.reads_all && present(p_.scores); }

  // Always commits a group, so that the waits count right at the end of the segment.
  SFI_DEVICE void request(List& list, int stage, Place place, bool wanted) {
    if (wanted) {
      const Token token = list.resolve(place);
      cores_.request_tile(stage, token);
      if (lane() < kWarpTokens) {
        hw::store(&storage_.positions[stage][warp() * kWarpTokens + lane()], token.position);
      }
    }
    hw::commit_copies();
  }

  SFI_DEVICE float masked(float x, int32_t position, int half) const {
    return position <= own_[half] ? x : position == kBadToken ? kNan : -kInf;
  }

  // Makes a key's products with this thread's two queries those of the exact key, if there is one.
  SFI_DEVICE void correct(int32_t position, float& upper, float& lower) const {
    const uint32_t place = static_cast<uint32_t>(position) - row_.length + kExactTokens;
    if (place >= kExactTokens || !present(p_.step.corrections)) return;
    const float* own = at<float>(p_.step.corrections, b_, h_, query(0)) + place;
    if (query(0) < p_.queries) upper += hw::load(own);
    if (query(1) < p_.queries) lower += hw::load(own + 8 * kExactTokens);
  }

  SFI_DEVICE void publish_logits(int stage, int tile) {
    SFI_UNROLL
    for (int group = 0; group < kWarpTokens / 8; ++group) {
      float s[4] = {};
      cores_.logits(stage, group, s);
      const int token = warp() * kWarpTokens + group * 8 + lane() % 4 * 2;
      const int2 positions = hw::load(reinterpret_cast<int2*>(&storage_.positions[stage][token]));
      if constexpr (Cores::kFp8) correct(positions.x, s[0], s[2]), correct(positions.y, s[1], s[3]);
      SFI_UNROLL
      for (float& x : s) x *= p_.inner_scale;
      if (p_.softcap > 0) {
        SFI_UNROLL
        for (float& x : s) x = p_.softcap * tanhf(x);
      }
      SFI_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (!used(half)) continue;
        const float2 pair{masked(s[2 * half], positions.x, half),
                          masked(s[2 * half + 1], positions.y, half)};
        hw::store(&storage_.logits[half * 8 + lane() / 4][token / 2], pair);
        if (scored() && query(half) < p_.queries) keep(half, tile * kTile + token, pair);
      }
    }
  }

  // Saves two logits for the evidence. Its softmax over J has a maximum of its own, because a sink
  // token can outweigh all of J by more than fp32 spans.
  SFI_DEVICE void keep(int half, int32_t position, float2 pair) {
    hw::store(reinterpret_cast<float2*>(p_.logits_of(b_, h_, query(half)) + position), pair);
    const auto candidate = [&](int32_t j) { return j >= p_.sink && j < row_.length - p_.recent; };
    const float x = candidate(position) ? pair.x : -kInf,
                y = candidate(position + 1) ? pair.y : -kInf;
    Softmax& own = candidates_[half];
    const float top = fmaxf(own.max, fmaxf(x, y));
    own = {top, own.sum * fast_exp(own.max - top) + fast_exp(x - top) + fast_exp(y - top)};
  }

  // Every warp does this for the whole tile, which is cheaper than agreeing on a maximum.
  SFI_DEVICE void update_softmax(float (&weights)[kTile / 8][4]) {
    SFI_UNROLL
    for (int half = 0; half < 2; ++half) {
      SFI_UNROLL
      for (int n = 0; n < kTile / 8; ++n) weights[n][2 * half] = weights[n][2 * half + 1] = 0;
      if (!used(half)) continue;
      float2 pairs[kTile / 8];
      float top = sums_[half].max;
      SFI_UNROLL
      for (int n = 0; n < kTile / 8; ++n) {
        pairs[n] = hw::load(&storage_.logits[half * 8 + lane() / 4][n * 4 + lane() % 4]);
        top = fmaxf(top, fmaxf(pairs[n].x, pairs[n].y));
      }
      top = warp_max<4>(top);
      float sum = 0;
      SFI_UNROLL
      for (int n = 0; n < kTile / 8; ++n) {
        sum += weights[n][2 * half] = fast_exp(pairs[n].x - top);
        sum += weights[n][2 * half + 1] = fast_exp(pairs[n].y - top);
      }
      const float shrink = fast_exp(sums_[half].max - top);
      sums_[half] = {top, sums_[half].sum * shrink + sum};
      SFI_UNROLL
      for (int n = 0; n < kFragments; ++n)
        out_[n][2 * half] *= shrink, out_[n][2 * half + 1] *= shrink;
    }
  }

  const DecodeParams& p_;
  AttendStorage<Cores>& storage_;
  Cores cores_;
  const Row<kTile>& row_;
  const int b_, h_, first_query_;
  int32_t own_[2];                   // the queries' positions
  Softmax sums_[2], candidates_[2];  // `sum` covers only this lane's columns
  float out_[kFragments][4] = {};
};

template <class Cores>
struct Attend {
  using Params = DecodeParams;
  static constexpr const char* kName = "attend";
  static constexpr int kThreads = kDecodeWarps * kWarp, kResident = Cores::kResident;
  static_assert(kResident <= Tickets::kMostResident);

  SFI_DEVICE static void run(const DecodeParams& p) {
    if (const int i = hw::block() - p.blocks; i >= 0)
      return count_head(p, i / p.heads, i % p.heads);
    auto& storage = *hw::shared<AttendStorage<Cores>>();
    if (warp() == 0) {
      const Stretch stretch = plan_stretch<Cores::kTile>(p);
      if (lane() == 0) hw::store(&storage.stretch, stretch);
    }
    hw::sync_block();  // the plan is there
    const Stretch stretch = hw::load(&storage.stretch);

    // Both count tiles from the start of row b.
    int64_t next = stretch.share * hw::block() - stretch.row_begin;
    auto left = static_cast<int32_t>(stretch.share);
    for (auto b = static_cast<int>(stretch.row); b < p.batch && left > 0; ++b, next = 0) {
      const Row<Cores::kTile> row(p, b);
      auto begin = static_cast<int32_t>(next % row.tiles);
      for (auto u = static_cast<int>(next / row.tiles); u < p.heads * p.units_per_head && left > 0;
           ++u, begin = 0) {
        const int h = u / p.units_per_head, first_query = u % p.units_per_head * kUnitQueries;
        const int32_t end = lesser(row.tiles, begin + left);
        Segment<Cores> segment(p, storage, row, b, h, first_query);
        if (begin < row.packed_end(p)) segment.attend(begin, lesser(end, row.packed_end(p)));
        left -= end - begin;

        // Only a stretch's first segment can start inside a unit, and only its last end inside one.
        // Reading the share again spares the main loop a register.
        const auto share = static_cast<int32_t>(hw::load(&storage.stretch.share));
        const int32_t earlier = (begin + share - 1) / share,
                      later = (row.tiles - end + share - 1) / share;
        const Split split{hw::block() - earlier, earlier + 1 + later};
        const int64_t unit = p.unit(b, h, first_query);
        if (p.splits && begin == 0 && hw::thread() == 0) hw::store(p.splits + unit, split);
        const bool whole = split.count == 1 && !row.has_extra_key(p);
        segment.write(unit, split, whole);
        if (whole) continue;
        if (row.has_extra_key(p) && end == row.tiles)
          UnreadLogits::run(p, b, h, first_query, row.start, storage.unread);
        Merge(p, storage.merge, split, b, h, first_query, row.has_extra_key(p)).run();
      }
    }
  }
};

}  // namespace sfi::cuda
