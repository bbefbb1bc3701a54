#include "mask.h"

#include <algorithm>
#include <cstring>

namespace sfi::ggml {
namespace {

constexpr size_t kMostChains = 64;

// The first cell from `begin` on in which two rows differ, or `cells`.
int32_t next_difference(const uint16_t* a, const uint16_t* b, int32_t begin, int32_t cells) {
  constexpr int32_t kBlock = 256;
  while (begin + kBlock <= cells && !std::memcmp(a + begin, b + begin, kBlock * sizeof *a))
    begin += kBlock;
  return static_cast<int32_t>(std::mismatch(a + begin, a + cells, b + begin).first - a);
}

bool extend(Chain& chain, const uint16_t* last, const uint16_t* row, int32_t query) {
  const int32_t cells = chain.first.cells, cell = next_difference(last, row, 0, cells);
  if (cell < cells) {
    if (row[cell] != 0 || next_difference(last, row, cell + 1, cells) < cells) return false;
    chain.added.push_back(cell);
  }
  chain.queries.push_back(query);
  chain.seen.push_back(static_cast<int32_t>(chain.added.size()));
  return true;
}

}  // namespace

std::optional<std::vector<Chain>> chains_of(const char* mask, size_t row_bytes, int32_t queries,
                                            int32_t cells) {
  const auto row_of = [&](int32_t query) {
    return reinterpret_cast<const uint16_t*>(mask + query * row_bytes);
  };
  std::vector<Chain> chains;
  for (int32_t query = 0; query < queries; ++query) {
    const uint16_t* row = row_of(query);
    const auto takes_it = [&](Chain& c) { return extend(c, row_of(c.queries.back()), row, query); };
    if (std::any_of(chains.rbegin(), chains.rend(), takes_it)) continue;
    int32_t visible = 0, hidden = 0;
    for (int32_t cell = 0; cell < cells; ++cell)
      visible += row[cell] == 0, hidden += row[cell] == kHidden;
    if (visible + hidden < cells || chains.size() == kMostChains) return std::nullopt;
    chains.push_back({{row, cells}, visible, {query}, {}, {0}});
  }
  return chains;
}

}  // namespace sfi::ggml
