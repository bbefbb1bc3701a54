// The logits of a fast step's extra key, for the queries of one unit. They need the scout's picks,
// so the plan gives them to a block of Attend, as if they were a few more tiles.
#pragma once

#include "cuda/decode/params.h"

namespace sfi::cuda {

// A warp takes four queries, with eight lanes for each, and a slice of the sketch's groups.
class UnreadLogits {
  static constexpr int kThreads = kDecodeWarps * kWarp, kQueryLanes = 8, kBatch = 8;
  static constexpr int kPassGroups = 16 * kThreads;

 public:
  struct Storage {
    alignas(16) int32_t read[kPassGroups / 4];  // a byte for each group
    Softmax totals[kDecodeWarps][4];
  };

  // The row's tokens below `end` were scouted.
  SFI_DEVICE static void run(const DecodeParams& p, int b, int h, int first_query, int32_t end,
                             Storage& storage) {
    const int thread = hw::reread_thread(), own_warp = thread / kWarp,
              own_lane = thread % kQueryLanes;
    const int in_quad = thread % kWarp / kQueryLanes;
    const int slices = kDecodeWarps / ((lesser(p.queries - first_query, kUnitQueries) + 3) / 4);
    const int slice = own_warp % slices, query = first_query + own_warp / slices * 4 + in_quad;
    const int32_t slot = checked_slot(p.step, p.value_fit, b);
    const bool exists = query < p.queries;
    const int32_t groups =
        slot < 0 ? 0 : (end + kGroup - 1) / kGroup;  // The scan reports the slot.
    const float* logits = at<float>(p.step.group_logits, b * p.heads + h, query / 4) + query % 4;
    Softmax total;
    hw::sync_block();  // the storage is free
    SFI_UNROLL_BY(1)
    for (int32_t first = 0; first < groups; first += kPassGroups) {
      hw::store(reinterpret_cast<int4*>(storage.read) + thread, int4{});
      hw::sync_block();  // the counts are zero
      const float part = exists ? margin_part(p, b, h, slot, query, own_lane) : 0;
      const auto count_read = [&](int32_t index) {
        const int32_t place = index / kGroup - first;
        if (within(index, end - 1) && within(place, kPassGroups - 1))
          hw::atomic_add(storage.read + place / 4, 1 << place % 4 * 8);
      };
      for_entries<kThreads>(p.indices, b, h, count_read);
      for_entries<kThreads>(p.selection, slot, h, count_read);
      const float margin = warp_sum<kQueryLanes>(part);
      hw::sync_block();  // the counts are there

      const int32_t last = exists ? lesser(groups, first + kPassGroups) : 0;
      const int32_t step = slices * kQueryLanes;
      SFI_UNROLL_BY(1)
      for (int32_t base = first + slice * kQueryLanes + own_lane; base < last;
           base += kBatch * step) {
        float x[kBatch];
        SFI_UNROLL
        for (int i = 0; i < kBatch; ++i)
          x[i] = hw::load(logits + 4 * lesser(base + i * step, last - 1));
        SFI_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const int32_t group = base + i * step;
          if (group >= last) break;
          const int32_t unread =
              lesser(end - group * kGroup, kGroup) -
              hw::load(reinterpret_cast<uint8_t*>(storage.read) + (group - first));
          if (unread > 0) total.add({capped(x[i] - margin, p.softcap), static_cast<float>(unread)});
        }
      }
      hw::sync_block();  // the counts are free
    }

    const bool is_leader = own_lane == 0;
    total = total.across_lanes<kQueryLanes>();
    if (is_leader) hw::store(&storage.totals[own_warp][in_quad], total);
    hw::sync_block();  // all slices' totals are there
    if (!exists || slice != 0 || !is_leader) return;
    for (int i = 1; i < slices; ++i) total.add(hw::load(&storage.totals[own_warp + i][in_quad]));
    hw::store(at<float>(p.step.unread_logits, b, h * p.queries + query),
              total.lse() + kUnreadBoost);
  }

 private:
  SFI_DEVICE static float capped(float x, float softcap) {
    return softcap > 0 ? tanhf(x / softcap) * softcap : x;
  }

  // This lane's part of the margin for the rounding of the sketch's means.
  SFI_DEVICE static float margin_part(const DecodeParams& p, int b, int h, int32_t slot, int query,
                                      int own_lane) {
    float sum = 0;
    SFI_UNROLL_BY(2)
    for (int c = own_lane * 8; c < p.head_dim; c += kQueryLanes * 8) {
      float q[8], sizes[8];
      load_eight(p.q.dtype, p.row_of(p.q, b, h, query), c, q);
      load_eight(p.value_fit.dtype, at(p.value_fit, slot, h, kKeySize), c, sizes);
      SFI_UNROLL
      for (int i = 0; i < 8; ++i) sum += fabsf(q[i] * p.scale) * sizes[i];
    }
    return sum * kMeanRounding;
  }
};

}  // namespace sfi::cuda
