// A thread for each two channels.
#include "cuda/gated.h"

#include "cuda/common.h"
#include "cuda/launch.h"

namespace sfi::cuda {

struct GatedActivation {
  using Params = GatedParams;
  static constexpr const char* kName = "gated_activation";
  static constexpr int kThreads = 256, kResident = 4;

  SFI_DEVICE static void run(const Params& p) {
    const auto rows = static_cast<int>(p.out.shape[0]);
    const int row = hw::block() % rows, c = 2 * (hw::block() / rows * kThreads + hw::thread());
    if (c >= p.out.shape[1]) return;
    with_dtype(p.out.dtype, [&](auto dtype) {
      const auto result = [&](int channel) {
        const float x = load_channel(dtype, at(p.gate, row), channel);
        const float active = x / (1 + fast_exp(-x * (p.linear + p.cubic * x * x)));
        return active * load_channel(dtype, at(p.up, row), channel);
      };
      store_pair(dtype, at(p.out, row), c, result(c), result(c + 1));
    });
  }
};

void run(const sfi_context& context, const GatedParams& p) {
  const Scope scope(context, "sfi_cuda::gated_activation");
  const int64_t pieces = ceil_div(p.out.shape[1], 2 * GatedActivation::kThreads);
  launch<GatedActivation>(context, p.out.shape[0] * pieces, 0, p);
}

}  // namespace sfi::cuda
