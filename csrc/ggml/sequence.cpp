#include "sequence.h"

#include <algorithm>

namespace sfi::ggml {
namespace {

// llama.cpp does not say when a sequence ends. So one that sits out kIdleCalls of its leader's
// calls gives up its sketches and selections, and only the latest kMostSequences are remembered at
// all.
constexpr int32_t kIdleCalls = 64;
constexpr size_t kMostSequences = 512;

uint64_t mark_of(const Layer& layer, int32_t cell) {
  uint64_t mark;
  std::memcpy(&mark, layer.v.at(cell), sizeof mark);
  return mark;
}

bool contains(const std::vector<int32_t>& cells, int32_t cell) {
  return std::find(cells.begin(), cells.end(), cell) != cells.end();
}

// The cells that a chain's first query sees, oldest first.
struct Order {
  std::vector<int32_t> cells;
  std::vector<uint64_t> marks;
  size_t survivors = 0;  // leading cells that the sequence had before
  size_t unmoved = 0;    // leading cells that also keep their positions

  // New tokens fill the holes that removed ones leave, so the cells' own order is only a last
  // resort.
  Order(const Layer& layer, const Chain& chain, const std::vector<int32_t>& old_cells,
        const std::vector<uint64_t>& old_marks) {
    cells.reserve(chain.length()), marks.reserve(chain.length());
    size_t overwritten = 0, before_overwritten = 0;
    for (size_t i = 0; i < old_cells.size(); ++i) {
      if (!chain.first.sees(old_cells[i])) continue;
      if (mark_of(layer, old_cells[i]) == old_marks[i]) {
        unmoved += cells.size() == i;
        cells.push_back(old_cells[i]), marks.push_back(old_marks[i]);
      } else if (!overwritten++) {
        before_overwritten = cells.size();
      }
    }
    // The query itself has overwritten at most one. More mean that a state was restored.
    survivors = overwritten > 1 ? before_overwritten : cells.size();
    cells.resize(survivors), marks.resize(survivors);

    std::vector<char> is_placed(chain.first.cells);
    for (const int32_t cell : cells) is_placed[cell] = true;
    for (int32_t cell = 0; cell < chain.first.cells; ++cell) {
      if (!is_placed[cell] && chain.first.sees(cell)) push(layer, cell);
    }
  }

