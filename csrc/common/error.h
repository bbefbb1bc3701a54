// Failures inside the library. The entry points turn them into status codes.
#pragma once

#include <sstream>
#include <stdexcept>

#include "sfi/sfi.h"

namespace sfi {

struct Error : std::runtime_error {
  Error(sfi_status code, const std::string& message) : std::runtime_error(message), status(code) {}
  sfi_status status;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(sfi_status status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(SFI_INVALID_ARGUMENT, parts...);
}

}  // namespace sfi
