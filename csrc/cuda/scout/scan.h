// One block scores a run of a list's groups. Each warp streams its records through two stages.
// Its instructions bound it, not its bytes. int8 products would halve the masks, but rounding the
// weights costs as much as that saves.
#pragma once

#include "cuda/cache/rows.h"
#include "cuda/scout/guess.h"
#include "cuda/scout/params.h"
#include "cuda/scout/sketch.h"

namespace sfi::cuda {

constexpr int kScanThreads = kSketchThreads, kScanWarps = kScanThreads / kWarp;
constexpr int kPassQueries = 16;  // more of them read the sketch again

// Shared memory holds this, then the queries, then the records.
struct alignas(16) ScanStorage {
  float anchors[kPassQueries];
  float anchor_logits[kPassQueries][kAnchors];

  static size_t bytes(const ScoutParams& p, int warps) {
    const int queries = p.queries < kPassQueries ? p.queries : kPassQueries;
    return sizeof(ScanStorage) +
           16 * (queries * StagedQueries::size(p.dim) + 2 * warps * StagedRecord::size(p.channels));
  }
};

// `Dim` is the size of heads with a fine sketch, a multiple of 32, or 0 for any head and any
// sketch.
template <int Quads, int Dim>
class Scan {
  static_assert(Dim % 32 == 0);
  using RecordGuesses = Guesses<Quads, Dim != 0>;

 public:
  // Only `warps` have room for their stages. `newest` is the row's last key, if the cache lacks it.
  SFI_DEVICE Scan(const ScoutParams& p, int list, int warps, int32_t length, const char* newest)
      : p_(p),
        list_(list),
        b_(list / p.heads),
        h_(list % p.heads),
        warps_(warps),
        length_(length),
        newest_(newest) {}

  SFI_DEVICE void run(int32_t begin, int32_t end) const {
    const int size = StagedRecord::size(channels_);
    uint4* stages = q_.pieces + lesser(p_.queries, kPassQueries) * StagedQueries::size(dim_) +
                    2 * warp() * size;
    const int32_t* table = at<int32_t>(p_.sketch.table, b_);
    const auto number_of = [&](int32_t group) {
      return group < end ? hw::load(table + group) : -1;
    };
    const char* records = at(p_.sketch.records, 0, h_);
    const int64_t record_bytes = byte_stride(p_.sketch.records, 0);
    // Always commits a group of copies, so that the waits count right at the end of the run.
    // A bad number leaves the stage as it was, and the list's keeper reports it.
    const auto request = [&](int stage, int32_t number) {
      if (within(number, p_.sketch.records.shape[0] - 1)) {
        StagedRecord{stages + stage * size, channels_}.request(
            reinterpret_cast<const uint4*>(records + number * record_bytes));
      }
      hw::commit_copies();
    };

    for (int first = 0; first < (Quads > 1 ? p_.queries : 1); first += kPassQueries) {
      const int count = lesser(p_.queries - first, kPassQueries);
      int32_t group = warp() < warps_ ? begin + warp() : end;
      const int32_t own = number_of(group);
      int32_t next = number_of(group + warps_);
      const char* anchor = anchor_key();
      request(0, own);
      if (is_fp8(p_.cache)) {
        stage_queries<true>(p_.q.dtype, anchor, first, count);
      } else {
        with_dtype(p_.q.dtype,
                   [&](auto dtype) { stage_queries<false>(dtype, anchor, first, count); });
      }
      hw::sync_block();  // the anchors' logits are there
      sum_anchors(first, count);
      hw::sync_block();  // the queries and their anchors are there

      SFI_UNROLL_BY(1)
      for (int stage = 0; group < end; group += warps_, stage ^= 1) {
        request(stage ^ 1, next);
        next = number_of(group + 2 * warps_);
        hw::wait_copies<1>();
        hw::sync_warp();  // this record has landed
        score({stages + stage * size, channels_}, group, first, count);
        hw::sync_warp();  // its stage is free
      }
      hw::sync_block();  // the scores are written, and the queries are free
    }
  }

 private:
  static constexpr int kKeyLanes = kScanThreads / kAnchors;

  // Eight lanes share each anchor's key. It is null past the row's end, and on a bad page.
  SFI_DEVICE const char* anchor_key() const {
    const int i = hw::thread() / kKeyLanes;
    if (i >= length_) return nullptr;
    const int32_t position = anchor_position(i, length_);
    return newest_ && position == length_ - 1 ? newest_ : checked_key(p_.cache, b_, h_, position);
  }

