// In a unified cache, stock llama.cpp lists the cells that a batch can see, and ggml reads only
// those. It makes no such list for another back end, so this gathers those cells instead.
#include "fallback.h"

#include <cstring>
#include <vector>

#include "ggml-impl.h"
#include "mask.h"

namespace sfi::ggml {
namespace {

std::vector<int64_t> visible_cells(const ggml_tensor& mask, int64_t queries) {
  std::vector<char> is_seen(mask.ne[0]);
  for (int64_t query = 0; query < queries; ++query) {
    const auto* row = static_cast<const uint16_t*>(mask.data) + query * mask.nb[1] / 2;
    for (int64_t cell = 0; cell < mask.ne[0]; ++cell) is_seen[cell] |= row[cell] != kHidden;
  }
  std::vector<int64_t> cells;
  for (int64_t cell = 0; cell < mask.ne[0]; ++cell) {
    if (is_seen[cell]) cells.push_back(cell);
  }
  return cells;
}

// A contiguous copy of some cells of a tensor with 16-bit items. They are its dimension `Dim`.
template <int Dim>
struct Gathered {
  ggml_tensor tensor;
  std::vector<uint16_t> items;

  Gathered(const ggml_tensor& whole, const std::vector<int64_t>& cells) : tensor(whole) {
    const int64_t run = Dim ? whole.ne[0] : 1, outer = whole.ne[Dim + 1];
    items.resize(outer * cells.size() * run);
    uint16_t* to = items.data();
    for (int64_t i = 0; i < outer; ++i) {
      const char* from = static_cast<const char*>(whole.data) + i * whole.nb[Dim + 1];
      for (const int64_t cell : cells)
        std::memcpy(to, from + cell * whole.nb[Dim], 2 * run), to += run;
    }
    tensor.data = items.data(), tensor.view_src = nullptr, tensor.view_offs = 0;
    tensor.ne[Dim] = static_cast<int64_t>(cells.size());
    for (int d = 1; d < GGML_MAX_DIMS; ++d) tensor.nb[d] = tensor.nb[d - 1] * tensor.ne[d - 1];
  }
};

}  // namespace

ggml_status compute_by_ggml(ggml_backend_t cpu, const ggml_cgraph& graph, int number) {
  ggml_tensor node = *graph.nodes[number];
  ggml_tensor* nodes[] = {&node};
  ggml_cgraph alone = graph;
  alone.nodes = nodes, alone.n_nodes = 1;

  const ggml_tensor &q = *node.src[0], &mask = *node.src[3];
  const bool is_unified = q.ne[3] == 1 && !has_further_inputs(node);
  const auto cells = is_unified ? visible_cells(mask, q.ne[1]) : std::vector<int64_t>();
  if (cells.empty() || 4 * static_cast<int64_t>(cells.size()) > 3 * mask.ne[0])
    return cpu->iface.graph_compute(cpu, &alone);
  Gathered<1> k(*node.src[1], cells), v(*node.src[2], cells);
  Gathered<0> own_mask(mask, cells);
  node.src[1] = &k.tensor, node.src[2] = &v.tensor, node.src[3] = &own_mask.tensor;
  return cpu->iface.graph_compute(cpu, &alone);
}

}  // namespace sfi::ggml
