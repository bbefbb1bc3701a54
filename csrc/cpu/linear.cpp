#include "cpu/linear.h"

#include "common/tensor.h"
#include "cpu/isa.h"
#include "cpu/threads.h"

namespace sfi::cpu {
namespace {

int64_t item_bytes(const Linear& layer) { return layer.dtype == SFI_FLOAT32 ? 4 : 2; }

int64_t weight_bytes(const Linear& layer) {
  return layer.out_features * layer.in_features *
         (layer.weights == WeightFormat::kLikeInput ? item_bytes(layer) : 1);
}

const LinearKernels& kernels_for(const Linear& layer) {
  return layer.weights == WeightFormat::kInt8Dynamic ? *isa().integer : isa().kernels->linear;
}

void stream_weights(const sfi_context& context, const Linear* layers, size_t count) {
  const LinearKernels& simd = kernels_for(*layers);
  const Scratch operands(layers->rows * round_up(layers->in_features, kOperandChannels));
  simd.operands(*layers, operands.of());
  int64_t outputs = 0, bytes = 0;
  for (size_t i = 0; i < count; ++i)
    outputs += layers[i].out_features, bytes += weight_bytes(layers[i]);

  // Each task starts new streams from memory, so there are few. A large layer has several for each
  // thread, so that a thread that is held up does not hold up the rest.
  constexpr int64_t kTaskBytes = 1 << 20;
  const int64_t threads = thread_count(context);
  const int64_t tasks = threads * std::max<int64_t>(bytes / kTaskBytes / threads, 1);
  for_each(context, tasks, bytes, [&](int64_t task, int32_t) {
    int64_t begin = outputs * task / tasks, end = outputs * (task + 1) / tasks;
    for (const Linear* layer = layers; end > 0; ++layer) {
      const int64_t own = layer->out_features;
      if (begin < own)
        simd.stream(*layer, operands.of(), std::max<int64_t>(begin, 0), std::min(end, own));
      begin -= own, end -= own;
    }
  });
}

// Takes the rows a slab at a time, so that their packed copy stays small.
void multiply_panels(const sfi_context& context, const Linear& layer) {
  const LinearKernels& simd = kernels_for(layer);
  const int64_t threads = thread_count(context),
                channels = round_up(layer.in_features, kOperandChannels);
  const int64_t slabs = ceil_div(layer.rows, kGemmRows);
  const int64_t slab_rows = round_up(ceil_div(layer.rows, slabs), kWidestPanel);
  const Scratch panels(slab_rows * channels), scratch(kGemmScratch, threads);
  const int64_t blocks = ceil_div(layer.out_features, kGemmOutputs);
  const int64_t tasks = std::min(blocks, threads * (slab_rows > 2 * kWidestPanel ? 8 : 2));

  for (int64_t first = 0; first < layer.rows; first += slab_rows) {
    Linear slab = layer;
    slab.rows = static_cast<int32_t>(std::min(layer.rows - first, slab_rows));
    slab.x += first * layer.in_features * item_bytes(layer);
    slab.out += first * layer.out_features * item_bytes(layer);
    for_each(context, ceil_div(slab.rows, kWidestPanel), slab.rows * channels,
             [&](int64_t panel, int32_t) {
               const auto begin = static_cast<int32_t>(panel * kWidestPanel);
               simd.pack(slab, begin, std::min(begin + kWidestPanel, slab.rows), panels.of());
             });
    for_each(context, tasks, weight_bytes(layer), [&](int64_t task, int32_t thread) {
      const int64_t begin = blocks * task / tasks * kGemmOutputs;
      const int64_t end = std::min(blocks * (task + 1) / tasks * kGemmOutputs, layer.out_features);
      simd.gemm(slab, panels.of(), begin, end, scratch.of(thread));
    });
  }
}

}  // namespace

void linear(const sfi_context& context, const Linear* layers, size_t count) {
  if (layers->rows <= kStreamedRows) return stream_weights(context, layers, count);
  for (size_t i = 0; i < count; ++i) multiply_panels(context, layers[i]);
}

}  // namespace sfi::cpu