  void push(const Layer& layer, int32_t cell) {
    cells.push_back(cell), marks.push_back(mark_of(layer, cell));
  }
};

}  // namespace

sfi_cache Sequence::cache(const Layer& layer, const int32_t* length) const {
  static const int32_t kFirstPage = 0;
  const auto pages = [&](const Cells& x) {
    return is_contiguous ? x.pages(cells[0], 1, *length) : x.pages(0, x.count, 1);
  };
  return {pages(layer.k), layer.is_mla ? sfi_tensor{} : pages(layer.v),
          is_contiguous ? view(&kFirstPage, SFI_INT32, {1, 1})
                        : view(cells.data(), SFI_INT32, {1, *length}),
          view(length, SFI_INT32, {1})};
}

std::vector<Sequence*> Sequences::find(const Layer& layer, const std::vector<Chain>& chains) {
  const LayerId id = layer.id();
  while (sequences_.size() > kMostSequences) sequences_.pop_back();
  std::vector<Sequence*> found;
  for (const Chain& chain : chains) found.push_back(join(id, layer.stream, chain));
  if (std::count(found.begin(), found.end(), nullptr) == 0) return found;

  const uint64_t call = ++calls_;
  for (size_t i = 0; i < chains.size(); ++i) {
    if (!found[i]) found[i] = &lead(layer, chains[i], call);
  }
  sequences_.remove_if(
      [&](const Sequence& s) { return s.is_offshoot && s.leader == id && s.last_call != call; });
  for (Sequence& s : sequences_) {
    if (s.leader == id && s.last_call != call && ++s.idle_calls == kIdleCalls) s.sparse = {};
  }
  return found;
}

Sequence* Sequences::join(const LayerId& id, int64_t stream, const Chain& chain) {
  const MaskRow& row = chain.first;
  for (Sequence& s : sequences_) {
    if (s.stream == stream && s.mask_address == row.data && s.added == chain.added &&
        std::equal(s.mask.begin(), s.mask.end(), row.data, row.data + row.cells) &&
        s.served.insert(id).second) {
      return &s;
    }
  }
  return nullptr;
}

// The sequence that shares the most cells with the chain. Usually the chain adds one to it.
Sequence* Sequences::closest(const LayerId& id, const Chain& chain, uint64_t call) {
  for (Sequence& s : sequences_) {
    if (s.last_call != call && s.cells.size() + 1 == static_cast<size_t>(chain.first_count) &&
        !s.cells.empty() && chain.first.sees(s.cells.back()) && s.leader == id) {
      return &s;
    }
  }
  Sequence* best = nullptr;
  ptrdiff_t most = 0;
  for (Sequence& s : sequences_) {
    if (s.leader != id) continue;
    const ptrdiff_t shared = std::count_if(s.cells.begin(), s.cells.end(),
                                           [&](int32_t cell) { return chain.first.sees(cell); });
    if (shared > most) best = &s, most = shared;
  }
  return best;
}

Sequence& Sequences::lead(const Layer& layer, const Chain& chain, uint64_t call) {
  const LayerId id = layer.id();
  const Sequence none;
  Sequence* const old = closest(id, chain, call);
  const Sequence& before = old ? *old : none;
  Order order(layer, chain, before.cells, before.marks);
  // Drafts were rejected if the sequence has lost tokens of its last chain, but not the first one.
  const size_t lost = before.cells.size() - order.survivors;
  const bool was_rejected = before.was_short && order.unmoved == order.survivors &&
                            order.survivors > 0 && lost > 0 && lost <= before.added.size();
  // A recurrent model then takes that first token again, in the same cell.
  if (was_rejected && order.survivors == order.cells.size()) order.unmoved = --order.survivors;
  uses_drafts_ |= was_rejected;
  const bool is_continued =
      order.unmoved == order.survivors && order.survivors + 1 == order.cells.size();
  const bool is_short = chain.is_causal() && chain.size() <= SFI_MAX_QUERIES;
  // A few tokens may also be a part of a prompt, so they count as drafts only where some are known.
  const bool lost_few = lost <= SFI_MAX_QUERIES;
  const bool is_decoding = is_continued && is_short &&
                           (chain.size() == 1 || (uses_drafts_ && before.was_short && lost_few));

  // The first query has just written the newest cell, so a sequence that held that cell has ended.
  // Otherwise the old sequence may only share a prefix with this one, and lives on beside it.
  const auto has_ended = [&](const Sequence& s) {
    return s.leader == id && s.last_call != call && !order.cells.empty() &&
           contains(s.cells, order.cells.back());
  };
  const bool replaces = old && old->last_call != call && (lost_few || has_ended(*old));
  const bool is_offshoot = old && old->last_call == call && !is_continued;
  Sequence next = replaces ? std::move(*old) : Sequence();
  sequences_.remove_if([&](const Sequence& s) {
    return (replaces && &s == old) || (!is_continued && has_ended(s));
  });
  Sequence& s = sequences_.emplace_front(std::move(next));

  s.sparse.keep(static_cast<int32_t>(order.unmoved));
  if (!is_decoding) s.sparse.drop_selections();
  for (const int32_t cell : chain.added) order.push(layer, cell);
  s.cells = std::move(order.cells), s.marks = std::move(order.marks);
  const auto is_gap = [](int32_t cell, int32_t after) { return after != cell + 1; };
  s.is_contiguous = !s.cells.empty() &&
                    std::adjacent_find(s.cells.begin(), s.cells.end(), is_gap) == s.cells.end();
  s.leader = id, s.last_call = call, s.is_decoding = is_decoding, s.was_short = is_short;
  s.stream = layer.stream, s.idle_calls = 0, s.is_offshoot = is_offshoot;
  s.mask_address = chain.first.data, s.added = chain.added, s.served = {id};
  s.mask.assign(chain.first.data, chain.first.data + chain.first.cells);
  return s;
}

}  // namespace sfi::ggml
