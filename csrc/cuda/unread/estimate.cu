// A fast step's extra key. A block takes one query.
#include "common/backend.h"
#include "cuda/common.h"
#include "cuda/launch.h"

namespace sfi::cuda {

struct EstimateUnread {
  using Params = Args<EstimateParams>;
  static constexpr const char* kName = "estimate_unread";
  static constexpr int kThreads = 256, kResident = 2, kWarps = kThreads / kWarp;
  static constexpr int kPassGroups = 2048;

  struct Storage {
    float4 parts[kWarps][SFI_MAX_HEAD_DIM / 4];
    float q[SFI_MAX_MLA_DIM];
    int32_t read[kPassGroups];
    Softmax totals[kWarps];
    float scratch[kWarps];
  };

  SFI_DEVICE static void run(const Params& p) {
    const auto q_heads = static_cast<int>(p.q.shape[2]), dim = static_cast<int>(p.q.shape[3]);
    const int queries = q_heads / static_cast<int>(p.cache.k.shape[2]);
    const int b = hw::block() / q_heads, head = hw::block() % q_heads, h = head / queries;
    if (!row_enabled(p.step.fast, b)) return;
    const int32_t end = read<int32_t>(p.recent_start, b),
                  slot = checked_slot(p.step, p.value_fit, b);
    if (slot < 0 || !within(end, capacity(p.cache))) {  // The scout has reported the fault.
      if (hw::thread() == 0) hw::store(at<float>(p.step.unread_logits, b, head), kNan);
      return;
    }
    if (head % queries == 0 && hw::thread() == 0) count(p.step, SFI_BYTES_READ, p.fit_bytes());

    auto& storage = *hw::shared<Storage>();
    const float* fit = at<float>(p.value_fit, slot, h);
    float margin = 0;
    for (int c = hw::thread(); c < dim; c += kThreads) {
      const float x = load_channel(p.q.dtype, at(p.q, b, 0, head), c) * p.scale;
      hw::store(storage.q + c, x);
      margin += fabsf(x) * hw::load(fit + kKeySize * p.value_fit.stride[2] + c);
    }
    margin = block_sum<kThreads>(margin, storage.scratch) * kMeanRounding;  // it also publishes q

    const int query = head % queries;
    const float* logits = at<float>(p.step.group_logits, hw::block() / queries, query / 4);
    Softmax total;
    const auto groups = static_cast<int32_t>(ceil_div(end, kGroup));
    for (int32_t first = 0; first < groups; first += kPassGroups) {
      const int32_t size = lesser(groups - first, kPassGroups);
      for (int i = hw::thread(); i < size; i += kThreads) hw::store(storage.read + i, 0);
      hw::sync_block();  // the counts are zero
      count_read(p.picks, b, h, first, end, storage);
      count_read(p.selection, slot, h, first, end, storage);
      hw::sync_block();  // the counts are there
      for (int i = hw::thread(); i < size; i += kThreads) {
        const int32_t unread =
            lesser(end - (first + i) * kGroup, kGroup) - hw::load(storage.read + i);
        float x = hw::load(logits + (first + i) * 4 + query % 4) - margin;
        if (p.softcap > 0) x = tanhf(x / p.softcap) * p.softcap;
        if (unread > 0) total.add({x, static_cast<float>(unread)});
      }
    }
    total = total.across_lanes();
    if (lane() == 0) hw::store(storage.totals + warp(), total);
    if (present(p.cache.v)) multiply_slope(p, fit, storage);
    hw::sync_block();  // all warps' totals and parts are there

    total = (lane() < kWarps ? hw::load(storage.totals + lane()) : Softmax{}).across_lanes();
    if (hw::thread() == 0)
      hw::store(at<float>(p.step.unread_logits, b, head), total.lse() + kUnreadBoost);
    for (int c = hw::thread(); c < p.step.unread_values.shape[2]; c += kThreads)
      hw::store(at<float>(p.step.unread_values, b, head, c), value(p, fit, c, storage));
  }

 private:
  SFI_DEVICE static void count_read(const sfi_tensor& lists, int b, int h, int32_t first,
                                    int32_t end, Storage& storage) {
    for (int32_t i = hw::thread(); present(lists) && i < lists.shape[2]; i += kThreads) {
      const int32_t index = read<int32_t>(lists, b, h, i), place = index / kGroup - first;
      if (within(index, end - 1) && within(place, kPassGroups - 1))
        hw::atomic_add(storage.read + place, 1);
    }
  }

  // Each warp adds up its share of the rows.
  SFI_DEVICE static void multiply_slope(const Params& p, const float* fit, Storage& storage) {
    const auto dim = static_cast<int>(p.q.shape[3]);
    for (int c = lane(); c < dim / 4; c += kWarp) {
      float4 sum{};
      SFI_UNROLL_BY(4)
      for (int row = warp(); row < dim; row += kWarps) {
        const float w = hw::load(storage.q + row);
        const float* slope = fit + (kSlope + row) * p.value_fit.stride[2];
        const float4 x = hw::load(reinterpret_cast<const float4*>(slope) + c);
        sum = {sum.x + w * x.x, sum.y + w * x.y, sum.z + w * x.z, sum.w + w * x.w};
      }
      hw::store(&storage.parts[warp()][c], sum);
    }
  }

  SFI_DEVICE static float value(const Params& p, const float* fit, int c, const Storage& storage) {
    const float mean = hw::load(fit + kValueMean * p.value_fit.stride[2] + c);
    if (!present(p.cache.v)) return mean;
    float shift = 0;
    SFI_UNROLL
    for (int w = 0; w < kWarps; ++w)
      shift += hw::load(reinterpret_cast<const float*>(storage.parts[w]) + c);
    const float bound = hw::load(fit + kValueDeviation * p.value_fit.stride[2] + c);
    return mean + lesser(bound, greater(-bound, shift * kSlopeShare));
  }
};

size_t workspace_bytes(const sfi_context&, const Args<EstimateParams>&) { return 0; }

void run(const sfi_context& context, const Args<EstimateParams>& p) {
  const Scope scope(context, "sfi_cuda::estimate_unread");
  launch<EstimateUnread>(context, p.q.shape[0] * p.q.shape[2], sizeof(EstimateUnread::Storage), p);
}

}  // namespace sfi::cuda
