// Decode attention: cuts every row's token lists into chunks, attends to them in parallel, and
// merges. The chunk size is fixed, so a row's result depends neither on the thread count nor on
// the other rows.
#include <cstring>

#include "common/backend.h"
#include "common/counters.h"
#include "cpu/isa.h"
#include "cpu/paging.h"
#include "cpu/threads.h"

namespace sfi::cpu {
namespace {

constexpr int32_t kChunkTokens = 1024;
// Where a token's heads lie side by side, one chunk takes enough of them to read runs this long.
constexpr int64_t kRunBytes = 4096;

bool reads_all(const sfi_decode_params& p, int64_t b) {
  return !present(p.recent_start) || (present(p.slow) && *at(p.slow, b));
}

class Decode {
 public:
  Decode(const sfi_context& context, const Args<sfi_decode_params>& params, Arena& arena)
      : context_(context), p_(params), batch_(p_.q.shape[0]), heads_(p_.cache.k.shape[2]) {
    shape_.dtype = p_.q.dtype, shape_.cache_dtype = p_.cache.k.dtype;
    shape_.head_dim = static_cast<int32_t>(p_.q.shape[3]);
    shape_.v_dim = static_cast<int32_t>(p_.out.shape[3]);
    shape_.padded_head_dim = static_cast<int32_t>(round_up(shape_.head_dim, 32));
    shape_.padded_dim = static_cast<int32_t>(round_up(shape_.v_dim, 32));
    shape_.group = static_cast<int32_t>(p_.q.shape[2] / heads_);
    shape_.q_len = static_cast<int32_t>(p_.q.shape[1]);
    shape_.quads = static_cast<int32_t>(ceil_div(queries(), kQuad));
    shape_.quad_bytes = sizeof(QuadState) + sizeof(float) * kQuad * shape_.padded_dim;
    shape_.scale = p_.scale;
    shape_.softcap = p_.softcap;

    const int64_t tokens = capacity(p_.cache);
    max_chunks_ = ceil_div(tokens, kChunkTokens);
    if (present(p_.indices)) max_chunks_ += ceil_div(p_.indices.shape[2], kChunkTokens);
    if (present(p_.k_packed)) max_chunks_ += ceil_div(p_.k_packed.shape[1], kChunkTokens);
    const int64_t head_stride = std::max(byte_stride(p_.cache.k, 2), byte_stride(p_.cache.v, 2));
    const bool side_by_side =
        head_stride <= 2 * std::max(row_bytes(p_.cache.k), row_bytes(p_.cache.v));
    chunk_heads_ =
        side_by_side ? std::clamp<int64_t>(kRunBytes / std::max<int64_t>(head_stride, 1), 1, heads_)
                     : 1;
    scratch_floats_ = apart(chunk_heads_ * shape_.quads *
                            (kQuad * shape_.padded_head_dim + shape_.quad_bytes / sizeof(float)));
    // An odd number of cache lines keeps the queries' rows out of each other's cache sets.
    logits_stride_ = present(p_.scores) ? round_up(tokens + kSlack, 32) + 16 : 0;
    wave_ = wave_rows(context, batch_);

    rows_ = arena.take<int64_t>(batch_);
    used_ = arena.take<int32_t>(batch_ * heads_);
    chunks_ = arena.take<Chunk>(batch_ * heads_ * max_chunks_);
    scratch_ = arena.take<float>(thread_count(context) * scratch_floats_);
    logits_ = arena.take<float>(wave_ * heads_ * queries() * logits_stride_);
    states_ = arena.take<char>(batch_ * heads_ * max_chunks_ * chunk_bytes());
  }

