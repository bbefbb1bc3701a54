#include "sparse.h"

#include <algorithm>
#include <memory>
#include <numeric>

namespace sfi::ggml {
namespace {

int32_t ceil_div(int32_t a, int32_t b) { return (a + b - 1) / b; }

// The buffers of one slot. The cache is llama.cpp's, and the sketch grows with the sequence.
sfi_layer lay_out(const sfi_config& config, const Layer& layer, std::vector<char>& memory) {
  auto shape = sized<sfi_layer_shape>();
  shape.dtype = layer.k.dtype, shape.mla = layer.is_mla;
  shape.kv_heads = static_cast<int32_t>(layer.k.heads);
  shape.head_dim = static_cast<int32_t>(layer.k.dim);
  shape.v_head_dim = shape.mla ? 0 : static_cast<int32_t>(layer.v.dim);
  shape.page_size = SFI_SKETCH_TOKENS, shape.slots = 1;
  auto buffers = sized<sfi_layer>();
  size_t bytes;
  check(sfi_layer_layout(&config, &shape, nullptr, &buffers, &bytes));
  constexpr size_t kLine = 64;
  memory.resize(bytes + kLine);
  void* start = memory.data();
  size_t room = memory.size();
  check(sfi_layer_layout(&config, &shape, std::align(kLine, bytes, start, room), &buffers, &bytes));
  return buffers;
}

}  // namespace

int32_t KeyCopies::unchanged(Kernels& kernels, const Cells& keys,
                             const std::vector<int32_t>& cells) const {
  constexpr int32_t kPiece = 32, kAhead = 4;
  const int32_t rows = ceil_div(tokens_, stride_);
  std::vector<int32_t> firsts(ceil_div(rows, kPiece), rows);
  kernels.for_each(static_cast<int64_t>(firsts.size()), [&](int64_t piece) {
    const auto begin = static_cast<int32_t>(piece * kPiece);
    for (int32_t row = begin; row < std::min(begin + kPiece, rows); ++row) {
      if (stride_ > 1 && row + kAhead < rows) keys.prefetch(cells[(row + kAhead) * stride_]);
      if (!keys.holds(cells[row * stride_], &rows_[row * keys.row()]))
        firsts[piece] = std::min(firsts[piece], row);
    }
  });
  const int32_t first = rows ? *std::min_element(firsts.begin(), firsts.end()) : 0;
  if (first == rows && (last_.empty() || keys.holds(cells[tokens_ - 1], last_.data())))
    return tokens_;
  return std::min(std::max((first - 1) * stride_ + 1, 0), tokens_ - 1);
}

void KeyCopies::keep(int32_t tokens) {
  if (tokens < tokens_) tokens_ = tokens, last_.clear();
}

void KeyCopies::extend(const Cells& keys, const std::vector<int32_t>& cells, int32_t tokens) {
  const int32_t rows = ceil_div(tokens, stride_);
  rows_.resize(rows * keys.row()), last_.resize(keys.row());
  for (int32_t row = ceil_div(tokens_, stride_); row < rows; ++row)
    keys.copy(cells[row * stride_], &rows_[row * keys.row()]);
  keys.copy(cells[tokens - 1], last_.data());
  tokens_ = tokens;
}

void SparseState::keep(int32_t tokens) {
  for (auto& [id, own] : layers_) {
    own.keys.keep(tokens);
    if (tokens < own.selected_at) own.fast_left = 0;
  }
}

void SparseState::drop_selections() {
  for (auto& [id, own] : layers_) own.fast_left = 0;
}

void SparseState::verify(Kernels& kernels, const Settings& settings, const Layer& layer,
                         const std::vector<int32_t>& cells, bool is_leader) {
  auto found = layers_.find(layer.id());
  if (found == layers_.end()) {
    OfLayer own{KeyCopies(is_leader ? 1 : SFI_SKETCH_TOKENS), {}, {}, {}};
    own.buffers = lay_out(settings.config, layer, own.memory);
    found = layers_.emplace(layer.id(), std::move(own)).first;
  }
  const KeyCopies& keys = found->second.keys;
  const int32_t unchanged = keys.unchanged(kernels, layer.k, cells);
  if (unchanged < keys.tokens()) keep(unchanged);
}

bool SparseState::step(Kernels& kernels, const Settings& settings, const Layer& layer,
                       const std::vector<int32_t>& cells, const sfi_cache& cache, int32_t drafts,
                       const sfi_tensor& q, const sfi_tensor& out) {
  OfLayer& own = layers_.at(layer.id());
  const sfi_config& config = settings.config;
  const int32_t length = *static_cast<const int32_t*>(cache.seq_lens.data);
  const bool slow = own.fast_left <= drafts, fast = !slow;
  const int32_t recent_start = slow ? 0 : length - config.recent;
  if (slow) own.fast_left = 0;  // in case the step fails

  auto plan = sized<sfi_plan>();
  plan.block_table = cache.block_table, plan.seq_lens = cache.seq_lens;
  plan.slow = view(&slow, SFI_BOOL, {1}), plan.fast = view(&fast, SFI_BOOL, {1});
  plan.recent_start = view(&recent_start, SFI_INT32, {1});
  sfi_layer buffers = own.buffers;
  buffers.k = cache.k, buffers.v = cache.v;

  std::vector<int32_t> records(ceil_div(length, SFI_SKETCH_TOKENS));
  if (config.scouted) {
    std::iota(records.begin(), records.end(), 0);
    buffers.sketch.shape[0] = static_cast<int64_t>(records.size());
    own.sketch.resize(buffers.sketch.shape[0] * buffers.sketch.stride[0]);
    buffers.sketch.data = own.sketch.data();
    plan.sketch_table = view(records.data(), SFI_INT32, {1, buffers.sketch.shape[0]});
    auto sketch = sized<sfi_sketch_params>();
    sketch.cache = cache, sketch.sketch = {buffers.sketch, plan.sketch_table};
    sketch.last = length - own.keys.tokens(), sketch.recent = config.recent;
    kernels.run(sfi_sketch_keys, sketch);
  }
  own.keys.extend(layer.k, cells, length);

  // Only a slow step reads the norms. It makes them anew, so they cannot go stale.
  const int64_t pages = cache.k.shape[0], page_size = cache.k.shape[1], heads = layer.k.heads;
  const std::unique_ptr<float[]> norms(new float[slow ? pages * page_size * heads : 1]);
  buffers.key_norms = {norms.get(), SFI_FLOAT32, 3, {pages, page_size, heads}, {}};
  if (slow) {
    buffers.key_norms.stride[0] = page_size, buffers.key_norms.stride[1] = 1;
    buffers.key_norms.stride[2] = pages * page_size;
    auto p = sized<sfi_key_norms_params>();
    p.cache = cache, p.key_norms = buffers.key_norms, p.last = length;
    kernels.run(sfi_key_norms, p);
  }

  auto p = sized<sfi_layer_step_params>();
  p.config = &config, p.plan = &plan, p.layer = &buffers;
  p.phases = slow ? SFI_ATTEND | SFI_REFRESH : SFI_ATTEND;
  p.q = q, p.out = out, p.scale = layer.scale, p.softcap = layer.softcap;
  p.sink_logits = layer.sink_logits;
  kernels.run(sfi_layer_step_workspace, sfi_layer_step, p);
  if (slow) own.selected_at = length;
  own.fast_left = slow ? settings.max_fast_steps : own.fast_left - 1;
  return slow;
}

}  // namespace sfi::ggml
