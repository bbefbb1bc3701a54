// Reading an sfi_tensor, and carving a workspace.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "common/dtypes.h"
#include "common/error.h"
#include "sfi/sfi.h"

#if defined(__CUDACC__)
#define SFI_ANYWHERE __host__ __device__ __forceinline__
#else
#define SFI_ANYWHERE inline
#endif

namespace sfi {

SFI_ANYWHERE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
SFI_ANYWHERE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

SFI_ANYWHERE bool present(const sfi_tensor& t) { return t.ndim != 0; }

// For MLA, the keys are also the values.
SFI_ANYWHERE const sfi_tensor& values_of(const sfi_tensor& k, const sfi_tensor& v) {
  return present(v) ? v : k;
}

SFI_ANYWHERE bool is_fp8(const sfi_cache& cache) { return cache.k.dtype == SFI_FLOAT8_E4M3; }

// The most tokens that a row can have.
SFI_ANYWHERE int64_t capacity(const sfi_cache& cache) {
  return cache.block_table.shape[1] * cache.k.shape[1];
}

SFI_ANYWHERE int64_t item_bytes(const sfi_tensor& t) {
  return kDtypeBytes >> 4 * (t.dtype & 7) & 15;
}

SFI_ANYWHERE int64_t byte_stride(const sfi_tensor& t, int axis) {
  return t.stride[axis] * item_bytes(t);
}

// The address of an element; trailing indices default to 0.
template <class T = char>
SFI_ANYWHERE T* at(const sfi_tensor& t, int64_t i, int64_t j = 0, int64_t k = 0) {
  const int64_t offset = i * t.stride[0] + j * t.stride[1] + k * t.stride[2];
  // A number type is the tensor's own; any other stands for raw rows.
  constexpr bool kTyped = std::is_arithmetic_v<T> && !std::is_same_v<T, char>;
  const int64_t item = kTyped ? int64_t{sizeof(T)} : item_bytes(t);
  return reinterpret_cast<T*>(static_cast<char*>(t.data) + offset * item);
}

// A contiguous view.
inline sfi_tensor dense_view(void* data, int32_t dtype, std::initializer_list<int64_t> shape) {
  sfi_tensor t{data, dtype, static_cast<int32_t>(shape.size()), {}, {}};
  int64_t stride = 1;
  for (int i = t.ndim - 1; i >= 0; --i) {
    t.shape[i] = shape.begin()[i], t.stride[i] = stride;
    stride *= t.shape[i];
  }
  return t;
}

// Deals out aligned arrays. Without memory it only adds up their sizes, so that one piece of code
// both answers a workspace query and lays the workspace out.
class Arena {
 public:
  Arena() = default;
  explicit Arena(const sfi_context& context)
      : base_(round_up(reinterpret_cast<intptr_t>(context.workspace), kAlignment)) {}

  template <class T>
  T* take(int64_t count) {
    T* array = reinterpret_cast<T*>(base_ + used_);
    used_ += round_up(count * static_cast<int64_t>(sizeof(T)), kAlignment);
    return array;
  }

  size_t bytes() const { return static_cast<size_t>(used_ + kAlignment); }

 private:
  static constexpr int64_t kAlignment = 128;
  intptr_t base_ = 0;
  int64_t used_ = 0;
};

}  // namespace sfi
