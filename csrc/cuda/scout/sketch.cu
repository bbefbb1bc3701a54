// sfi_sketch_keys: a block for each record.
#include <algorithm>

#include "cuda/launch.h"
#include "cuda/scout/sketch.h"

namespace sfi::cuda {

struct BuildSketch {
  struct Params : Args<sfi_sketch_params> {
    int32_t* fault;
    int32_t groups;  // the most that a row can have to build
  };
  static constexpr const char* kName = "build_sketch";
  static constexpr int kThreads = kSketchThreads, kResident = 2;

  SFI_DEVICE static void run(const Params& p) {
    const auto heads = static_cast<int>(p.cache.k.shape[2]);
    const int h = hw::block() % heads, b = hw::block() / heads / p.groups;
    const int32_t length = read<int32_t>(p.cache.seq_lens, b);
    if (!within(length, capacity(p.cache))) return report(p.fault, SFI_FAULT_LENGTH);
    const int32_t last = present(p.step.counts) ? read<int32_t>(p.step.counts, b) : p.last;
    const Groups groups = groups_to_build(length, last, p.recent);
    const int32_t group = groups.begin + hw::block() / heads % p.groups;
    if (group < groups.end)
      RecordBuilder(p.cache, p.scales, p.sketch).build(p.step, p.fault, b, h, group, length);
  }
};

void check(const sfi_sketch_params& p) { require_aligned("k_cache", p.cache.k); }

size_t workspace_bytes(const sfi_context&, const Args<sfi_sketch_params>&) { return 0; }

void run(const sfi_context& context, const Args<sfi_sketch_params>& p) {
  const Scope scope(context, "sfi_cuda::sketch_tokens");
  const int64_t groups = std::clamp<int64_t>(ceil_div(capacity(p.cache), kGroup), 1,
                                             ceil_div(std::max(p.last - 1, 0), kGroup) + 1);
  launch<BuildSketch>(context, p.cache.seq_lens.shape[0] * p.cache.k.shape[2] * groups,
                      sizeof(RecordBuilder::Storage),
                      {p, context.fault, static_cast<int32_t>(groups)});
}

}  // namespace sfi::cuda
