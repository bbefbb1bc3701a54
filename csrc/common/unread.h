// The extra key that stands for a fast step's unread tokens. docs/method.md gives the rule, and
// sfi_cuda/reference/_unread.py has the same constants.
#pragma once

#include "common/sketch.h"
#include "common/tensor.h"

namespace sfi {

constexpr int32_t kFitSamples = 512;
// A group's mean logit underestimates its weight. This many nats make up for part of that.
constexpr float kUnreadBoost = 0.5f;
// The tokens that are read take the steep end of the fit with them.
constexpr float kSlopeShare = 0.7f;
// A mean without a slope ignores the query, so the tokens that are read keep some of its weight.
constexpr float kMeanOnlyShare = 0.6f;
// The largest relative error of a record's bf16 means.
constexpr float kMeanRounding = 1.f / 256;

// The rows of a head's `value_fit`. MLA has only the first two, since its slope would take as long
// to read as a thousand tokens.
enum FitRow { kValueMean, kKeySize, kValueDeviation, kSlope };

SFI_ANYWHERE int64_t fit_rows(int64_t head_dim, bool mla) {
  return mla ? int64_t{kValueDeviation} : kSlope + head_dim;
}

SFI_ANYWHERE int64_t fit_bytes(const sfi_cache& cache, const sfi_tensor& fit) {
  const int64_t keys = cache.k.shape[3];
  return item_bytes(fit) * (keys + (present(cache.v) ? (2 + keys) * cache.v.shape[3] : keys));
}

SFI_ANYWHERE float unread_share(const sfi_cache& cache) {
  return present(cache.v) ? 1 : kMeanOnlyShare;
}

// Fits each slow row's values to its keys, on evenly spaced tokens between the sink and the window.
struct FitParams {
  sfi_cache cache;
  sfi_tensor scales, rows, value_fit;
  int32_t sink, recent;

  SFI_ANYWHERE int32_t samples(int32_t length) const {
    const int64_t span = int64_t{length} - recent - sink;
    return static_cast<int32_t>(span < 0 ? 0 : span < kFitSamples ? span : kFitSamples);
  }
  SFI_ANYWHERE int32_t position(int32_t i, int32_t length) const {
    return sink + static_cast<int32_t>(i * (int64_t{length} - recent - sink) / samples(length));
  }
};

// Gives each query of a fast row the extra key's logit and value. The tensors that it takes from
// the scout and hands to decode are in StepInfo.
struct EstimateParams {
  sfi_tensor q;
  float scale, softcap;
  sfi_cache cache;
  sfi_tensor recent_start, value_fit;
  sfi_tensor picks, selection;  // the tokens that are read; `selection` is absent if picks has it
};

}  // namespace sfi
