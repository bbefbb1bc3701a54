// The calls that run no kernel: the version, errors, defaults and instruction sets.
#include <cstdio>

#include "api/entry.h"
#include "cpu/isa.h"

namespace sfi {
namespace {

thread_local char last_error[512];

// sfi_cuda/config.py has the same defaults, and a test compares them.
constexpr int32_t kSink = 4, kRecent = 256, kBudget = 2048, kScouted = kBudget / 4 * 3;

template <class Settings>
void set_selector_defaults(Settings* p) {
  p->sink = kSink, p->recent = kRecent, p->block_size = 1, p->radius = 16;
  p->gamma = 0.5f, p->beta = 0.3973f, p->power = 1.8f, p->eta = 0.28f, p->lambda_clip = 0.02f;
  p->alpha_soft = 0.5f, p->alpha_cross = 0.35f, p->temperature = 2, p->eps = 1e-8f;
}

}  // namespace

void set_last_error(const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
}

}  // namespace sfi

int32_t sfi_version() { return SFI_VERSION; }

const char* sfi_last_error() { return sfi::last_error; }

int sfi_has_backend(int32_t backend) {
  return backend == SFI_CPU || (backend == SFI_CUDA && SFI_WITH_CUDA);
}

sfi_status sfi_schedule_defaults(sfi_schedule_params* p) {
  return sfi::guarded([&] {
    sfi::checked("params", p);
    p->sink = sfi::kSink, p->recent = sfi::kRecent, p->budget = sfi::kBudget;
    p->min_fast_steps = 32, p->max_fast_steps = 64;
  });
}

sfi_status sfi_select_defaults(sfi_select_params* p) {
  return sfi::guarded([&] {
    sfi::checked("params", p);
    sfi::set_selector_defaults(p);
    p->budget = sfi::kBudget - sfi::kScouted;
  });
}

sfi_status sfi_config_defaults(sfi_config* p) {
  return sfi::guarded([&] {
    sfi::checked("config", p);
    sfi::set_selector_defaults(p);
    p->budget = sfi::kBudget, p->scouted = sfi::kScouted, p->pack = 1, p->alpha = SFI_DEFAULT_ALPHA;
    p->fine_sketch = p->estimate_unread = 1;
  });
}

const char* sfi_cpu_available_isa(int32_t index) { return sfi::cpu::available_isa(index); }

sfi_status sfi_cpu_get_isa(const char** name) {
  return sfi::guarded([&] {
    sfi::require(name != nullptr, "name is NULL");
    *name = sfi::cpu::isa().name;
  });
}

sfi_status sfi_cpu_set_isa(const char* name) {
  return sfi::guarded([&] {
    sfi::require(name != nullptr, "name is NULL");
    sfi::cpu::set_isa(name);
  });
}
