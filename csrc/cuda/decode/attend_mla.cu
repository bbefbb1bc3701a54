#include "cuda/decode/instantiate.h"

namespace sfi::cuda {
namespace {

template <int32_t Dtype>
AttendLauncher mla_launcher(const DecodeParams& p, const Chip& chip) {
  if (p.head_dim <= 288 && p.v_dim <= 256)
    return launcher_for<TensorCores<Dtype, 288, 4, 256>>(chip);
  return launcher_for<TensorCores<Dtype, 576, 2, 512>>(chip);
}

}  // namespace

AttendLauncher attend_mla(const DecodeParams& p, const Chip& chip) {
  return p.q.dtype == SFI_FLOAT16 ? mla_launcher<SFI_FLOAT16>(p, chip)
                                  : mla_launcher<SFI_BFLOAT16>(p, chip);
}

}  // namespace sfi::cuda
