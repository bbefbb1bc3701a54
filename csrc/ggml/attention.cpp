#include "attention.h"

#include <algorithm>
#include <cmath>

#include "fallback.h"

namespace sfi::ggml {
namespace {

// The node's inputs. ggml lists a tensor's dimensions from the innermost on.
struct Inputs {
  const ggml_tensor &q, &k, &v;  // [dim, tokens, heads, streams]
  const ggml_tensor *mask, *sinks;
  float scale, max_bias, softcap;

  explicit Inputs(const ggml_tensor& node)
      : q(*node.src[0]), k(*node.src[1]), v(*node.src[2]), mask(node.src[3]), sinks(node.src[4]) {
    float numbers[3];
    std::memcpy(numbers, node.op_params, sizeof numbers);
    scale = numbers[0], max_bias = numbers[1], softcap = numbers[2];
  }

  int32_t dtype() const { return k.type == GGML_TYPE_BF16 ? SFI_BFLOAT16 : SFI_FLOAT16; }

  // Whether V is a view of K. This compares no addresses, which a node gets only later.
  bool is_mla() const {
    const auto base = [](const ggml_tensor& t) { return t.view_src ? t.view_src : &t; };
    return base(k) == base(v) && k.view_offs == v.view_offs && k.nb[1] == v.nb[1] &&
           k.nb[2] == v.nb[2] && k.nb[3] == v.nb[3] && k.ne[3] == v.ne[3] && v.ne[0] <= k.ne[0];
  }

  // Rounds a token's queries to the cache's dtype.
  void read_query(int64_t stream, int64_t token, uint16_t* to) const {
    const char* heads = static_cast<const char*>(q.data) + token * q.nb[1] + stream * q.nb[3];
    for (int64_t h = 0; h < q.ne[2]; ++h, to += q.ne[0]) {
      const auto* from = reinterpret_cast<const float*>(heads + h * q.nb[2]);
      dtype() == SFI_BFLOAT16 ? host().to_bf16(from, reinterpret_cast<ggml_bf16_t*>(to), q.ne[0])
                              : host().to_fp16(from, to, q.ne[0]);
    }
  }

  Layer layer(int64_t stream) const {
    const auto cells = [&](const ggml_tensor& t) {
      const char* data = static_cast<const char*>(t.data) + stream / (q.ne[3] / t.ne[3]) * t.nb[3];
      return Cells{reinterpret_cast<const uint16_t*>(data),
                   t.ne[1],
                   t.ne[2],
                   t.ne[0],
                   static_cast<int64_t>(t.nb[1] / 2),
                   static_cast<int64_t>(t.nb[2] / 2),
                   dtype()};
    };
    const auto first = static_cast<int64_t>(k.view_offs / std::max<size_t>(k.nb[3], 1));
    const sfi_tensor sink_logits = sinks ? view(sinks->data, SFI_FLOAT32, {q.ne[2]}) : sfi_tensor{};
    return {cells(k),    cells(v), q.name,         scale,   softcap,
            sink_logits, q.ne[2],  first + stream, is_mla()};
  }

