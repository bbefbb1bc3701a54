// The vocabulary of validation: checks that need no look at the data.
#pragma once

#include <initializer_list>
#include <optional>

#include "common/tensor.h"

namespace sfi {

// A named extent. The first tensor that has it fixes its size, and the others must agree.
struct Dim {
  const char* name;
  int64_t size = -1;
};
using Shape = std::initializer_list<Dim*>;

enum Flags { kInput = 0, kOutput = 1, kOptional = 2, kAnyStride = 4 };

void expect(const char* name, const sfi_tensor&, int32_t dtype, Shape, int flags = kInput);
void expect_range(const char* name, double value, double low, double high);
void expect_count(const char* name, int64_t value, int64_t low, int64_t high = SFI_MAX_TOKENS);
void expect_channels(const char* what, int64_t count, int64_t most);
void expect_floating(const char* name, int32_t dtype);
void expect_logits(float scale, float softcap);

// The Selector's settings, which sfi_select_params and sfi_config name alike.
template <class Settings>
void expect_selector(const Settings& p, int32_t budget) {
  expect_count("block_size", p.block_size, 1);
  expect_count("radius", p.radius, 0);
  require(budget % p.block_size == 0, "budget is ", budget,
          ", which is no multiple of block_size, ", p.block_size);
  // Within these ranges no step overflows fp32. sfi_cuda/config.py has the same ones.
  expect_range("gamma", p.gamma, 0, 2);
  expect_range("beta", p.beta, 0, 16);
  expect_range("power", p.power, 0.01f, 16);
  expect_range("eta", p.eta, 0, 2);
  expect_range("lambda_clip", p.lambda_clip, 0, 1);
  expect_range("alpha_soft", p.alpha_soft, 0, 1);
  expect_range("alpha_cross", p.alpha_cross, 0, 1);
  expect_range("temperature", p.temperature, 0.01f, 100);
  expect_range("eps", p.eps, 1e-12f, 1e-2f);
}

// The extents that a paged cache and its queries fix. `expect_cache` or `expect_table` comes first.
struct Paging {
  Dim batch{"batch"}, max_pages{"max_pages"}, pages{"pages"}, page_size{"page_size"};
  Dim kv_heads{"kv_heads"}, head_dim{"head_dim"}, v_head_dim{"v_head_dim"},
      tokens{"max_pages * page_size"};
  Dim q_len{"q_len"}, q_heads{"q_heads"};
  Dim scales_per_token{"scales_per_token"};
  int32_t cache_dtype = 0;
  int32_t dtype = 0;  // of q, k, v and out; with an fp8 cache, the first of them fixes it
  bool mla = false;

  void expect_table(const sfi_tensor& block_table, const sfi_tensor& seq_lens);
  // An op that reads no V takes scales with or without V's.
  void expect_cache(const sfi_cache&, const sfi_tensor& scales, int flags, bool reads_v = true);
  void take_dtype(const char* name, const sfi_tensor&);
  void expect_key_norms(const sfi_tensor&, int flags);
  // Without `is_fine`, either kind of record will do.
  void expect_sketch(const sfi_sketch&, int flags, std::optional<bool> is_fine = {});
  void expect_new_tokens(const sfi_tensor& k, const sfi_tensor& v);
  void expect_queries(const sfi_tensor& q, float scale, float softcap,
                      const sfi_tensor& sink_logits);
  void expect_out(const sfi_tensor&);
  void expect_packed(const sfi_tensor& k, const sfi_tensor& v, const sfi_tensor& scales, Dim& rows,
                     Dim& length, int flags);
  void expect_window_holds_queries(int32_t recent) const;

 private:
  void expect_values(const char* name, const sfi_tensor&, int32_t dtype, Shape, int flags);
  void expect_scales(const char* name, const sfi_tensor&, Shape, int flags);
};

}  // namespace sfi
