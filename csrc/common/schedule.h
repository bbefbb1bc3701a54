// The schedule's rule, which both back ends follow.
#pragma once

#include "common/tensor.h"

namespace sfi {

// `Memory` reads and writes one element, in its back end's way.
template <class Memory>
SFI_ANYWHERE void schedule_row(const sfi_schedule_params& p, int64_t b, Memory memory) {
  const int32_t length = memory.get(at<int32_t>(p.seq_lens, b));
  const int32_t left = memory.get(at<int32_t>(p.fast_left, b));
  const bool live = !present(p.counts) || memory.get(at<int32_t>(p.counts, b)) > 0;
  bool due = !present(p.tokens) || left <= 0;
  if (!due && left <= p.max_fast_steps - p.min_fast_steps) {
    const int32_t token = memory.get(at<int32_t>(p.tokens, b));
    due =
        token >= 0 && token < p.boundaries.shape[0] && memory.get(at<uint8_t>(p.boundaries, token));
  }
  const bool is_long = length > int64_t{p.sink} + p.budget + p.recent;
  const bool slow = is_long && live && due, sparse = is_long && !slow, fast = sparse && live;
  memory.set(at<uint8_t>(p.slow, b), uint8_t{slow});
  memory.set(at<uint8_t>(p.fast, b), uint8_t{fast});
  memory.set(at<int32_t>(p.recent_start, b), sparse ? length - p.recent : 0);
  memory.set(at<int32_t>(p.next_fast_left, b), slow ? p.max_fast_steps : left - fast);
}

}  // namespace sfi
