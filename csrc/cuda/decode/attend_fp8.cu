#include "cuda/decode/fp8_cores.h"
#include "cuda/decode/instantiate.h"

namespace sfi::cuda {

AttendLauncher attend_fp8(int head_dim, bool mla, const Chip& chip) {
  if (mla) return launcher_for<Fp8Cores<576, 3, 512>>(chip);
  if (head_dim <= 64) return launcher_for<Fp8Cores<64, 4>>(chip);
  if (head_dim <= 128) return launcher_for<Fp8Cores<128, 4>>(chip);
  return head_dim <= 256 ? launcher_for<Fp8Cores<256, 4>>(chip)
                         : launcher_for<Fp8Cores<512, 2>>(chip);
}

}  // namespace sfi::cuda
