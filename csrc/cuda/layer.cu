// Checks a layer's step before any of its kernels is launched.
#include "common/backend.h"
#include "cuda/common.h"

namespace sfi::cuda {

void check(const LayerStep& s) {
  require_aligned("q", s.q);
  require_aligned("k", s.k);
  require_aligned("v", s.v);
  require_aligned("out", s.out);
  require_aligned("k_cache", s.buffers.k);
  require_aligned("v_cache", s.buffers.v);
  require_aligned("sketch", s.buffers.sketch);
  require_aligned("k_packed", s.buffers.k_packed);
  require_aligned("v_packed", s.buffers.v_packed);
  require_aligned("value_fit", s.buffers.value_fit);
}

// Reading a flag would synchronise, so assume that one is set. The kernels skip unflagged rows.
bool may_have_any(const sfi_tensor&) { return true; }

}  // namespace sfi::cuda