  void run() {
    // A pass ends when its scored rows have filled the logits' buffer.
    for (int64_t b = 0; b < batch_;) {
      const int64_t first = b;
      scored_ = planned_ = bytes_ = 0;
      for (; b < batch_ && !(is_scored(b) && scored_ == wave_); ++b) plan_row(b, b - first);
      for_each(context_, planned_, bytes_, [&](int64_t i, int32_t worker) {
        simd_.attend(shape_, chunks_[i], scratch_ + worker * scratch_floats_);
      });
      for_each(context_, (b - first) * heads_, planned_ * chunk_bytes(),
               [&](int64_t i, int32_t) { merge(first + i / heads_, i % heads_, i); });
      for_each(context_, scored_ * heads_, bytes_ / 16, [&](int64_t i, int32_t) {
        score(rows_[i / heads_], i % heads_, logits_ + i * queries() * logits_stride_);
      });
    }
  }

 private:
  int64_t queries() const { return int64_t{shape_.group} * shape_.q_len; }
  int64_t chunk_bytes() const { return shape_.quads * shape_.quad_bytes; }
  int32_t seq_len(int64_t b) const { return *at<int32_t>(p_.cache.seq_lens, b); }
  bool is_scored(int64_t b) const { return present(p_.scores) && reads_all(p_, b); }

  // `place` is the row's place in this pass.
  void plan_row(int64_t b, int64_t place) {
    std::fill_n(used_ + place * heads_, heads_, 0);
    int64_t tokens_read = 0;
    Chunk chunk{};
    chunk.seq_len = seq_len(b), chunk.is_mla = !present(p_.cache.v);
    chunk.q_token_stride = byte_stride(p_.q, 1);
    chunk.q_head_stride = byte_stride(p_.q, 2);
    chunk.states_head_stride = max_chunks_ * chunk_bytes();
    chunk.logits_stride = logits_stride_;

    const auto add = [&](const sfi_tensor& k, const sfi_tensor& v, const sfi_tensor& scales,
                         int64_t page, int64_t h, int64_t heads, const Tokens& list) {
      chunk.k = rows_of(k, page, h);
      chunk.v = rows_of(values_of(k, v), page, h);
      if (present(scales)) chunk.scales = rows_of(scales, page, h);
      if (present(p_.step.corrections) && list.pages)
        chunk.corrections = at<float>(p_.step.corrections, b, h), chunk.corrected = kExactTokens;
      else
        chunk.corrected = 0;
      chunk.heads = static_cast<int32_t>(heads);
      chunk.q = at(p_.q, b, 0, h * shape_.group);
      chunk.tokens = list;
      int32_t* used = used_ + place * heads_ + h;
      for (int32_t begin = list.begin; begin < list.end; begin += kChunkTokens) {
        chunk.tokens.begin = begin;
        chunk.tokens.end = std::min(list.end, begin + kChunkTokens);
        chunk.states = states_ + ((place * heads_ + h) * max_chunks_ + *used) * chunk_bytes();
        chunks_[planned_++] = chunk;
        std::fill_n(used, heads, *used + 1);
      }
      tokens_read += (list.end - list.begin) * heads;
    };

    // The window goes first, while all heads still have the same number of chunks.
    const int32_t start = reads_all(p_, b) ? 0 : *at<int32_t>(p_.recent_start, b);
    for (int64_t h = 0; h < heads_; h += chunk_heads_) {
      if (is_scored(b))
        chunk.logits = logits_ + (scored_ * heads_ + h) * queries() * logits_stride_;
      add(p_.cache.k, p_.cache.v, p_.scales, 0, h, std::min(chunk_heads_, heads_ - h),
          tokens_of(p_.cache, b, nullptr, start, chunk.seq_len));
    }
    if (is_scored(b)) rows_[scored_++] = b;
    const bool has_lists = start > 0 && enabled(p_.step.fast, b);
    for (int64_t h = 0; h < heads_ && has_lists; ++h) {
      const int64_t slot = slot_of(p_.step.slots, b), list = p_.step.indices_by_slot ? slot : b;
      if (present(p_.k_packed)) {
        add(p_.k_packed, p_.v_packed, p_.packed_scales, slot, h, 1,
            {nullptr, 0, *at<int32_t>(p_.packed_lens, slot, h), nullptr, SFI_MAX_TOKENS});
      }
      if (present(p_.indices)) {
        add(p_.cache.k, p_.cache.v, p_.scales, 0, h, 1,
            tokens_of(p_.cache, b, at<int32_t>(p_.indices, list, h), 0,
                      count_below(p_.indices, list, h, start)));
      }
    }
    bytes_ += tokens_read * 2 * key_bytes(p_.cache);

    if (!has_token(p_.step, b)) return;
    const bool slow = present(p_.slow) && *at(p_.slow, b);
    count(p_.step, slow ? SFI_SLOW_ROWS : has_lists ? SFI_FAST_ROWS : SFI_DENSE_ROWS, 1);
    count(p_.step, SFI_BYTES_READ, tokens_read * token_bytes(p_.cache));
    count(p_.step, SFI_DENSE_BYTES, chunk.seq_len * heads_ * token_bytes(p_.cache));
  }

