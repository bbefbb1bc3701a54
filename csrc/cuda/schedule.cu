// sfi_schedule: a thread for each row.
#include "common/backend.h"
#include "common/schedule.h"
#include "cuda/common.h"
#include "cuda/launch.h"

namespace sfi::cuda {

struct Schedule {
  using Params = sfi_schedule_params;
  static constexpr const char* kName = "schedule";
  static constexpr int kThreads = 128, kResident = 1;

  template <class T>
  SFI_DEVICE T get(const T* from) const {
    return hw::load(from);
  }
  template <class T>
  SFI_DEVICE void set(T* to, T value) const {
    hw::store(to, value);
  }

  SFI_DEVICE static void run(const Params& p) {
    const int64_t b = int64_t{hw::block()} * kThreads + hw::thread();
    if (b < p.seq_lens.shape[0]) schedule_row(p, b, Schedule{});
  }
};

void check(const sfi_schedule_params&) {}

size_t workspace_bytes(const sfi_context&, const Args<sfi_schedule_params>&) { return 0; }

void run(const sfi_context& context, const Args<sfi_schedule_params>& p) {
  const Scope scope(context, "sfi_cuda::schedule_step");
  launch<Schedule>(context, ceil_div(p.seq_lens.shape[0], Schedule::kThreads), 0, p);
}

}  // namespace sfi::cuda
