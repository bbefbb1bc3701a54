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

AttendLauncher attend_fp16(int head_dim, const Chip&);
AttendLauncher attend_bf16(int head_dim, const Chip&);
AttendLauncher attend_mla(const DecodeParams&, const Chip&);
AttendLauncher attend_fp32(const Chip&);

}  // namespace sfi::cuda