  std::optional<std::vector<Chain>> chains(int64_t stream) const {
    const char* rows = static_cast<const char*>(mask->data) + stream % mask->ne[3] * mask->nb[3];
    return chains_of(rows, mask->nb[1], static_cast<int32_t>(q.ne[1]),
                     static_cast<int32_t>(k.ne[1]));
  }
};

// The node is [dim, heads, tokens, streams], in fp32.
void write_result(const uint16_t* from, int32_t dtype, int64_t stream, int64_t token,
                  ggml_tensor& node) {
  auto* to = reinterpret_cast<float*>(static_cast<char*>(node.data) + token * node.nb[2] +
                                      stream * node.nb[3]);
  const int64_t count = node.ne[0] * node.ne[1];
  dtype == SFI_BFLOAT16 ? host().from_bf16(reinterpret_cast<const ggml_bf16_t*>(from), to, count)
                        : host().from_fp16(from, to, count);
}

// Some of a chain's queries, or their results.
sfi_tensor rows_of(const std::vector<uint16_t>& rows, const Layer& layer, int64_t dim,
                   int64_t first, int64_t count) {
  return view(&rows[first * layer.q_heads * dim], layer.k.dtype, {1, count, layer.q_heads, dim});
}

}  // namespace

std::string why_unsupported(const ggml_tensor& node) {
  const Inputs in(node);
  const ggml_tensor &q = in.q, &k = in.k, &v = in.v;
  if ((k.type != GGML_TYPE_F16 && k.type != GGML_TYPE_BF16) || v.type != k.type) {
    return std::string("K is ") + host().type_name(k.type) + " and V is " +
           host().type_name(v.type) + ", but both must be f16, or both bf16";
  }
  if (k.ne[0] % 16 || v.ne[0] % 16 ||
      k.ne[0] > (in.is_mla() ? SFI_MAX_MLA_DIM : SFI_MAX_HEAD_DIM) || v.ne[0] > SFI_MAX_HEAD_DIM) {
    return "its heads have " + std::to_string(k.ne[0]) + " and " + std::to_string(v.ne[0]) +
           " channels, but the kernels take multiples of 16 up to 512";
  }
  if (!in.mask) return "it has no mask";
  if (in.max_bias != 0) return "it uses ALiBi";
  if (in.mask->ne[2] != 1) return "each head has a mask of its own";
  if (!std::isnormal(in.scale) ||
      !(in.softcap == 0 || (std::isnormal(in.softcap) && in.softcap > 0)))
    return "its scale or softcap is unusual";
  if (q.type != GGML_TYPE_F32 || node.type != GGML_TYPE_F32 || in.mask->type != GGML_TYPE_F16 ||
      q.nb[0] != 4 || k.nb[0] != 2 || v.nb[0] != 2 || in.mask->nb[0] != 2 || k.ne[2] != v.ne[2] ||
      k.ne[1] > SFI_MAX_TOKENS) {
    return "its tensors have an unusual layout";
  }
  return "";
}

bool Attention::compute(ggml_tensor& node) {
  const Inputs in(node);
  const int64_t streams = in.q.ne[3], heads = in.q.ne[2], dim = in.q.ne[0], v_dim = in.v.ne[0];
  const bool has_more = has_further_inputs(node);
  std::vector<std::vector<Chain>> chains;
  for (int64_t stream = 0; stream < streams; ++stream) {
    auto own = has_more ? std::nullopt : in.chains(stream);
    if (!own) {
      log_once(has_more ? "ggml computes attention that has further inputs, such as kv_rows"
                        : "ggml computes batches whose mask has biases, or is not that of at "
                          "most 64 causal sequences, such as a prompt in a sliding window");
      counts_.by_ggml += streams * in.q.ne[1];
      return false;
    }
    chains.push_back(std::move(*own));
  }

  for (int64_t stream = 0; stream < streams; ++stream) {
    const Layer layer = in.layer(stream);
    const std::vector<Sequence*> sequences = sequences_.find(layer, chains[stream]);
    for (size_t c = 0; c < sequences.size(); ++c) {
      const Chain& chain = chains[stream][c];
      q_.resize(chain.size() * heads * dim), out_.resize(chain.size() * heads * v_dim);
      kernels_.for_each(chain.size(), [&](int64_t i) {
        in.read_query(stream, chain.queries[i], &q_[i * heads * dim]);
      });
      attend(layer, chain, *sequences[c]);
      kernels_.for_each(chain.size(), [&](int64_t i) {
        write_result(&out_[i * heads * v_dim], in.dtype(), stream, chain.queries[i], node);
      });
    }
  }
  return true;
}

void Attention::attend(const Layer& layer, const Chain& chain, Sequence& sequence) {
  if (sequence.is_decoding && chain.first_count > settings_.dense_limit)
    return sparse_steps(layer, chain, sequence);
  if (chain.is_causal() && chain.size() <= SFI_MAX_QUERIES && chain.first_count > 0)
    return dense_steps(layer, chain, sequence);
  prefill(layer, chain, sequence);
}

void Attention::prefill(const Layer& layer, const Chain& chain, const Sequence& sequence) {
  const auto added = static_cast<int64_t>(chain.added.size());
  const auto gather = [&](const Cells& cells, std::vector<uint16_t>& to) {
    to.resize(added * cells.row());
    for (int64_t i = 0; i < added; ++i) cells.copy(chain.added[i], &to[i * cells.row()]);
    return view(to.data(), cells.dtype, {1, added, cells.heads, cells.dim});
  };
  auto p = sized<sfi_prefill_params>();
  p.q = rows_of(q_, layer, layer.k.dim, 0, chain.size());
  p.out = rows_of(out_, layer, layer.v.dim, 0, chain.size());
  p.k = gather(layer.k, k_), p.v = gather(layer.v, v_);
  p.seen = view(chain.seen.data(), SFI_INT32, {chain.size()});
  if (chain.first_count) p.cache = sequence.cache(layer, &chain.first_count);
  p.scale = layer.scale, p.softcap = layer.softcap, p.sink_logits = layer.sink_logits;
  kernels_.run(sfi_prefill_workspace, sfi_prefill, p);
  counts_.prefill += chain.size();
}

void Attention::dense_steps(const Layer& layer, const Chain& chain, const Sequence& sequence) {
  const int32_t length = chain.length();
  std::vector<float> lse(chain.size() * layer.q_heads);
  auto p = sized<sfi_decode_params>();
  p.q = rows_of(q_, layer, layer.k.dim, 0, chain.size());
  p.out = rows_of(out_, layer, layer.v.dim, 0, chain.size());
  p.lse = view(lse.data(), SFI_FLOAT32, {1, layer.q_heads, chain.size()});
  p.cache = sequence.cache(layer, &length);
  p.scale = layer.scale, p.softcap = layer.softcap, p.sink_logits = layer.sink_logits;
  kernels_.run(sfi_decode_workspace, sfi_decode, p);
  counts_.dense += chain.size();
}

void Attention::sparse_steps(const Layer& layer, const Chain& chain, Sequence& sequence) {
  SparseState& state = sequence.sparse;
  state.verify(kernels_, settings_, layer, sequence.cells, layer.id() == sequence.leader);
  for (int32_t i = 0; i < chain.size(); ++i) {
    const int32_t length = chain.first_count + i;
    const bool slow =
        state.step(kernels_, settings_, layer, sequence.cells, sequence.cache(layer, &length),
                   i ? 0 : chain.size() - 1, rows_of(q_, layer, layer.k.dim, i, 1),
                   rows_of(out_, layer, layer.v.dim, i, 1));
    ++(slow ? counts_.slow : counts_.fast);
  }
}

}  // namespace sfi::ggml
