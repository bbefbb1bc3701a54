#include "api/aliasing.h"

#include <algorithm>

#include "common/tensor.h"

namespace sfi {
namespace {

// The bytes from a view's first to one past its last. An empty or absent view has none.
struct Extent {
  intptr_t begin = 0, end = 0;
};

Extent extent_of(const sfi_tensor& t) {
  int64_t size = present(t) ? item_bytes(t) : 0;
  for (int i = 0; i < t.ndim; ++i) {
    if (t.shape[i] == 0) return {};
    size += (t.shape[i] - 1) * byte_stride(t, i);
  }
  const auto begin = reinterpret_cast<intptr_t>(t.data);
  return {begin, begin + size};
}

// Two views share a byte if an offset from the start of one and an offset from the end of the other
// add up to the distance between those points. This searches for such indices, largest stride
// first. Nested layouts leave it two or three choices for each axis.
class SharedByte {
 public:
  SharedByte(const sfi_tensor& a, const sfi_tensor& b) {
    for (const sfi_tensor* t : {&a, &b}) {
      add(1, item_bytes(*t) - 1);
      for (int i = 0; i < t->ndim; ++i) add(byte_stride(*t, i), t->shape[i] - 1);
    }
    for (int i = count_ - 1; i >= 0; --i)
      reach_[i] = reach_[i + 1] + axes_[i].stride * axes_[i].last;
    distance_ = extent_of(b).end - 1 - extent_of(a).begin;
  }

  // Layouts so tangled that the search gives up count as overlapping.
  bool may_exist() { return reaches(0, distance_); }

 private:
  struct Axis {
    int64_t stride, last;
  };
  static constexpr int kMostAxes = 10;

  // Keeps the axes sorted, and joins those of one stride.
  void add(int64_t stride, int64_t last) {
    if (stride == 0 || last == 0) return;
    int i = 0;
    while (i < count_ && axes_[i].stride > stride) ++i;
    if (i < count_ && axes_[i].stride == stride) {
      axes_[i].last += last;
      return;
    }
    for (int j = count_++; j > i; --j) axes_[j] = axes_[j - 1];
    axes_[i] = {stride, last};
  }

  bool reaches(int i, int64_t distance) {
    if (i == count_) return distance == 0;
    const auto [stride, last] = axes_[i];
    for (int64_t index = std::min(distance / stride, last);
         index >= 0 && distance - index * stride <= reach_[i + 1]; --index) {
      if (--patience_ < 0 || reaches(i + 1, distance - index * stride)) return true;
    }
    return false;
  }

  Axis axes_[kMostAxes];
  int64_t reach_[kMostAxes + 1] = {};  // how far the axes from this one on can go
  int count_ = 0;
  int64_t distance_, patience_ = 1 << 20;
};

bool starts_each_row_alike(const sfi_tensor& a, const sfi_tensor& b) {
  for (int i = 0; i + 1 < a.ndim; ++i) {
    if (a.shape[i] > 1 && a.stride[i] != b.stride[i]) return false;
  }
  return a.data == b.data;
}

}  // namespace

void require_disjoint(std::initializer_list<Access> accesses) {
  constexpr size_t kMost = 32;
  if (accesses.size() > kMost) fail(SFI_INTERNAL_ERROR, "a call has too many tensors");
  Extent extents[kMost];
  const Access* all = accesses.begin();
  for (size_t i = 0; i < accesses.size(); ++i) extents[i] = extent_of(all[i].tensor);
  for (size_t i = 0; i < accesses.size(); ++i) {
    if (!all[i].is_written || extents[i].begin == extents[i].end) continue;
    for (size_t j = 0; j < accesses.size(); ++j) {
      if (i == j || extents[i].end <= extents[j].begin || extents[j].end <= extents[i].begin)
        continue;
      const sfi_tensor &written = all[i].tensor, &other = all[j].tensor;
      if (all[i].may_be == &other && starts_each_row_alike(written, other)) continue;
      require(!SharedByte(written, other).may_exist(), all[i].name,
              " is written to, but it overlaps ", all[j].name);
    }
  }
}

}  // namespace sfi
