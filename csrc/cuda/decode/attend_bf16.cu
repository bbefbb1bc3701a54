#include "cuda/decode/instantiate.h"

namespace sfi::cuda {

AttendLauncher attend_bf16(int head_dim, const Chip& chip) {
  return tensor_core_launcher<SFI_BFLOAT16>(head_dim, chip);
}

}  // namespace sfi::cuda