  void merge(int64_t b, int64_t h, int64_t place) const {
    const int64_t q_head = h * shape_.group;
    const bool has_unread = present(p_.step.unread_logits) && enabled(p_.step.fast, b);
    simd_.merge(shape_, {states_ + place * max_chunks_ * chunk_bytes(), used_[place],
                         present(p_.sink_logits) ? at<float>(p_.sink_logits, q_head) : nullptr,
                         at(p_.out, b, 0, q_head), byte_stride(p_.out, 1), byte_stride(p_.out, 2),
                         at<float>(p_.lse, b, q_head), p_.lse.stride[1],
                         has_unread ? at<float>(p_.step.unread_logits, b, q_head) : nullptr,
                         has_unread ? at<float>(p_.step.unread_values, b, q_head) : nullptr,
                         unread_share(p_.cache)});
  }

  void score(int64_t b, int64_t h, float* logits) const {
    float* scores = at<float>(p_.scores, b, h, scratch_start(p_.step, b));
    const int64_t end = std::max(seq_len(b) - p_.recent, 0),
                  begin = std::min<int64_t>(p_.sink, end);
    std::fill(scores, scores + begin, 0.f);
    if (!present(p_.step.scratch_starts)) std::fill(scores + end, scores + p_.scores.shape[2], 0.f);
    if (begin == end) return;
    simd_.evidence(shape_, logits + begin, logits_stride_, static_cast<int32_t>(end - begin),
                   p_.alpha, scores + begin);
  }

  const Kernels& simd_ = kernels();
  const sfi_context& context_;
  const Args<sfi_decode_params>& p_;
  const int64_t batch_, heads_;
  DecodeShape shape_;
  int64_t max_chunks_;  // the most chunks that one head of one row can have
  int64_t chunk_heads_, scratch_floats_, logits_stride_, wave_;

  // The current pass.
  int64_t scored_ = 0, planned_ = 0, bytes_ = 0;
  int64_t* rows_;  // the scored ones
  int32_t* used_;  // chunks, for each row and head
  Chunk* chunks_;
  float *scratch_, *logits_;
  char* states_;
};

}  // namespace

void check(const sfi_decode_params& p) {
  const sfi_cache& cache = p.cache;
  for (int64_t b = 0; b < cache.seq_lens.shape[0]; ++b) {
    const int32_t length = checked_seq_len(cache.k, cache.block_table, cache.seq_lens, b);
    const int32_t start = reads_all(p, b) ? 0
                                          : checked_length("recent_start", p.recent_start, b,
                                                           "the row's length", length);
    if (start > 0 && present(p.indices)) check_indices("indices", p.indices, b, length);
    if (start > 0 && present(p.k_packed))
      check_packed_lens("packed_lens", p.packed_lens, b, p.k_packed);
    check_pages(cache.k, cache.block_table, b, present(p.indices) ? 0 : start, length);
  }
}

size_t workspace_bytes(const sfi_context& context, const Args<sfi_decode_params>& params) {
  Arena arena;
  Decode(context, params, arena);
  return arena.bytes();
}

void run(const sfi_context& context, const Args<sfi_decode_params>& params) {
  Arena arena(context);
  Decode(context, params, arena).run();
}

}  // namespace sfi::cpu
