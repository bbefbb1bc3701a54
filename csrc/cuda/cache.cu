// Copies into and out of the paged cache: append and pack. Eight lanes move one token of one head.
#include <algorithm>

#include "common/backend.h"
#include "cuda/common.h"
#include "cuda/launch.h"

namespace sfi::cuda {

constexpr int kCopyThreads = 256, kRowLanes = 8, kBlockRows = kCopyThreads / kRowLanes;

template <class Base>
struct CopyParams : Args<Base> {
  int32_t* fault;

  SFI_DEVICE int pieces() const {
    return static_cast<int>(this->cache.k.shape[3] * item_bytes(this->cache.k) / 16);
  }
  SFI_DEVICE int32_t page_size() const { return static_cast<int32_t>(this->cache.k.shape[1]); }
  SFI_DEVICE bool fits(int32_t length) const { return within(length, capacity(this->cache)); }
  // The page of a position, or -1 after a report.
  SFI_DEVICE int32_t page(int64_t b, int32_t position) const {
    const int32_t page = read<int32_t>(this->cache.block_table, b, position / page_size());
    if (within(page, this->cache.k.shape[0] - 1)) return page;
    report(fault, SFI_FAULT_PAGE);
    return -1;
  }
};

struct Pack {
  using Params = CopyParams<sfi_pack_params>;
  static constexpr const char* kName = "pack";
  static constexpr int kThreads = kCopyThreads, kResident = 4;
  // Few enough that a step without a slow row starts few blocks, and enough to fill a chip with
  // one.
  static constexpr int kBlocksPerHead = 32;

  SFI_DEVICE static void run(const Params& p) {
    const auto heads = static_cast<int>(p.indices.shape[1]),
               n = static_cast<int>(p.indices.shape[2]);
    const int per_head = hw::blocks() / (static_cast<int>(p.cache.seq_lens.shape[0]) * heads);
    const int b = hw::block() / per_head / heads, h = hw::block() / per_head % heads;
    if (!row_enabled(p.rows, b)) return;
    const int32_t length = read<int32_t>(p.cache.seq_lens, b);
    if (!p.fits(length)) report(p.fault, SFI_FAULT_LENGTH);
    const int32_t entry = checked_slot(p.step, p.indices, b);
    if (entry < 0) return report(p.fault, SFI_FAULT_PAGE);
    const int32_t* list = at<int32_t>(p.indices, entry, h);
    const int first = hw::block() % per_head * kBlockRows + hw::thread() / kRowLanes;

    // Entry n, past the list, counts as padding. The first padding gives the length.
    for (int32_t i = first; i <= n; i += per_head * kBlockRows) {
      const int32_t index = i < n ? hw::load(list + i) : -1,
                    previous = i ? hw::load(list + i - 1) : 0;
      if (index == -1) {
        if (previous != -1 && lane() % kRowLanes == 0) {
          hw::store(at<int32_t>(p.packed_lens, entry, h), i);
          count(p.step, SFI_BYTES_READ, i * token_bytes(p.cache));
        }
        continue;
      }
      const bool good = index_is_good(index, previous, i == 0, length);
      if (!good && p.fits(length)) report(p.fault, SFI_FAULT_INDEX);
      const int32_t page = good && p.fits(length) ? p.page(b, index) : -1,
                    slot = index % p.page_size();
      for (int piece = lane() % kRowLanes; piece < p.pieces(); piece += kRowLanes) {
        uint4 k{~0u, ~0u, ~0u, ~0u}, v = k;  // NaN in every format
        if (page >= 0) {
          k = hw::load(at<uint4>(p.cache.k, page, slot, h) + piece);
          if (present(p.cache.v)) v = hw::load(at<uint4>(p.cache.v, page, slot, h) + piece);
        }
        hw::store(at<uint4>(p.k_packed, entry, i, h) + piece, k);
        if (present(p.cache.v)) hw::store(at<uint4>(p.v_packed, entry, i, h) + piece, v);
      }
    }
  }
};

struct Append {
  using Params = CopyParams<sfi_append_params>;
  static constexpr const char* kName = "append";
  static constexpr int kThreads = kCopyThreads, kResident = 4;