  // Leaves the queries in shared memory, and their logits with the anchors' keys.
  template <bool Fp8>
  SFI_DEVICE void stage_queries(int32_t dtype, const char* key, int first, int count) const {
    static_assert(kKeyLanes == kRowLanes);
    constexpr int kAtOnce = Fp8 ? 2 : 4;  // queries, as many as there are registers for
    const int i = hw::thread() / kKeyLanes;
    // The newest key is rounded as the cache will hold it.
    const bool is_stored = Fp8 && key != newest_;
    float scale = Fp8 ? scale_for(dtype, is_stored ? nullptr : key, dim_) : 1;
    const float inverse = 1 / scale;
    if (is_stored && key)
      scale = checked_scale(p_.scales, p_.cache.block_table, b_, h_, anchor_position(i, length_));
    SFI_UNROLL_BY(1)
    for (int quad = 0; quad < count; quad += kAtOnce) {
      float dots[kAtOnce] = {};
      for (int eight = hw::thread() % kKeyLanes; eight < dim_ / 8; eight += kKeyLanes) {
        float x[kAtOnce][8], y[8] = {};
        if (key) load_eight(is_stored ? SFI_FLOAT8_E4M3 : dtype, key, 8 * eight, y);
        if (Fp8 && !is_stored) {
          SFI_UNROLL
          for (float& channel : y) channel = widen_code(narrow_code(channel * inverse) << 24);
        }
        SFI_UNROLL
        for (int r = 0; r < kAtOnce; ++r) {
          const int head = h_ * p_.queries + first + lesser(quad + r, count - 1);
          load_eight(dtype, at(p_.q, b_, 0, head), 8 * eight, x[r]);
        }
        SFI_UNROLL
        for (int r = 0; r < kAtOnce; ++r) {
          SFI_UNROLL
          for (int c = 0; c < 8; ++c) dots[r] += x[r][c] * y[c];
          // Every anchor's lanes have loaded the query. Those of one warp keep it.
          if (quad + r < count && i == 4 * r) q_.put(quad + r, eight, x[r]);
        }
      }
      SFI_UNROLL
      for (int r = 0; r < kAtOnce; ++r) {
        const float dot = warp_sum<kKeyLanes>(dots[r]) * scale;
        if (hw::thread() % kKeyLanes == 0)
          hw::store(&storage_.anchor_logits[quad + r][i], key ? dot * p_.scale : -kInf);
      }
    }
  }

  SFI_DEVICE void sum_anchors(int first, int count) const {
    static_assert(kAnchors == kWarp);
    for (int r = warp(); r < count; r += kScanWarps) {
      Softmax total = Softmax{hw::load(&storage_.anchor_logits[r][lane()]), 1}.across_lanes();
      if (present(p_.sink_logits))
        total.add({read<float>(p_.sink_logits, h_ * p_.queries + first + r), 1});
      if (lane() == 0) hw::store(storage_.anchors + r, total.lse());
    }
  }

  SFI_DEVICE void score(const StagedRecord& record, int32_t group, int first, int count) const {
    const auto pair = [&](int i) {
      return reinterpret_cast<float2*>(scores_ + group * kGroup + RecordGuesses::token(i));
    };
    float2 best[2] = {{-kInf, -kInf}, {-kInf, -kInf}};
    if (Quads > 1 && first) best[0] = hw::load(pair(0)), best[1] = hw::load(pair(1));
    int r = 0;
    SFI_UNROLL_BY(1)
    do {
      const RecordGuesses guesses(record, q_, r, count);
      guesses.raise(p_.scale, storage_.anchors, best);
      SFI_UNROLL
      for (int quad = 0; quad < Quads; ++quad) {
        const int query = r + 4 * quad + lane() / 4;
        if (!group_logits_ || lane() % 4 || lane() >= 16 || query >= count) continue;
        const int64_t row = Quads > 1 ? (first + query) / 4 * p_.step.group_logits.stride[1] : 0;
        hw::store(group_logits_ + row + 4 * group + lane() / 4, guesses.mean_dot(quad) * p_.scale);
      }
    } while (Quads > 1 && (r += 4 * Quads) < count);
    hw::store(pair(0), best[0]), hw::store(pair(1), best[1]);
  }

  const ScoutParams& p_;
  const int list_, b_, h_, warps_;
  const int32_t length_;
  const char* const newest_;
  const int dim_ = Dim ? Dim : p_.dim, channels_ = Dim ? Dim + kFine : p_.channels;
  ScanStorage& storage_ = *hw::shared<ScanStorage>();
  const StagedQueries q_{reinterpret_cast<uint4*>(&storage_ + 1), dim_};
  float* const scores_ = p_.scores_of(b_, h_);
  float* const group_logits_ =
      present(p_.step.group_logits) ? at<float>(p_.step.group_logits, list_) : nullptr;
};

}  // namespace sfi::cuda
