#include "cuda/decode/instantiate.h"

namespace sfi::cuda {

AttendLauncher attend_fp16(int head_dim, const Chip& chip) {
  return tensor_core_launcher<SFI_FLOAT16>(head_dim, chip);
}

}  // namespace sfi::cuda
