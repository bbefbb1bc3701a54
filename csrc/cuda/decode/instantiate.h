// Chooses among the shapes of the main loop.
#pragma once

#include <algorithm>

#include "cuda/decode/attend.h"
#include "cuda/decode/launcher.h"
#include "cuda/decode/tensor_cores.h"

namespace sfi::cuda {

// As many blocks as the chip runs at once. The driver keeps 1 KB of shared memory for each.
template <class Cores>
AttendLauncher launcher_for(const Chip& chip) {
  constexpr size_t kBytes = sizeof(AttendStorage<Cores>);
  const int fitting = static_cast<int>(chip.shared_bytes / (kBytes + 1024));
  return {launch<Attend<Cores>>, kBytes, std::clamp(fitting, 1, Cores::kResident)};
}

// A third stage for large tiles, where a multiprocessor still holds two blocks.
template <int32_t Dtype, int Dim>
AttendLauncher deepest_launcher(const Chip& chip) {
  const AttendLauncher deep = launcher_for<TensorCores<Dtype, Dim, 3>>(chip);
  return deep.resident > 1 ? deep : launcher_for<TensorCores<Dtype, Dim, 2>>(chip);
}

template <int32_t Dtype>
AttendLauncher tensor_core_launcher(int head_dim, const Chip& chip) {
  if (head_dim > 256) {
    const AttendLauncher wide = launcher_for<TensorCores<Dtype, 512, 2>>(chip);
    return wide.shared_bytes + 1024 <= static_cast<size_t>(chip.shared_bytes)
               ? wide
               : attend_plainly(Dtype, chip);
  }
  if (head_dim <= 64) return launcher_for<TensorCores<Dtype, 64, 4>>(chip);
  if (head_dim <= 96) return launcher_for<TensorCores<Dtype, 96, 3>>(chip);
  return head_dim <= 128 ? deepest_launcher<Dtype, 128>(chip) : deepest_launcher<Dtype, 256>(chip);
}

}  // namespace sfi::cuda
