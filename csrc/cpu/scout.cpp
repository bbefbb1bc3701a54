// The scout: scans a head's sketch, and takes the best tokens.
#include <cmath>
#include <new>

#include "common/backend.h"
#include "common/counters.h"
#include "common/scout.h"
#include "cpu/isa.h"
#include "cpu/paging.h"
#include "cpu/threads.h"

namespace sfi::cpu {
namespace {

class Scout {
 public:
  Scout(const sfi_context& context, const Args<sfi_scout_params>& params, Arena& arena)
      : context_(context),
        p_(params),
        heads_(p_.cache.k.shape[2]),
        lists_(p_.q.shape[0] * heads_),
        queries_(static_cast<int32_t>(p_.q.shape[2] / heads_)),
        dim_(static_cast<int32_t>(p_.q.shape[3])),
        threads_(thread_count(context)),
        // With lists to spare each thread takes whole ones, whose scores then stay in its cache.
        pieces_(threads_ == 1 || lists_ >= 4 * threads_ ? 1 : threads_),
        stride_(round_up(capacity(p_.cache), kGroup) + kSlack),
        // Before the scan, its scratch holds the anchors' keys of an fp8 cache.
        scan_floats_(std::max<int64_t>(2 * round_up(queries_, kQuad), is_fp8(p_.cache) * kAnchors) *
                     round_up(dim_, 64)),
        own_floats_(apart(scan_floats_ + queries_ * (dim_ + 1) + kQuad + stride_)),
        unfinished_(arena.take<std::atomic<int64_t>>(lists_)),
        scores_(arena.take<float>((pieces_ == 1 ? threads_ : lists_) * stride_)),
        scratch_(arena.take<float>(threads_ * own_floats_)) {}

  void run() {
    int64_t tokens = 0;
    for (int64_t b = 0; b < p_.q.shape[0]; ++b) {
      if (!enabled(p_.rows, b)) continue;
      const int32_t end = *at<int32_t>(p_.recent_start, b),
                    length = *at<int32_t>(p_.cache.seq_lens, b);
      cpu::count(p_.step, SFI_BYTES_READ, heads_ * scouting_bytes(p_, end, length));
      tokens += end;
    }
    for (int64_t i = 0; i < lists_; ++i) new (unfinished_ + i) std::atomic<int64_t>(pieces_);
    for_each(context_, lists_ * pieces_, tokens * heads_ * dim_, [&](int64_t i, int32_t worker) {
      const int64_t list = i / pieces_, b = list / heads_, h = list % heads_;
      const int32_t end = enabled(p_.rows, b) ? *at<int32_t>(p_.recent_start, b) : 0;
      float* scores = scores_ + (pieces_ == 1 ? worker : list) * stride_;
      float* scratch = scratch_ + worker * own_floats_;
      const int64_t groups = ceil_div(end, kGroup), piece = i % pieces_;
      scan(b, h, groups * piece / pieces_, groups * (piece + 1) / pieces_, scores, scratch);
      if (--unfinished_[list] == 0) choose(b, h, end, scores, scratch);
    });
  }

