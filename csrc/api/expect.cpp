#include "api/expect.h"

#include <algorithm>
#include <cmath>

#include "common/sketch.h"

namespace sfi {
namespace {

[[noreturn]] void fail_shape(const char* name, const sfi_tensor& t, Shape shape) {
  std::ostringstream found, wanted;
  for (int i = 0; i < std::min(t.ndim, 4); ++i) found << (i ? ", " : "") << t.shape[i];
  for (const Dim* dim : shape) {
    wanted << (dim == *shape.begin() ? "" : ", ") << dim->name;
    if (dim->size >= 0) wanted << '=' << dim->size;
  }
  fail(SFI_INVALID_ARGUMENT, name, " has shape [", found.str(), "], but must be [", wanted.str(),
       "]");
}

bool overlaps_itself(const sfi_tensor& t) {
  for (int i = 0; i < t.ndim; ++i) {
    int64_t reach = 0;  // of all the axes that step no further than this one
    for (int j = 0; j < t.ndim; ++j) {
      if (j != i && t.stride[j] <= t.stride[i]) reach += (t.shape[j] - 1) * t.stride[j];
    }
    if (t.shape[i] > 1 && t.stride[i] <= reach) return true;
  }
  return false;
}

}  // namespace

void expect(const char* name, const sfi_tensor& t, int32_t dtype, Shape shape, int flags) {
  if (!present(t)) return require(flags & kOptional, name, " is missing");
  require(t.dtype == dtype, name, " is ", traits_of(t.dtype).name, ", but must be ",
          traits_of(dtype).name);
  if (t.ndim != static_cast<int>(shape.size())) fail_shape(name, t, shape);
  const auto dims = shape.begin();
  for (int i = 0; i < t.ndim; ++i) {
    if (t.shape[i] < 0 || (dims[i]->size >= 0 && dims[i]->size != t.shape[i])) {
      fail_shape(name, t, shape);
    }
  }
  bool empty = false;
  for (int i = 0; i < t.ndim; ++i) {
    require(t.shape[i] <= INT32_MAX, name, " has ", dims[i]->name, " = ", t.shape[i],
            ", beyond the int32 range");
    require(t.stride[i] >= 0, name, " has a negative stride");
    dims[i]->size = t.shape[i];
    empty |= t.shape[i] == 0;
  }
  if (empty) return;
  const int last = t.ndim - 1;
  require(t.data != nullptr, name, " has no data");
  require(reinterpret_cast<intptr_t>(t.data) % item_bytes(t) == 0, name,
          " is not aligned to its dtype");
  require((flags & kAnyStride) || t.shape[last] == 1 || t.stride[last] == 1, name,
          " has a last stride of ", t.stride[last], ", but it must be 1");
  require(!(flags & kOutput) || !overlaps_itself(t), name,
          " is written to, but its strides make elements overlap");
}

void expect_range(const char* name, double value, double low, double high) {
  require(value >= low && value <= high, name, " is ", value, ", but must be in [", low, ", ", high,
          "]");
}

void expect_count(const char* name, int64_t value, int64_t low, int64_t high) {
  require(value >= low && value <= high, name, " is ", value, ", but must be from ", low, " to ",
          high);
}

void expect_channels(const char* what, int64_t count, int64_t most) {
  require(count % 16 == 0 && count > 0 && count <= most, what, count,
          ", but it must be a multiple of 16 up to ", most);
}

void expect_floating(const char* name, int32_t dtype) {
  require(traits_of(dtype).is_floating, name, " is ", traits_of(dtype).name,
          ", but must be float32, float16 or bfloat16");
}

void expect_logits(float scale, float softcap) {
  require(std::isfinite(scale), "scale is ", scale, ", but must be finite");
  require(softcap == 0 || (std::isnormal(softcap) && softcap > 0), "softcap is ", softcap,
          ", but must be positive and finite");
}

void Paging::expect_values(const char* name, const sfi_tensor& v, int32_t own_dtype, Shape shape,
                           int flags) {
  if (!mla) return expect(name, v, own_dtype, shape, flags);
  require(!present(v), name, " is given, but an MLA cache has no separate values");
}

void Paging::expect_scales(const char* name, const sfi_tensor& scales, Shape shape, int flags) {
  if (cache_dtype == SFI_FLOAT8_E4M3) return expect(name, scales, SFI_FLOAT32, shape, flags);
  require(!present(scales), name, " is given, but only an fp8 cache has scales");
}

void Paging::take_dtype(const char* name, const sfi_tensor& t) {
  if (dtype != SFI_FLOAT8_E4M3 || !present(t)) return;
  expect_floating(name, dtype = t.dtype);
}

void Paging::expect_table(const sfi_tensor& block_table, const sfi_tensor& seq_lens) {
  expect("block_table", block_table, SFI_INT32, {&batch, &max_pages});
  expect("seq_lens", seq_lens, SFI_INT32, {&batch});
  expect_count("the cache's page_size", page_size.size, 1);
  expect_count("the cache's kv_heads", kv_heads.size, 1);
  tokens.size = max_pages.size * page_size.size;
  expect_count("block_table's max_pages * page_size", tokens.size, 0);
}

void Paging::expect_cache(const sfi_cache& cache, const sfi_tensor& scales, int flags,
                          bool reads_v) {
  require(present(cache.k), "k_cache is missing");
  dtype = cache_dtype = cache.k.dtype, mla = !present(cache.v);
  require(traits_of(dtype).is_floating || is_fp8(cache), "k_cache is ", traits_of(dtype).name,
          ", but must be float32, float16, bfloat16 or float8_e4m3fn");
  expect("k_cache", cache.k, dtype, {&pages, &page_size, &kv_heads, &head_dim}, flags);
  expect_values("v_cache", cache.v, dtype, {&pages, &page_size, &kv_heads, &v_head_dim}, flags);
  expect_channels("k_cache has head_dim ", head_dim.size, mla ? SFI_MAX_MLA_DIM : SFI_MAX_HEAD_DIM);
  if (!mla) expect_channels("v_cache has head_dim ", v_head_dim.size, SFI_MAX_HEAD_DIM);
  scales_per_token.size = mla && (reads_v || scales.shape[3] != 2) ? 1 : 2;
  expect_scales("scales", scales, {&pages, &page_size, &kv_heads, &scales_per_token}, flags);
  expect_table(cache.block_table, cache.seq_lens);
}

void Paging::expect_key_norms(const sfi_tensor& key_norms, int flags) {
  expect("key_norms", key_norms, SFI_FLOAT32, {&pages, &page_size, &kv_heads}, flags | kAnyStride);
}

void Paging::expect_sketch(const sfi_sketch& sketch, int flags, std::optional<bool> is_fine) {
  Dim records{"records"}, words{"5 * head_dim + 32", SFI_SKETCH_WORDS(head_dim.size)};
  const Dim fine_words{"5 * (head_dim + 16) + 32", SFI_SKETCH_WORDS(head_dim.size + kFine)};
  if (is_fine.value_or(sketch.records.shape[2] == fine_words.size)) words = fine_words;
  Dim groups{"max_groups"};
  expect("sketch", sketch.records, SFI_INT32, {&records, &kv_heads, &words}, flags);
  expect("sketch_table", sketch.table, SFI_INT32, {&batch, &groups});
  require(groups.size * SFI_SKETCH_TOKENS >= tokens.size, "sketch_table has room for ",
          groups.size * SFI_SKETCH_TOKENS, " tokens, but block_table for ", tokens.size);
}

void Paging::expect_new_tokens(const sfi_tensor& k, const sfi_tensor& v) {
  Dim n{"n"};
  take_dtype("k", k);
  expect("k", k, dtype, {&batch, &n, &kv_heads, &head_dim});
  expect_values("v", v, dtype, {&batch, &n, &kv_heads, &v_head_dim}, kInput);
}

void Paging::expect_queries(const sfi_tensor& q, float scale, float softcap,
                            const sfi_tensor& sink_logits) {
  take_dtype("q", q);
  expect("q", q, dtype, {&batch, &q_len, &q_heads, &head_dim});
  expect_count("q's q_len", q_len.size, 1, SFI_MAX_QUERIES);
  require(q_heads.size > 0 && q_heads.size % kv_heads.size == 0, "q has ", q_heads.size,
          " heads, which is no multiple of k_cache's ", kv_heads.size);
  expect_logits(scale, softcap);
  expect("sink_logits", sink_logits, SFI_FLOAT32, {&q_heads}, kOptional);
}

void Paging::expect_out(const sfi_tensor& out) {
  Dim v_dim{"v_dim"};
  expect("out", out, dtype, {&batch, &q_len, &q_heads, mla ? &v_dim : &v_head_dim}, kOutput);
  if (mla)
    expect_channels("v_dim is ", v_dim.size, std::min<int64_t>(head_dim.size, SFI_MAX_MLA_V_DIM));
}

void Paging::expect_packed(const sfi_tensor& k, const sfi_tensor& v, const sfi_tensor& scales,
                           Dim& rows, Dim& length, int flags) {
  expect("k_packed", k, cache_dtype, {&rows, &length, &kv_heads, &head_dim}, flags);
  expect_values("v_packed", v, cache_dtype, {&rows, &length, &kv_heads, &v_head_dim}, flags);
  expect_scales("packed_scales", scales, {&rows, &length, &kv_heads, &scales_per_token}, flags);
  expect_count("k_packed's length", length.size, 0);
}

void Paging::expect_window_holds_queries(int32_t recent) const {
  require(recent >= q_len.size, "recent is ", recent, ", but must be at least q_len, ", q_len.size);
}

}  // namespace sfi
