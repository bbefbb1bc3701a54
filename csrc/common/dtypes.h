// The one table of dtype traits.
#pragma once

#include <cstdint>

#include "sfi/sfi.h"

// X(code, torch's name, bytes, whether q may have it)
#define SFI_FOR_EACH_DTYPE(X)        \
  X(SFI_FLOAT32, float32, 4, true)   \
  X(SFI_FLOAT16, float16, 2, true)   \
  X(SFI_BFLOAT16, bfloat16, 2, true) \
  X(SFI_INT32, int32, 4, false)      \
  X(SFI_BOOL, bool, 1, false)        \
  X(SFI_INT64, int64, 8, false)      \
  X(SFI_FLOAT8_E4M3, float8_e4m3fn, 1, false)

namespace sfi {

struct DtypeTraits {
  const char* name;
  bool is_floating;
};

constexpr DtypeTraits traits_of(int32_t dtype) {
#define SFI_TRAITS(code, name, bytes, is_floating) \
  if (dtype == code) return {#name, is_floating};
  SFI_FOR_EACH_DTYPE(SFI_TRAITS)
#undef SFI_TRAITS
  return {"of an unknown dtype", false};
}

// Each dtype's size in four bits, so that a kernel finds it with a shift and no branch.
#define SFI_NIBBLE(code, name, bytes, is_floating) | uint32_t{bytes} << 4 * code
constexpr uint32_t kDtypeBytes = 0 SFI_FOR_EACH_DTYPE(SFI_NIBBLE);
#undef SFI_NIBBLE

}  // namespace sfi
