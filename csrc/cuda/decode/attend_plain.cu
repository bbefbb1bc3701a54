#include "cuda/decode/instantiate.h"
#include "cuda/decode/plain_cores.h"

namespace sfi::cuda {

AttendLauncher attend_plainly(int32_t dtype, const Chip& chip) {
  return dtype == SFI_FLOAT32 ? launcher_for<PlainCores<true>>(chip)
                              : launcher_for<PlainCores<false>>(chip);
}

}  // namespace sfi::cuda
