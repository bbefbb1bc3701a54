// ggml's FLASH_ATTN_EXT, on our kernels.
#pragma once

#include "sequence.h"

namespace sfi::ggml {

// Why the kernels cannot compute a node of this shape, or nothing if they can.
std::string why_unsupported(const ggml_tensor& node);

// Tokens, each counted once for every layer.
struct Counts {
  int64_t prefill = 0, dense = 0, slow = 0, fast = 0, by_ggml = 0;
};

// The attention of one llama.cpp context.
class Attention {
 public:
  explicit Attention(const Settings& settings) : settings_(settings) {}

  void set_threads(int threads) { kernels_.set_threads(threads); }
  const Counts& counts() const { return counts_; }

  // False, with nothing written, if the node's mask leaves it to ggml.
  bool compute(ggml_tensor& node);

 private:
  void attend(const Layer&, const Chain&, Sequence&);
  void prefill(const Layer&, const Chain&, const Sequence&);
  void dense_steps(const Layer&, const Chain&, const Sequence&);
  void sparse_steps(const Layer&, const Chain&, Sequence&);

  const Settings settings_;
  Kernels kernels_;
  Sequences sequences_;
  Counts counts_;
  std::vector<uint16_t> q_, out_;  // a chain's, in the cache's dtype
  std::vector<uint16_t> k_, v_;    // the tokens that it adds
};

}  // namespace sfi::ggml
