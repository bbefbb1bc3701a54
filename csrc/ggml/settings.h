// SFI_SETTINGS, which has the names and defaults of Python's Config.
#pragma once

#include <string>

#include "sfi/sfi.h"

namespace sfi::ggml {

struct Settings {
  sfi_config config;
  int32_t max_fast_steps;
  int32_t dense_limit;  // the longest sequence that stays dense

  // Reads "budget=512,recent=64". The error for a bad setting names it.
  explicit Settings(const std::string& text);
  std::string summary() const;
};

}  // namespace sfi::ggml