 private:
  void scan(int64_t b, int64_t h, int64_t begin, int64_t end, float* scores, float* scratch) const {
    if (begin == end) return;
    float *q = scratch + scan_floats_, *anchors = q + queries_ * dim_;
    for (int32_t r = 0; r < queries_; ++r) {
      simd_.widen(p_.q.dtype, at(p_.q, b, 0, h * queries_ + r), dim_, p_.scale, q + r * dim_);
    }

    const int32_t length = *at<int32_t>(p_.cache.seq_lens, b), count = std::min(length, kAnchors);
    const char* keys[kAnchors];
    for (int32_t i = 0; i < count; ++i) {
      __builtin_prefetch(keys[i] = key_at(p_.cache, b, h, anchor_position(i, length)));
    }
    for (int32_t i = 0; i < count && is_fp8(p_.cache); ++i) {
      const float scale =
          scale_at(p_.scales, p_.cache.block_table, b, h, anchor_position(i, length));
      simd_.widen(p_.cache.k.dtype, keys[i], dim_, scale, scratch + i * dim_);
      keys[i] = reinterpret_cast<const char*>(scratch + i * dim_);
    }
    std::fill_n(anchors + queries_, kQuad, 0.f);
    for (int32_t r = 0; r < queries_; ++r) {
      const int64_t head = h * queries_ + r;
      const float own = present(p_.sink_logits) ? *at<float>(p_.sink_logits, head) : -INFINITY;
      const auto* widened = reinterpret_cast<const char*>(q + r * dim_);
      anchors[r] = is_fp8(p_.cache) ? simd_.lse(SFI_FLOAT32, widened, keys, count, dim_, 1, own)
                                    : simd_.lse(p_.q.dtype, at(p_.q, b, 0, head), keys, count, dim_,
                                                p_.scale, own);
    }
    const sfi_tensor &records = p_.sketch.records, &logits = p_.step.group_logits;
    simd_.scan({at(records, 0, h), byte_stride(records, 0), at<int32_t>(p_.sketch.table, b),
                static_cast<int32_t>(begin), static_cast<int32_t>(end), dim_, queries_, q, anchors,
                scores, record_channels(p_.sketch) > dim_,
                present(logits) ? at<float>(logits, b * heads_ + h) : nullptr, logits.stride[1]},
               scratch);
  }

  void choose(int64_t b, int64_t h, int32_t end, float* scores, float* scratch) const {
    // No guess is NaN or +inf, so these marks rank below or above them all.
    const int64_t slot = slot_of(p_.step.slots, b);
    const int32_t seen = present(p_.selected) && end ? count_below(p_.selected, slot, h, end) : 0;
    const float mark = p_.keep_selected ? INFINITY : NAN;
    for (int32_t i = 0; i < seen; ++i) scores[*at<int32_t>(p_.selected, slot, h, i)] = mark;
    const int32_t count = std::min(scouted(p_), end - seen) + (p_.keep_selected ? seen : 0);
    int32_t* indices = at<int32_t>(p_.indices, b, h);
    simd_.topk(scores, end, count, indices, reinterpret_cast<int32_t*>(scratch));
    std::fill(indices + count, indices + p_.indices.shape[2], -1);
  }

  const Kernels& simd_ = kernels();
  const sfi_context& context_;
  const Args<sfi_scout_params>& p_;
  const int64_t heads_, lists_;
  const int32_t queries_, dim_;
  const int64_t threads_, pieces_, stride_, scan_floats_, own_floats_;
  std::atomic<int64_t>* const unfinished_;  // pieces, for each list
  float *const scores_, *const scratch_;
};

}  // namespace

void check(const sfi_scout_params& p) {
  const sfi_cache& cache = p.cache;
  for (int64_t b = 0; b < cache.seq_lens.shape[0]; ++b) {
    if (!enabled(p.rows, b)) continue;
    const int32_t length = checked_seq_len(cache.k, cache.block_table, cache.seq_lens, b);
    const int32_t end =
        checked_length("recent_start", p.recent_start, b, "the row's length", length);
    check_pages(cache.k, cache.block_table, b, 0, std::min(length, kFirstAnchors));
    check_pages(cache.k, cache.block_table, b, std::max(length - kAnchors + kFirstAnchors, 0),
                length);
    check_records(p.sketch, b, 0, ceil_div(end, kGroup));
    if (present(p.selected)) check_indices("selected", p.selected, b, length);
  }
}

size_t workspace_bytes(const sfi_context& context, const Args<sfi_scout_params>& params) {
  Arena arena;
  Scout(context, params, arena);
  return arena.bytes();
}

void run(const sfi_context& context, const Args<sfi_scout_params>& params) {
  Arena arena(context);
  Scout(context, params, arena).run();
}

}  // namespace sfi::cpu
