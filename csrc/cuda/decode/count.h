// Counts what the main loop has read. Its blocks follow that loop's, to spare it the registers.
#pragma once

#include "cuda/decode/plan.h"

namespace sfi::cuda {

inline int counting_blocks(const DecodeParams& p) {
  return present(p.step.counters) ? p.batch * p.heads : 0;
}

SFI_DEVICE void count_head(const DecodeParams& p, int b, int h) {
  const Row<1> row(p, b);
  if (row.bad || (present(p.step.counts) && read<int32_t>(p.step.counts, b) <= 0)) return;
  int32_t listed = 0;
  if (row.indices_end > row.window_end) {
    for_entries<kDecodeWarps * kWarp>(
        p.indices, p.step.indices_by_slot ? row.slot : b, h,
        [&](int32_t index) { listed += within(index, row.start - 1); });
  }
  listed = block_sum<kDecodeWarps * kWarp>(listed, hw::shared<int32_t>());
  if (hw::thread() != 0) return;

  if (row.packed_end(p) > row.indices_end) listed += read<int32_t>(p.packed_lens, row.slot, h);
  count(p.step, SFI_BYTES_READ, (int64_t{row.length} - row.start + listed) * token_bytes(p.cache));
  count(p.step, SFI_DENSE_BYTES, row.length * token_bytes(p.cache));
  const bool slow = present(p.slow) && row.reads_all;
  if (h == 0) count(p.step, slow ? SFI_SLOW_ROWS : row.start ? SFI_FAST_ROWS : SFI_DENSE_ROWS, 1);
}

}  // namespace sfi::cuda
