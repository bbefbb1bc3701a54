#include "cpu/linear.h"

#include <memory>

#include "cpu/isa.h"
#include "cpu/threads.h"

namespace sfi::cpu {

void linear(const sfi_context& context, const Linear& layer) {
  struct alignas(64) Step {
    float channels[32];
  };
  const Kernels& simd = kernels();
  const std::unique_ptr<Step[]> operands(new Step[layer.rows * (layer.in_features / 32 + 1)]);
  simd.linear_operands(layer, operands[0].channels);

  // Each task starts new streams from memory, so there are few. A large layer has several for each
  // thread, so that a thread that is held up does not hold up the rest.
  constexpr int64_t kTaskBytes = 1 << 20;
  const int64_t outputs = layer.out_features, threads = thread_count(context);
  const int64_t bytes = outputs * layer.in_features *
                        (layer.scale                  ? 1
                         : layer.dtype == SFI_FLOAT32 ? 4
                                                      : 2);
  const int64_t tasks = threads * std::max<int64_t>(bytes / kTaskBytes / threads, 1);
  for_each(context, tasks, bytes, [&](int64_t task, int32_t) {
    simd.linear(layer, operands[0].channels, outputs * task / tasks, outputs * (task + 1) / tasks);
  });
}

}  // namespace sfi::cpu
