// Follows each sequence through llama.cpp's cache, which changes without notice.
//
// The first layer that attends with a mask is a sequence's leader. It works out which cells hold
// the sequence's tokens, and in what order they came. The later layers with that mask take its
// word.
#pragma once

#include <list>
#include <set>

#include "mask.h"
#include "sparse.h"

namespace sfi::ggml {

struct Sequence {
  LayerId leader;
  std::vector<int32_t> cells;  // oldest first
  bool is_contiguous = false;
  // The chain's tokens are decode steps that continue the sequence, with nothing else changed.
  bool is_decoding = false;
  SparseState sparse;

  // The first `*length` tokens. Contiguous cells are one page, and otherwise each cell is a page.
  sfi_cache cache(const Layer&, const int32_t* length) const;

 private:
  friend class Sequences;
  // The start of each token's value in the leader. A context shift rotates keys, but not values.
  std::vector<uint64_t> marks;
  bool was_short = false;  // whether the last chain was short enough to be decode steps
  bool is_offshoot =
      false;  // It came from another chain of its batch, as each draft in a window does.
  uint64_t last_call = 0;
  int32_t idle_calls = 0;  // its leader's, since the last one

  // The leader's last chain, and the layers that have attended with it.
  int64_t stream = 0;
  const uint16_t* mask_address = nullptr;
  std::vector<uint16_t> mask;
  std::vector<int32_t> added;
  std::set<LayerId> served;
};

class Sequences {
 public:
  // One for each of a layer's chains in a stream. They stay valid until the next call.
  std::vector<Sequence*> find(const Layer&, const std::vector<Chain>&);

 private:
  Sequence* join(const LayerId&, int64_t stream, const Chain&);
  Sequence& lead(const Layer&, const Chain&, uint64_t call);
  Sequence* closest(const LayerId&, const Chain&, uint64_t call);

  std::list<Sequence> sequences_;  // the latest first
  uint64_t calls_ = 0;             // of all leaders
  bool uses_drafts_ = false;       // Some have been rejected.
};

}  // namespace sfi::ggml
