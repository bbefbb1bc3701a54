// sfi_schedule.
#include "common/schedule.h"

#include "common/backend.h"

namespace sfi::cpu {
namespace {

struct Memory {
  template <class T>
  T get(const T* from) const {
    return *from;
  }
  template <class T>
  void set(T* to, T value) const {
    *to = value;
  }
};

}  // namespace

void check(const sfi_schedule_params&) {}

size_t workspace_bytes(const sfi_context&, const Args<sfi_schedule_params>&) { return 0; }

void run(const sfi_context&, const Args<sfi_schedule_params>& p) {
  for (int64_t b = 0; b < p.seq_lens.shape[0]; ++b) schedule_row(p, b, Memory{});
}

}  // namespace sfi::cpu