  SFI_DEVICE static float squares(int32_t dtype, uint32_t word) {
    const float2 x =
        dtype == SFI_FLOAT32 ? float2{bit_cast<float>(word), 0} : widen_pair(dtype, word);
    return x.x * x.x + x.y * x.y;
  }

  SFI_DEVICE static void run(const Params& p) {
    const int64_t n = p.k.shape[1], heads = p.k.shape[2];
    const int64_t row = int64_t{hw::block()} * kBlockRows + hw::thread() / kRowLanes;
    const int64_t b = row / heads / n, t = row / heads % n, h = row % heads;
    int32_t page = -1, slot = 0;
    if (b < p.k.shape[0]) {
      const int32_t length = read<int32_t>(p.cache.seq_lens, b);
      const auto most = static_cast<int32_t>(lesser<int64_t>(n, length));
      const int32_t count = present(p.counts) ? read<int32_t>(p.counts, b) : most;
      if (!p.fits(length) || !within(count, most)) {
        report(p.fault, SFI_FAULT_LENGTH);
      } else if (t >= n - count) {
        const auto position = static_cast<int32_t>(length - n + t);
        page = p.page(b, position), slot = position % p.page_size();
      }
    }

    float sum = 0;
    for (int piece = lane() % kRowLanes; page >= 0 && piece < p.pieces(); piece += kRowLanes) {
      const uint4 k = hw::load(at<uint4>(p.k, b, t, h) + piece);
      const uint4 v = present(p.v) ? hw::load(at<uint4>(p.v, b, t, h) + piece) : k;
      hw::store(at<uint4>(p.cache.k, page, slot, h) + piece, k);
      if (present(p.v)) hw::store(at<uint4>(p.cache.v, page, slot, h) + piece, v);
      const int32_t dtype = p.k.dtype;
      sum += squares(dtype, k.x) + squares(dtype, k.y) + squares(dtype, k.z) + squares(dtype, k.w);
    }
    sum = warp_sum<kRowLanes>(sum);
    if (page >= 0 && present(p.key_norms) && lane() % kRowLanes == 0) {
      hw::store(at<float>(p.key_norms, page, slot, h), sqrtf(sum));
    }
  }
};

void check(const sfi_pack_params& p) {
  require_aligned("k_cache", p.cache.k);
  require_aligned("v_cache", p.cache.v);
  require_aligned("k_packed", p.k_packed);
  require_aligned("v_packed", p.v_packed);
}

size_t workspace_bytes(const sfi_context&, const Args<sfi_pack_params>&) { return 0; }

void run(const sfi_context& context, const Args<sfi_pack_params>& p) {
  const Scope scope(context, "sfi_cuda::pack_tokens");
  const int64_t per_head =
      std::min<int64_t>(p.indices.shape[2] / kBlockRows + 1, Pack::kBlocksPerHead);
  launch<Pack>(context, p.cache.seq_lens.shape[0] * p.indices.shape[1] * per_head, 0,
               {p, context.fault});
}

void check(const sfi_append_params& p) {
  require_aligned("k", p.k);
  require_aligned("v", p.v);
  require_aligned("k_cache", p.cache.k);
  require_aligned("v_cache", p.cache.v);
}

size_t workspace_bytes(const sfi_context&, const Args<sfi_append_params>&) { return 0; }

void run(const sfi_context& context, const Args<sfi_append_params>& p) {
  const Scope scope(context, "sfi_cuda::append_tokens");
  const int64_t rows = p.k.shape[0] * p.k.shape[1] * p.k.shape[2];
  launch<Append>(context, ceil_div(rows, kBlockRows), 0, {p, context.fault});
}

}  // namespace sfi::cuda
