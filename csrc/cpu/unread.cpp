// The unread tokens: a slow step's fit of values to keys, and a fast step's extra key.
#include <cmath>
#include <cstring>

#include "common/backend.h"
#include "common/counters.h"
#include "cpu/isa.h"
#include "cpu/paging.h"
#include "cpu/threads.h"

namespace sfi::cpu {
namespace {

// The kernels work on one head's fit in fp32. A bf16 one passes through so many floats of scratch.
int64_t staged_floats(const sfi_tensor& fit) {
  return fit.dtype == SFI_FLOAT32 ? 0 : fit.shape[2] * fit.shape[3];
}

uint16_t to_bf16(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return static_cast<uint16_t>(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

class Fit {
 public:
  Fit(const sfi_context& context, const Args<FitParams>& params, Arena& arena)
      : context_(context),
        p_(params),
        heads_(p_.cache.k.shape[2]),
        dim_(static_cast<int32_t>(p_.cache.k.shape[3])),
        v_dim_(present(p_.cache.v) ? static_cast<int32_t>(p_.cache.v.shape[3]) : 0),
        own_floats_(kFitSamples * (dim_ + v_dim_) + staged_floats(p_.value_fit)),
        scratch_(arena.take<float>(thread_count(context) * own_floats_)) {}

  void run() const {
    const int64_t batch = p_.cache.seq_lens.shape[0];
    int64_t bytes = 0;
    for (int64_t b = 0; b < batch; ++b)
      bytes += enabled(p_.rows, b) * heads_ * p_.samples(seq_len(b)) * token_bytes(p_.cache);
    count(p_.step, SFI_BYTES_READ, bytes);
    for_each(context_, batch * heads_, bytes, [&](int64_t i, int32_t worker) {
      if (enabled(p_.rows, i / heads_))
        fit(i / heads_, i % heads_, scratch_ + worker * own_floats_);
    });
  }

 private:
  int32_t seq_len(int64_t b) const { return *at<int32_t>(p_.cache.seq_lens, b); }

  void sample(bool values, int64_t b, int64_t h, float* to) const {
    const sfi_tensor &pool = values ? p_.cache.v : p_.cache.k, &table = p_.cache.block_table;
    constexpr int32_t kAhead = 8;
    const int32_t length = seq_len(b), n = p_.samples(length);
    const char* rows[kFitSamples];
    float scales[kFitSamples];
    for (int32_t i = 0; i < n; ++i) {
      rows[i] = token_at(pool, table, b, h, p_.position(i, length));
      scales[i] = scale_at(p_.scales, table, b, h, p_.position(i, length), values);
    }
    const int32_t dim = values ? v_dim_ : dim_;
    for (int32_t i = 0; i < n; ++i) {
      for (int64_t line = 0; i + kAhead < n && line < row_bytes(pool); line += 64)
        __builtin_prefetch(rows[i + kAhead] + line);
      simd_.widen(pool.dtype, rows[i], dim, scales[i], to + i * dim);
    }
  }

  void fit(int64_t b, int64_t h, float* keys) const {
    const sfi_tensor& to = p_.value_fit;
    const int64_t slot = slot_of(p_.step.slots, b), width = to.shape[3];
    if (!staged_floats(to)) return fit_into(at<float>(to, slot, h), to.stride[2], b, h, keys);
    float* staged = keys + kFitSamples * (dim_ + v_dim_);
    std::fill_n(staged, staged_floats(to), 0.f);
    fit_into(staged, width, b, h, keys);
    for (int64_t r = 0; r < to.shape[2]; ++r, staged += width)
      std::transform(staged, staged + width, at<uint16_t>(to, slot, h, r), to_bf16);
  }

  void fit_into(float* to, int64_t stride, int64_t b, int64_t h, float* keys) const {
    const auto row = [&](FitRow r) { return to + r * stride; };
    const int32_t n = p_.samples(seq_len(b));
    float *mean = row(kValueMean), *size = row(kKeySize);
    sample(false, b, h, keys);
    float own[SFI_MAX_HEAD_DIM], *key_mean = v_dim_ ? own : mean;  // For MLA it is the values' too.
    simd_.centre(keys, n, dim_, key_mean, size);
    for (int32_t c = 0; c < dim_; ++c) size[c] = std::hypot(size[c], key_mean[c]);
    if (!v_dim_) return;

    float* values = keys + kFitSamples * dim_;
    sample(true, b, h, values);
    simd_.centre(values, n, v_dim_, mean, row(kValueDeviation));
    simd_.covariance(keys, values, n, dim_, v_dim_, row(kSlope), stride);
  }

  const Kernels& simd_ = kernels();
  const sfi_context& context_;
  const Args<FitParams>& p_;
  const int64_t heads_;
  const int32_t dim_, v_dim_;
  const int64_t own_floats_;
  float* const scratch_;
};

class Estimator {
 public:
  Estimator(const sfi_context& context, const Args<EstimateParams>& params, Arena& arena)
      : context_(context),
        p_(params),
        heads_(p_.cache.k.shape[2]),
        queries_(static_cast<int32_t>(p_.q.shape[2] / heads_)),
        dim_(static_cast<int32_t>(p_.q.shape[3])),
        most_groups_(p_.step.group_logits.shape[2]),
        read_(arena.take<int32_t>(thread_count(context) * 2 * most_groups_)),
        scratch_(arena.take<float>(thread_count(context) * kQuad * (dim_ + most_groups_))),
        staged_(arena.take<float>(thread_count(context) * staged_floats(p_.value_fit))) {}

  void run() const {
    const int64_t batch = p_.q.shape[0];
    int64_t lists = 0;
    for (int64_t b = 0; b < batch; ++b) lists += enabled(p_.step.fast, b) * heads_;
    const int64_t bytes = lists * fit_bytes(p_.cache, p_.value_fit);
    count(p_.step, SFI_BYTES_READ, bytes);
    for_each(context_, batch * heads_, bytes * 2, [&](int64_t i, int32_t worker) {
      if (enabled(p_.step.fast, i / heads_)) estimate(i / heads_, i % heads_, worker);
    });
  }

 private:
  // How many entries of the list lie in the groups up to each one; 0 for a group that has none.
  static void find_ends(const sfi_tensor& lists, int64_t b, int64_t h, int32_t end, int32_t* ends) {
    std::fill_n(ends, ceil_div(end, kGroup), 0);
    if (!present(lists)) return;
    const uint32_t* list = at<uint32_t>(lists, b, h);
    for (int32_t i = 0, n = count_below(lists, b, h, end); i < n; ++i)
      ends[list[i] / kGroup] = i + 1;
  }

  void count_unread(int64_t b, int64_t h, int32_t end, int32_t* ends, float* counts) const {
    find_ends(p_.picks, b, h, end, ends);
    find_ends(p_.selection, slot_of(p_.step.slots, b), h, end, ends + most_groups_);
    const int64_t groups = ceil_div(end, kGroup);
    for (int32_t g = 0, picked = 0, selected = 0; g < groups; ++g) {
      const int32_t before = picked + selected;
      picked = std::max(picked, ends[g]), selected = std::max(selected, ends[most_groups_ + g]);
      const int32_t unread = std::min(end - g * kGroup, kGroup) - (picked + selected - before);
      std::fill_n(counts + g * kQuad, kQuad, static_cast<float>(unread));
    }
    std::fill(counts + groups * kQuad, counts + round_up(groups, kGroupPadding) * kQuad, 0.f);
  }

  void estimate(int64_t b, int64_t h, int32_t worker) const {
    const int64_t slot = slot_of(p_.step.slots, b);
    const sfi_tensor& fit = p_.value_fit;
    for (int64_t r = 0; r < fit.shape[2]; ++r) {
      for (int64_t line = 0; line < row_bytes(fit); line += 64)
        __builtin_prefetch(at(fit, slot, h, r) + line, 0, 2);
    }
    const int32_t end = *at<int32_t>(p_.recent_start, b);
    float *q = scratch_ + worker * kQuad * (dim_ + most_groups_), *counts = q + kQuad * dim_;
    count_unread(b, h, end, read_ + worker * 2 * most_groups_, counts);

    const bool is_staged = staged_floats(fit) > 0;
    float* first_row = is_staged ? staged_ + worker * staged_floats(fit) : at<float>(fit, slot, h);
    const int64_t stride = is_staged ? fit.shape[3] : fit.stride[2];
    const auto row = [&](int64_t r) { return first_row + r * stride; };
    for (int64_t r = 0; is_staged && r < fit.shape[2]; ++r)
      simd_.widen(fit.dtype, at(fit, slot, h, r), static_cast<int32_t>(stride), 1, row(r));

    Estimate e{};
    e.q = q, e.counts = counts, e.groups = static_cast<int32_t>(ceil_div(end, kGroup));
    e.head_dim = dim_, e.v_dim = static_cast<int32_t>(p_.step.unread_values.shape[2]);
    e.value_mean = row(kValueMean), e.key_size = row(kKeySize);
    if (present(p_.cache.v)) e.value_deviation = row(kValueDeviation), e.slope = row(kSlope);
    e.slope_stride = stride, e.softcap = p_.softcap;
    e.rounding = kMeanRounding, e.boost = kUnreadBoost, e.slope_share = kSlopeShare;
    for (int32_t first = 0; first < queries_; first += kQuad) {
      const int64_t head = h * queries_ + first;
      e.queries = std::min(queries_ - first, kQuad);
      for (int32_t r = 0; r < kQuad; ++r) {
        simd_.widen(p_.q.dtype, at(p_.q, b, 0, head + std::min(r, e.queries - 1)), dim_, p_.scale,
                    q + r * dim_);
      }
      e.group_logits = at<float>(p_.step.group_logits, b * heads_ + h, first / kQuad);
      e.logits = at<float>(p_.step.unread_logits, b, head);
      e.values = at<float>(p_.step.unread_values, b, head);
      simd_.estimate(e);
    }
  }

  const Kernels& simd_ = kernels();
  const sfi_context& context_;
  const Args<EstimateParams>& p_;
  const int64_t heads_;
  const int32_t queries_, dim_;
  const int64_t most_groups_;
  int32_t* const read_;
  float* const scratch_;
  float* const staged_;
};

}  // namespace

size_t workspace_bytes(const sfi_context& context, const Args<FitParams>& params) {
  Arena arena;
  Fit(context, params, arena);
  return arena.bytes();
}

void run(const sfi_context& context, const Args<FitParams>& params) {
  Arena arena(context);
  Fit(context, params, arena).run();
}

size_t workspace_bytes(const sfi_context& context, const Args<EstimateParams>& params) {
  Arena arena;
  Estimator(context, params, arena);
  return arena.bytes();
}

void run(const sfi_context& context, const Args<EstimateParams>& params) {
  Arena arena(context);
  Estimator(context, params, arena).run();
}

}  // namespace sfi::cpu
