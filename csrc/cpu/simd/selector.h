// Steps 2 to 5 of the Selector.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/math.h"

namespace sfi::cpu {
namespace {

void position_prior(const sfi_select_params& params, int32_t n, float* prior) {
  const sfi_select_params p = params;  // a local copy, which the stores cannot alias
  const float inverse = 1 / (static_cast<float>(n - 1) + p.eps);
  for (int32_t i = 0; i < n; i += kLanes) {
    const Ints j = min(iota() + i, Ints{} + (n - 1));
    const Vec u = __builtin_convertvector(j, Vec) * inverse;
    // 1 - u, counted from the end, where the subtraction would cancel.
    const Vec rest = (__builtin_convertvector(n - 1 - j, Vec) + p.eps) * inverse;
    store(prior + i, log(rest + p.eps) * p.eta - pow(u, p.power) * p.beta);
  }
  store(prior + n, splat(-kInf));
}

// Leaves max(z[j - radius .. j + radius]) in window[j], by doubling the width that each entry
// covers. `window` holds n + 2 radius floats and some slack.
void sliding_max(const float* z, int32_t n, int32_t radius, float* window) {
  for (int32_t i = 0; i < radius; i += kLanes) store(window + i, splat(-kInf));
  __builtin_memcpy(window + radius, z, n * sizeof(float));
  const int64_t length = int64_t{n} + 2 * radius, width = 2 * int64_t{radius} + 1;
  for (int64_t i = radius + n; i < length + kLanes; i += kLanes) store(window + i, splat(-kInf));
  for (int64_t covered = 1; covered < width;) {
    const int64_t shift = min(covered, width - covered);
    for (int64_t i = 0; i + shift < length; i += kLanes) {
      store(window + i, max(load(window + i), load(window + i + shift)));
    }
    covered += shift;
  }
}

void fuse(const sfi_select_params& params, const float* evidence, const float* prior, int32_t n,
          float* z, float* scratch) {
  const sfi_select_params p = params;
  const auto f = [&](int32_t i) { return load_within(evidence, i, n, 0); };

  // Step 2. The prior is 0 past the end, whatever norms stand there.
  store(z + n, splat(1));
  const float inverse = 1 / sum_over(n, [&](int32_t i) {
                          const Vec r = exp(load(prior + i) - log(load(z + i) + p.eps) * p.gamma);
                          store(z + i, r);
                          return r;
                        });
  const auto r = [&](int32_t i) { return load(z + i) * inverse; };

  // Step 3.
  const float along = sum_over(n, [&](int32_t i) { return f(i) * (f(i) - r(i)); });
  const float apart = sum_over(n, [&](int32_t i) { return (f(i) - r(i)) * (f(i) - r(i)); });
  const float lambda = apart > 0 ? min(max(along / apart, 0.f), p.lambda_clip) : 0;
  for (int32_t i = 0; i < n; i += kLanes) {
    store(z + i, log(f(i) * (1 - lambda) + r(i) * lambda + p.eps));
  }

  // Step 4.
  sliding_max(z, n, min(p.radius, n - 1), scratch);
  for (int32_t i = 0; i < n; i += kLanes) {
    const Vec own = load(z + i);
    store(z + i, own - (load(scratch + i) - own) * p.alpha_soft);
  }
}

void exclude(const sfi_select_params& params, float* z, int64_t stride, int32_t heads, int32_t n) {
  const sfi_select_params p = params;
  const float inverse = 1 / p.temperature;
  const Vec floor = splat(__builtin_logf(p.eps));
  for (int32_t i = 0; i < n; i += kLanes) {
    float* column = z + i;
    Vec top = splat(kLowest), sum{};
    for (int h = 0; h < heads; ++h) top = max(load(column + h * stride), top);
    for (int h = 0; h < heads; ++h) sum += exp((load(column + h * stride) - top) * inverse);
    const Vec log_sum = log(sum);
    for (int h = 0; h < heads; ++h) {
      const Vec own = load(column + h * stride);
      const Vec result = own + max(floor, (own - top) * inverse - log_sum) * p.alpha_cross;
      store(column + h * stride, p.block_size > 1 ? exp(result) : result);
    }
  }
}

}  // namespace
}  // namespace sfi::cpu
