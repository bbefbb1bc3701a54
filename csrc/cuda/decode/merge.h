// Finishes a unit: combines the partial results of its blocks, and in a fast row mixes the extra
// key in. The last block of a group to finish merges the group, so no block waits for another.
// Groups form a tree, since one block would be slow to read hundreds of parts.
#pragma once

#include "cuda/decode/params.h"

namespace sfi::cuda {

class Merge {
  static constexpr int kThreads = kDecodeWarps * kWarp, kQueryLanes = kThreads / kUnitQueries;
  static constexpr int kGroupParts = 24;  // the loads that a thread has in flight

 public:
  struct Storage {
    float weights[kUnitQueries][kGroupParts], unread_shares[kUnitQueries];
    int32_t is_last;
  };

  SFI_DEVICE Merge(const DecodeParams& p, Storage& storage, Split split, int b, int h,
                   int first_query, bool estimates)
      : p_(p),
        storage_(storage),
        split_(split),
        b_(b),
        h_(h),
        first_query_(first_query),
        queries_(lesser(p.queries - first_query, kUnitQueries)),
        estimates_(estimates) {}

  // The block has just written its part.
  SFI_DEVICE void run() {
    hw::sync_block();  // the part is whole, and the storage is free
    first_ = hw::block() - split_.first;
    SFI_UNROLL_BY(1)
    for (stride_ = 1;; stride_ *= kGroupParts) {
      first_ -= first_ % (stride_ * kGroupParts);
      parts_ = lesser((split_.count - first_ + stride_ - 1) / stride_, kGroupParts);
      is_root_ = stride_ * kGroupParts >= split_.count;
      // A part is the second of at most one group, so its ticket can stand for that group.
      int32_t* ticket = p_.tickets.of_block(split_.first + first_ + stride_);
      if (parts_ > 1 && !finishes_last(ticket, parts_, &storage_.is_last)) return;
      if (parts_ == 1 && !is_root_) continue;
      weigh();
      hw::sync_block();  // the weights are there
      add_up();
      if (is_root_) return;
    }
  }

 private:
  // A group's result replaces its first part.
  SFI_DEVICE int place(int part, int row) const {
    return split_.slot(first_ + part * stride_) * kUnitQueries + row;
  }
  SFI_DEVICE int q_head(int row) const { return h_ * p_.group + (first_query_ + row) / p_.q_len; }

  SFI_DEVICE void weigh() const {
    const int row = thread_ / kQueryLanes, own = thread_ % kQueryLanes;
    const bool exists = row < queries_, estimates = exists && is_root_ && estimates_;
    Softmax sums[kGroupParts / kQueryLanes], total;
    SFI_UNROLL
    for (int i = 0; i < kGroupParts / kQueryLanes; ++i) {
      const int part = i * kQueryLanes + own;
      if (exists && part < parts_) sums[i] = hw::load(p_.partial_sums + place(part, row));
    }
    const float logit = estimates ? read<float>(p_.step.unread_logits, b_, q_head(row)) : -kInf;
    SFI_UNROLL
    for (const Softmax sum : sums) total.add(sum);
    total = total.across_lanes<kQueryLanes>();
    if (!exists) return;

    const float max = total.max;
    float factor = 1;
    if (is_root_) {
      factor = p_.complete(q_head(row), total);
      total.add({logit, 1});
      const float share = unread_share(p_.cache) * fast_exp(logit - total.max) * total.inverse();
      factor *= 1 - share;
      if (own == 0) {
        hw::store(storage_.unread_shares + row, share);
        hw::store(at<float>(p_.lse, b_, q_head(row), (first_query_ + row) % p_.q_len), total.lse());
      }
    } else if (own == 0) {
      hw::store(p_.partial_sums + place(0, row), total);
    }
    SFI_UNROLL
    for (int i = 0; i < kGroupParts / kQueryLanes; ++i)
      hw::store(&storage_.weights[row][i * kQueryLanes + own],
                fast_exp(sums[i].max - max) * factor);
  }

  SFI_DEVICE void add_up() const {
    const int fours = p_.v_dim / 4;
    SFI_UNROLL_BY(1)
    for (int item = thread_; item < queries_ * fours; item += kThreads) {
      const int row = item / fours, c = item % fours * 4;
      const auto four_of = [&](int part) {
        return reinterpret_cast<float4*>(p_.partial_out + place(part, row) * p_.v_dim + c);
      };
      float4 x[kGroupParts], sum{};
      SFI_UNROLL
      for (int i = 0; i < kGroupParts; ++i) x[i] = i < parts_ ? hw::load(four_of(i)) : float4{};
      if (is_root_ && estimates_) {
        const float* value = at<float>(p_.step.unread_values, b_, q_head(row), c);
        add_scaled(sum, hw::load(storage_.unread_shares + row),
                   hw::load(reinterpret_cast<const float4*>(value)));
      }
      SFI_UNROLL
      for (int i = 0; i < kGroupParts; i += 4) {
        const float4 w = hw::load(reinterpret_cast<float4*>(&storage_.weights[row][i]));
        add_scaled(sum, w.x, x[i]), add_scaled(sum, w.y, x[i + 1]);
        add_scaled(sum, w.z, x[i + 2]), add_scaled(sum, w.w, x[i + 3]);
      }
      if (is_root_) {
        char* out = p_.row_of(p_.out, b_, h_, first_query_ + row);
        store_pair(p_.out.dtype, out, c, sum.x, sum.y);
        store_pair(p_.out.dtype, out, c + 2, sum.z, sum.w);
      } else {
        hw::store(four_of(0), sum);
      }
    }
  }

  const DecodeParams& p_;
  Storage& storage_;
  const Split split_;
  const int b_, h_, first_query_, queries_;
  const bool estimates_;
  const int thread_ = hw::reread_thread();
  // The group that is being merged.
  int first_, stride_, parts_;
  bool is_root_;
};

}  // namespace sfi::cuda
