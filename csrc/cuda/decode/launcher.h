// The main loop's instantiations, which compile apart from each other.
#pragma once

#include "cuda/decode/params.h"
#include "cuda/launch.h"

namespace sfi::cuda {

struct AttendLauncher {
  void (*launch)(const sfi_context&, int64_t blocks, size_t shared_bytes, const DecodeParams&);
  size_t shared_bytes;
  int resident;  // blocks on a multiprocessor
};

// `head_dim` is the wider of K and V.
AttendLauncher attend_fp16(int head_dim, const Chip&);
AttendLauncher attend_bf16(int head_dim, const Chip&);
AttendLauncher attend_mla(const DecodeParams&, const Chip&);
AttendLauncher attend_fp8(int head_dim, bool mla, const Chip&);
AttendLauncher attend_plainly(int32_t dtype, const Chip&);

}  // namespace sfi::cuda
