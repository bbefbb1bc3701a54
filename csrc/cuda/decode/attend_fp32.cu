#include "cuda/decode/instantiate.h"
#include "cuda/decode/plain_cores.h"

namespace sfi::cuda {

AttendLauncher attend_fp32(const Chip& chip) { return launcher_for<PlainCores>(chip); }

}  // namespace sfi::cuda
