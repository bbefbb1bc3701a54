// Calls into sfi.h, on ggml's threads and on views of its cache.
#pragma once

#include <cstring>
#include <initializer_list>
#include <string>
#include <tuple>
#include <vector>

#include "host.h"

namespace sfi::ggml {

inline sfi_tensor view(const void* data, int32_t dtype, std::initializer_list<int64_t> shape) {
  sfi_tensor t{const_cast<void*>(data), dtype, static_cast<int32_t>(shape.size()), {}, {}};
  int64_t stride = 1;
  for (int i = t.ndim - 1; i >= 0; --i)
    t.shape[i] = shape.begin()[i], t.stride[i] = stride, stride *= t.shape[i];
  return t;
}

// A layer's keys or values in one stream of llama.cpp's cache. A cell holds one token. Items have
// two bytes, and strides count them.
struct Cells {
  const uint16_t* data;
  int64_t count, heads, dim, cell_stride, head_stride;
  int32_t dtype;

  const uint16_t* at(int64_t cell, int64_t head = 0) const {
    return data + cell * cell_stride + head * head_stride;
  }
  int64_t row() const { return heads * dim; }

  void copy(int64_t cell, uint16_t* to) const {
    for (int64_t h = 0; h < heads; ++h) std::memcpy(to + h * dim, at(cell, h), 2 * dim);
  }
  void prefetch(int64_t cell) const {
    for (int64_t h = 0; h < heads; ++h)
      for (int64_t i = 0; i < dim; i += 32) __builtin_prefetch(at(cell, h) + i);
  }
  bool holds(int64_t cell, const uint16_t* copied) const {
    if (head_stride == dim) return !std::memcmp(copied, at(cell), 2 * row());
    for (int64_t h = 0; h < heads; ++h)
      if (std::memcmp(copied + h * dim, at(cell, h), 2 * dim)) return false;
    return true;
  }

  // Cells from `first` on, as [pages, page_size, heads, dim].
  sfi_tensor pages(int64_t first, int64_t pages, int64_t page_size) const {
    return {const_cast<uint16_t*>(at(first)),
            dtype,
            4,
            {pages, page_size, heads, dim},
            {page_size * cell_stride, cell_stride, head_stride, 1}};
  }
};

// One layer's attention in one stream.
struct Layer {
  Cells k, v;
  std::string name;  // its queries', which tells layers apart that share a cache
  float scale, softcap;
  sfi_tensor sink_logits;
  int64_t q_heads;
  int64_t stream;  // its number in the whole cache
  bool is_mla;     // V is the start of K

  auto id() const { return std::tuple(k.data, v.data, k.heads, k.dim, v.dim, k.dtype, name); }
};
using LayerId = decltype(Layer().id());

class Kernels {
 public:
  Kernels() {
    context_.pool = this, context_.threads = GGML_DEFAULT_N_THREADS;
    context_.parallel_for = [](void* self, int32_t count, void (*task)(void*, int32_t), void* arg) {
      static_cast<Kernels*>(self)->for_each(count,
                                            [&](int64_t i) { task(arg, static_cast<int32_t>(i)); });
    };
  }
  Kernels(const Kernels&) = delete;

  // As in ggml, a count below 1 means the default.
  void set_threads(int threads) {
    context_.threads = threads > 0 ? threads : GGML_DEFAULT_N_THREADS;
  }

  // These are ggml's own OpenMP threads. A smaller team than its would end some of them.
  template <class Body>
  void for_each(int64_t count, const Body& body) const {
#pragma omp parallel for num_threads(context_.threads) if (count > 1)
    for (int64_t i = 0; i < count; ++i) body(i);
  }

  template <class Op, class Params>
  void run(Op op, const Params& params) {
    check(op(&context_, &params));
  }

  template <class Query, class Op, class Params>
  void run(Query workspace_bytes, Op op, const Params& params) {
    size_t bytes;
    check(workspace_bytes(&context_, &params, &bytes));
    if (bytes > workspace_.size()) workspace_ = std::vector<char>(bytes + bytes / 4);
    context_.workspace = workspace_.data(), context_.workspace_bytes = workspace_.size();
    run(op, params);
  }

 private:
  sfi_context context_ = sized<sfi_context>();
  std::vector<char> workspace_;
};

}  // namespace sfi::ggml
