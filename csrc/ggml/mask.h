// Reads sequences out of an attention mask, which is all that ggml tells of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace sfi::ggml {

constexpr uint16_t kHidden = 0xfc00;  // -inf

// One query's fp16 row of the mask: 0 for each cell of the cache that it sees, and otherwise -inf.
struct MaskRow {
  const uint16_t* data;
  int32_t cells;

  bool sees(int32_t cell) const { return cell < cells && data[cell] == 0; }
};

// Queries of which each sees the cells of the one before, and at most one more. A sequence's
// tokens in a batch are such a chain, unless a sliding window drops cells between them.
struct Chain {
  MaskRow first;
  int32_t first_count;  // the cells that the first query sees
  std::vector<int32_t> queries;
  std::vector<int32_t> added;  // the cells that later queries add, in their order
  std::vector<int32_t> seen;   // for each query, how many of those it sees

  int32_t size() const { return static_cast<int32_t>(queries.size()); }
  int32_t length() const { return first_count + static_cast<int32_t>(added.size()); }
  bool is_causal() const { return added.size() + 1 == queries.size(); }
};

// Nothing if the mask holds other values, or falls into too many chains to be worth our kernels.
std::optional<std::vector<Chain>> chains_of(const char* mask, size_t row_bytes, int32_t queries,
                                            int32_t cells);

}  // namespace sfi::ggml
