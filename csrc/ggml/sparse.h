// A sequence's sketches and selections, and the slow and fast steps that use them.
#pragma once

#include <map>

#include "kernels.h"
#include "settings.h"

namespace sfi::ggml {

// Copies of a sequence's keys in one layer: of every `stride`th token, and of the last. They show
// whether the cache still holds the keys that a sketch was made from.
class KeyCopies {
 public:
  explicit KeyCopies(int32_t stride) : stride_(stride) {}

  // How many of the first tokens show no change.
  int32_t unchanged(Kernels&, const Cells& keys, const std::vector<int32_t>& cells) const;
  int32_t tokens() const { return tokens_; }
  void keep(int32_t tokens);
  void extend(const Cells& keys, const std::vector<int32_t>& cells, int32_t tokens);

 private:
  int32_t stride_, tokens_ = 0;
  std::vector<uint16_t> rows_, last_;
};

class SparseState {
 public:
  // Forgets all that depends on later tokens than the first so many.
  void keep(int32_t tokens);
  // Makes each layer's next step slow.
  void drop_selections();

  // Comes before a layer's steps, and forgets what the cache no longer holds. The leader compares
  // every key, which catches any other token or position. The others compare a sample, which
  // catches the same tokens under another adapter, or after another prefix.
  void verify(Kernels&, const Settings&, const Layer&, const std::vector<int32_t>& cells,
              bool is_leader);

  // Attends for the last token of `cache`, and returns whether the step was slow. `drafts` counts
  // the tokens that follow and may be rejected. If one of them would have to select, this one does.
  bool step(Kernels&, const Settings&, const Layer&, const std::vector<int32_t>& cells,
            const sfi_cache& cache, int32_t drafts, const sfi_tensor& q, const sfi_tensor& out);

 private:
  struct OfLayer {
    KeyCopies keys;
    sfi_layer buffers;
    std::vector<char> memory;  // of the selection
    std::vector<int32_t> sketch;
    int32_t selected_at = 0, fast_left = 0;
  };
  std::map<LayerId, OfLayer> layers_;
};

}  // namespace sfi::ggml
