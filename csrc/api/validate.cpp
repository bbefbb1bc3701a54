#include "api/validate.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <utility>

#include "api/tensor.h"

namespace sfi {
namespace {

// A named extent. The first tensor that has it fixes its size, and the others must agree.
struct Dim {
  const char* name;
  int64_t size = -1;
};
using Shape = std::initializer_list<Dim*>;

enum Flags { kInput = 0, kOutput = 1, kOptional = 2, kAnyStride = 4 };

const char* dtype_name(int32_t dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "int32", "bool"};
  return dtype >= SFI_FLOAT32 && dtype <= SFI_BOOL ? kNames[dtype - 1] : "of an unknown dtype";
}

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

void expect(const char* name, const sfi_tensor& t, int32_t dtype, Shape shape, int flags = kInput) {
  if (!present(t)) return require(flags & kOptional, name, " is missing");
  require(t.dtype == dtype, name, " is ", dtype_name(t.dtype), ", but must be ", dtype_name(dtype));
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

void expect_count(const char* name, int64_t value, int64_t low, int64_t high = SFI_MAX_TOKENS) {
  require(value >= low && value <= high, name, " is ", value, ", but must be from ", low, " to ",
          high);
}

void expect_channels(const char* what, int64_t count, int64_t most) {
  require(count % 16 == 0 && count > 0 && count <= most, what, count,
          ", but it must be a multiple of 16 up to ", most);
}

// The extents that a paged cache fixes.
struct Paging {
  Dim batch{"batch"}, max_pages{"max_pages"}, pages{"pages"}, page_size{"page_size"};
  Dim kv_heads{"kv_heads"}, head_dim{"head_dim"}, tokens{"max_pages * page_size"};

  bool mla = false;

  void expect_values(const char* name, const sfi_tensor& v, int32_t dtype, Shape shape, int flags) {
    if (!mla) return expect(name, v, dtype, shape, flags);
    require(!present(v), name, " is given, but an MLA cache has no separate values");
  }

  void expect_table(const sfi_tensor& block_table, const sfi_tensor& seq_lens) {
    expect("block_table", block_table, SFI_INT32, {&batch, &max_pages});
    expect("seq_lens", seq_lens, SFI_INT32, {&batch});
    expect_count("the cache's page_size", page_size.size, 1);
    expect_count("the cache's kv_heads", kv_heads.size, 1);
    tokens.size = max_pages.size * page_size.size;
    expect_count("block_table's max_pages * page_size", tokens.size, 0);
  }

  void expect_cache(const sfi_cache& cache, int flags) {
    const int32_t dtype = cache.k.dtype;
    require(present(cache.k), "k_cache is missing");
    require(dtype == SFI_FLOAT32 || dtype == SFI_FLOAT16 || dtype == SFI_BFLOAT16, "k_cache is ",
            dtype_name(dtype), ", but must be float32, float16 or bfloat16");
    expect("k_cache", cache.k, dtype, {&pages, &page_size, &kv_heads, &head_dim}, flags);
    mla = !present(cache.v);
    expect_values("v_cache", cache.v, dtype, {&pages, &page_size, &kv_heads, &head_dim}, flags);
    expect_channels("k_cache has head_dim ", head_dim.size,
                    mla ? SFI_MAX_MLA_DIM : SFI_MAX_HEAD_DIM);
    expect_table(cache.block_table, cache.seq_lens);
  }

  void expect_sketch(const sfi_sketch& sketch, int flags) {
    Dim records{"records"}, words{"5 * head_dim + 32", SFI_SKETCH_WORDS(head_dim.size)};
    Dim groups{"max_groups"};
    expect("sketch", sketch.records, SFI_INT32, {&records, &kv_heads, &words}, flags);
    expect("sketch_table", sketch.table, SFI_INT32, {&batch, &groups});
    require(groups.size * SFI_SKETCH_TOKENS >= tokens.size, "sketch_table has room for ",
            groups.size * SFI_SKETCH_TOKENS, " tokens, but block_table for ", tokens.size);
  }

  void expect_queries(const sfi_tensor& q, int32_t dtype, Dim& q_len, Dim& q_heads, float scale) {
    expect("q", q, dtype, {&batch, &q_len, &q_heads, &head_dim});
    expect_count("q's q_len", q_len.size, 1, SFI_MAX_QUERIES);
    require(q_heads.size > 0 && q_heads.size % kv_heads.size == 0, "q has ", q_heads.size,
            " heads, which is no multiple of k_cache's ", kv_heads.size);
    require(std::isfinite(scale), "scale is ", scale, ", but must be finite");
  }

  template <class Params>
  void expect_packed(const Params& p, Dim& slots, int flags) {
    const Shape shape = {&batch, &slots, &kv_heads, &head_dim};
    expect("k_packed", p.k_packed, p.cache.k.dtype, shape, flags);
    expect_values("v_packed", p.v_packed, p.cache.k.dtype, shape, flags);
    expect("packed_lens", p.packed_lens, SFI_INT32, {&batch, &kv_heads}, flags);
    expect_count("k_packed's length", slots.size, 0);
  }
};

}  // namespace

void validate(const sfi_schedule_params& p) {
  Dim batch{"batch"}, vocabulary{"vocabulary"};
  expect("seq_lens", p.seq_lens, SFI_INT32, {&batch});
  expect("fast_left", p.fast_left, SFI_INT32, {&batch});
  expect("tokens", p.tokens, SFI_INT32, {&batch}, kOptional | kAnyStride);
  expect("boundaries", p.boundaries, SFI_BOOL, {&vocabulary},
         present(p.tokens) ? kInput : kOptional);
  expect("counts", p.counts, SFI_INT32, {&batch}, kOptional);
  expect("slow", p.slow, SFI_BOOL, {&batch}, kOutput);
  expect("fast", p.fast, SFI_BOOL, {&batch}, kOutput);
  expect("recent_start", p.recent_start, SFI_INT32, {&batch}, kOutput);
  expect("next_fast_left", p.next_fast_left, SFI_INT32, {&batch}, kOutput);
  expect_count("sink", p.sink, 0);
  expect_count("recent", p.recent, 1);
  expect_count("budget", p.budget, 1);
  expect_count("min_fast_steps", p.min_fast_steps, 0);
  expect_count("max_fast_steps", p.max_fast_steps, 0);
}

void validate(const sfi_decode_params& p) {
  Paging d;
  Dim q_len{"q_len"}, q_heads{"q_heads"}, n{"n"}, m{"m"};
  d.expect_cache(p.cache, kInput);
  d.expect_queries(p.q, p.cache.k.dtype, q_len, q_heads, p.scale);
  Dim v_dim{"v_dim"};
  expect("out", p.out, p.q.dtype, {&d.batch, &q_len, &q_heads, d.mla ? &v_dim : &d.head_dim},
         kOutput);
  if (d.mla)
    expect_channels("v_dim is ", v_dim.size, std::min<int64_t>(d.head_dim.size, SFI_MAX_MLA_V_DIM));
  expect("lse", p.lse, SFI_FLOAT32, {&d.batch, &q_heads, &q_len}, kOutput);
  require(p.softcap == 0 || (std::isnormal(p.softcap) && p.softcap > 0), "softcap is ", p.softcap,
          ", but must be positive and finite");
  expect("sink_logits", p.sink_logits, SFI_FLOAT32, {&q_heads}, kOptional);

  const bool packed = present(p.k_packed) || present(p.v_packed) || present(p.packed_lens);
  const bool sparse = packed || present(p.indices) || present(p.slow);
  expect("recent_start", p.recent_start, SFI_INT32, {&d.batch}, sparse ? kInput : kOptional);
  expect("slow", p.slow, SFI_BOOL, {&d.batch}, kOptional);
  expect("indices", p.indices, SFI_INT32, {&d.batch, &d.kv_heads, &n}, kOptional);
  if (packed) d.expect_packed(p, m, kInput);

  if (!present(p.scores)) return;
  expect("scores", p.scores, SFI_FLOAT32, {&d.batch, &d.kv_heads, &d.tokens}, kOutput);
  expect_count("sink", p.sink, 0);
  expect_count("recent", p.recent, 0);
  require(p.recent >= q_len.size, "recent is ", p.recent, ", but must be at least q_len, ",
          q_len.size);
  expect_range("alpha", p.alpha, 0.1f, 1);
}

void validate(const sfi_select_params& p) {
  expect_count("sink", p.sink, 0);
  expect_count("recent", p.recent, 0);
  expect_count("budget", p.budget, 0);
  expect_count("block_size", p.block_size, 1);
  expect_count("radius", p.radius, 0);
  require(p.budget % p.block_size == 0, "budget is ", p.budget,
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

  Paging d;
  Dim slots{"sink + budget", int64_t{p.sink} + p.budget};
  expect("key_norms", p.key_norms, SFI_FLOAT32, {&d.pages, &d.page_size, &d.kv_heads}, kAnyStride);
  d.expect_table(p.block_table, p.seq_lens);
  expect("scores", p.scores, SFI_FLOAT32, {&d.batch, &d.kv_heads, &d.tokens});
  expect("rows", p.rows, SFI_BOOL, {&d.batch}, kOptional);
  expect("indices", p.indices, SFI_INT32, {&d.batch, &d.kv_heads, &slots}, kOutput);
  expect("counts", p.counts, SFI_INT32, {&d.batch, &d.kv_heads}, kOutput | kOptional);
}

void validate(const sfi_topk_params& p) {
  Dim batch{"batch"}, heads{"heads"}, tokens{"tokens"}, k{"k"};
  expect("scores", p.scores, SFI_FLOAT32, {&batch, &heads, &tokens});
  expect("seq_lens", p.seq_lens, SFI_INT32, {&batch});
  expect("blocks", p.blocks, SFI_INT32, {&batch, &heads, &k}, kOutput);
  expect_count("scores' length", tokens.size, 0);
  expect_count("block_size", p.block_size, 1);
}

void validate(const sfi_pack_params& p) {
  Paging d;
  Dim n{"n"};
  d.expect_cache(p.cache, kInput);
  expect("indices", p.indices, SFI_INT32, {&d.batch, &d.kv_heads, &n});
  expect("rows", p.rows, SFI_BOOL, {&d.batch}, kOptional);
  d.expect_packed(p, n, kOutput);
}

void validate(const sfi_append_params& p) {
  Paging d;
  Dim n{"n"};
  d.expect_cache(p.cache, kOutput);
  expect("k", p.k, p.cache.k.dtype, {&d.batch, &n, &d.kv_heads, &d.head_dim});
  d.expect_values("v", p.v, p.cache.k.dtype, {&d.batch, &n, &d.kv_heads, &d.head_dim}, kInput);
  expect("counts", p.counts, SFI_INT32, {&d.batch}, kOptional);
  expect("key_norms", p.key_norms, SFI_FLOAT32, {&d.pages, &d.page_size, &d.kv_heads},
         kOutput | kOptional | kAnyStride);
}

void validate(const sfi_sketch_params& p) {
  Paging d;
  d.expect_cache(p.cache, kInput);
  d.expect_sketch(p.sketch, kOutput);
  expect_count("last", p.last, 1);
  expect_count("recent", p.recent, 0);
}

void validate(const sfi_scout_params& p) {
  Paging d;
  Dim q_len{"q_len", 1}, q_heads{"q_heads"}, n{"n"}, m{"m"};
  d.expect_cache(p.cache, kInput);
  d.expect_sketch(p.sketch, kInput);
  d.expect_queries(p.q, p.cache.k.dtype, q_len, q_heads, p.scale);
  expect("sink_logits", p.sink_logits, SFI_FLOAT32, {&q_heads}, kOptional);
  expect("recent_start", p.recent_start, SFI_INT32, {&d.batch});
  expect("rows", p.rows, SFI_BOOL, {&d.batch}, kOptional);
  expect("selected", p.selected, SFI_INT32, {&d.batch, &d.kv_heads, &m},
         p.keep_selected ? kInput : kOptional);
  expect("indices", p.indices, SFI_INT32, {&d.batch, &d.kv_heads, &n}, kOutput);
  require(!p.keep_selected || n.size >= m.size, "indices has ", n.size,
          " places, too few to keep the ", m.size, " of selected");
}

}  // namespace sfi
