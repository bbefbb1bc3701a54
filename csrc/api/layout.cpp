// sfi_layer_layout: the one statement of a layer's buffers and their sizes.
#include <utility>

#include "api/entry.h"
#include "api/expect.h"
#include "api/layer.h"

namespace sfi {
namespace {

class Layout {
 public:
  explicit Layout(void* memory) : memory_(static_cast<char*>(memory)) {}

  sfi_tensor contiguous(int32_t dtype, std::initializer_list<int64_t> shape) {
    sfi_tensor t = dense_view(memory_ ? memory_ + bytes_ : nullptr, dtype, {});
    double size = static_cast<double>(item_bytes(t));
    for (const int64_t extent : shape) size *= static_cast<double>(std::max<int64_t>(extent, 1));
    require(size < 0x1p56, "the layer's shape asks for more memory than can be addressed");
    t = dense_view(t.data, dtype, shape);
    bytes_ += round_up(t.shape[0] * byte_stride(t, 0), kAlignment);
    return t;
  }

  // Takes [items, heads, tokens, ...], and returns it as [items, tokens, heads, ...]. A head's
  // tokens then lie side by side, which is how the kernels read them.
  sfi_tensor head_major(int32_t dtype, std::initializer_list<int64_t> shape) {
    sfi_tensor t = contiguous(dtype, shape);
    std::swap(t.shape[1], t.shape[2]), std::swap(t.stride[1], t.stride[2]);
    return t;
  }

  size_t bytes() const { return static_cast<size_t>(bytes_); }

 private:
  static constexpr int64_t kAlignment = 128;
  char* const memory_;
  int64_t bytes_ = 0;
};

void validate(const sfi_layer_shape& s) {
  expect_floating("dtype", s.dtype);
  expect_count("kv_heads", s.kv_heads, 1);
  expect_channels("the layer has head_dim ", s.head_dim,
                  s.mla ? SFI_MAX_MLA_DIM : SFI_MAX_HEAD_DIM);
  if (s.v_head_dim) {
    require(!s.mla, "v_head_dim is given, but an MLA cache has no separate values");
    expect_channels("the layer has v_head_dim ", s.v_head_dim, SFI_MAX_HEAD_DIM);
  }
  expect_count("page_size", s.page_size, 1);
  expect_count("pages", s.pages, 0, INT32_MAX);
  expect_count("slots", s.slots, 0, INT32_MAX);
}

sfi_layer lay_out(const sfi_config& c, const sfi_layer_shape& s, Layout& layout) {
  sfi_layer layer{};
  const int32_t v_dim = s.v_head_dim ? s.v_head_dim : s.head_dim;
  const auto tokens = [&](int64_t items, int64_t n, sfi_tensor& k, sfi_tensor& v,
                          sfi_tensor& scales) {
    const int32_t dtype = s.fp8 ? SFI_FLOAT8_E4M3 : s.dtype;
    k = layout.head_major(dtype, {items, s.kv_heads, n, s.head_dim});
    if (!s.mla) v = layout.head_major(dtype, {items, s.kv_heads, n, v_dim});
    if (s.fp8) scales = layout.head_major(SFI_FLOAT32, {items, s.kv_heads, n, s.mla ? 1 : 2});
  };
  tokens(s.pages, s.page_size, layer.k, layer.v, layer.scales);
  if (s.fp8)
    layer.exact_keys =
        layout.head_major(s.dtype, {s.slots, s.kv_heads, SFI_EXACT_KEYS, s.head_dim});
  if (!c.budget) return layer;

  layer.key_norms = layout.head_major(SFI_FLOAT32, {s.pages, s.kv_heads, s.page_size});
  if (c.scouted) {
    const int64_t records = ceil_div(int64_t{s.pages} * s.page_size, SFI_SKETCH_TOKENS) +
                            (s.page_size % SFI_SKETCH_TOKENS ? s.slots : 0);
    const int64_t channels = s.head_dim + (c.fine_sketch ? kFine : 0);
    layer.sketch = layout.contiguous(SFI_INT32, {records, s.kv_heads, SFI_SKETCH_WORDS(channels)});
  }
  const int64_t n = selection_length(c);
  layer.selection = layout.contiguous(SFI_INT32, {s.slots, s.kv_heads, n});
  layer.selection_lens = layout.contiguous(SFI_INT32, {s.slots, s.kv_heads});
  if (estimates_unread(c)) {
    layer.value_fit = layout.contiguous(
        SFI_FLOAT32,
        {s.slots, s.kv_heads, fit_rows(s.head_dim, s.mla), std::max(s.head_dim, v_dim)});
  }
  if (c.pack) tokens(s.slots, n, layer.k_packed, layer.v_packed, layer.packed_scales);
  return layer;
}

}  // namespace
}  // namespace sfi

sfi_status sfi_layer_layout(const sfi_config* given_config, const sfi_layer_shape* given_shape,
                            void* memory, sfi_layer* layer, size_t* bytes) {
  using namespace sfi;
  return guarded([&] {
    const sfi_config config = checked("config", given_config);
    const sfi_layer_shape shape = checked("shape", given_shape);
    checked("layer", layer);
    require(bytes != nullptr, "bytes is NULL");
    require(reinterpret_cast<intptr_t>(memory) % 16 == 0, "memory is not aligned to 16 bytes");
    validate(config);
    validate(shape);
    Layout layout(memory);
    *layer = lay_out(config, shape, layout);
    layer->struct_size = sizeof *layer;
    *bytes = layout.bytes();
  });
}
