// sfi_layer_step: the method's sequence for one layer, which every host runs.
#include "api/entry.h"
#include "api/layer.h"

namespace sfi {
namespace {

// The step's ops, wired to each other. What they hand on lies at the start of the workspace, unless
// the caller asked for it. They take turns with the rest.
class Sequence {
 public:
  Sequence(const Backend& backend, const LayerStep& step, Arena arena)
      : backend_(backend),
        s_(step),
        c_(step.settings),
        layer_(step.buffers),
        scouts_(s_.attends && s_.is_scheduled() && c_.scouted),
        estimates_(scouts_ && c_.estimate_unread),
        scores_rows_(present(s_.q) && (s_.refreshes || present(s_.scores))) {
    const int64_t batch = s_.rows.seq_lens.shape[0], heads = layer_.k.shape[2];
    const int64_t q_len = s_.q.shape[1], q_heads = s_.q.shape[2];
    const auto provide = [&](const sfi_tensor& given, bool is_needed, int32_t dtype,
                             std::initializer_list<int64_t> shape) {
      if (present(given) || !is_needed) return given;
      sfi_tensor t = dense_view(nullptr, dtype, shape);
      t.data = arena.take<char>(t.shape[0] * byte_stride(t, 0));
      return t;
    };
    // A refresh that does not attend throws `out` away, so for MLA it asks for the fewest channels.
    const int64_t v_dim = present(layer_.v) ? layer_.v.shape[3] : 16;
    out_ = provide(s_.out, present(s_.q), s_.q.dtype, {batch, q_len, q_heads, v_dim});
    lse_ = provide(s_.lse, present(s_.q), SFI_FLOAT32, {batch, q_heads, q_len});
    picks_ = provide(s_.picks, scouts_, SFI_INT32, {batch, heads, scouts_ ? picks_length(c_) : 0});
    if (s_.refreshes && present(s_.rows.scratch_starts)) {
      const int64_t shared = s_.rows.scratch_tokens, longest = capacity(s_.cache());
      scores_ = dense_view(arena.take<float>(heads * shared + longest), SFI_FLOAT32,
                           {batch, heads, longest});
      scores_.stride[0] = 0, scores_.stride[1] = shared;
    } else {
      scores_ = provide(s_.scores, s_.refreshes, SFI_FLOAT32, {batch, heads, capacity(s_.cache())});
    }
    if (estimates_) {
      const int64_t groups = round_up(ceil_div(capacity(s_.cache()), kGroup), kGroupPadding);
      group_logits_ =
          provide({}, true, SFI_FLOAT32, {batch * heads, ceil_div(q_heads / heads, 4), groups, 4});
      unread_logits_ = provide({}, true, SFI_FLOAT32, {batch, q_heads});
      unread_values_ = provide({}, true, SFI_FLOAT32, {batch, q_heads, out_.shape[3]});
    }
    if (present(layer_.exact_keys) && present(s_.q))
      corrections_ =
          provide({}, true, SFI_FLOAT32, {batch, heads, q_heads / heads * q_len, kExactTokens});
    own_bytes_ = arena.bytes();
    backend_.context.workspace = arena.take<char>(0);
  }

  size_t workspace_bytes() const { return own_bytes_ + backend_.workspace_bytes(ops(true, true)); }

  void run() const {
    const bool any_slow = s_.is_scheduled() && backend_.may_have_any(s_.rows.slow);
    const bool any_fast = s_.is_scheduled() && backend_.may_have_any(s_.rows.fast);
    backend_.run(ops(any_slow, any_fast));
  }

 private:
  StepOps ops(bool any_slow, bool any_fast) const {
    StepOps ops;
    if (s_.stores) ops.append = append();
    if (s_.stores && present(layer_.sketch)) ops.sketch = sketch();
    if (scouts_ && (any_fast || present(s_.picks))) ops.scout = scout();
    if (estimates_ && any_fast) ops.estimate = estimate();
    if (s_.attends || (scores_rows_ && any_slow)) ops.decode = decode(scores_rows_ && any_slow);
    if (present(layer_.exact_keys) && (s_.stores || ops.decode))
      ops.exact = exact(ops.decode.has_value());
    if (s_.refreshes && any_slow) ops.select = select();
    if (ops.select && c_.pack) ops.pack = pack();
    if (ops.select && present(layer_.value_fit)) ops.fit = fit();
    ops.returns_scores = present(s_.scores);
    return ops;
  }

  template <class Params>
  Args<Params> in_step() const {
    return {{},
            {s_.rows.slots, s_.rows.counts, s_.rows.fast, s_.rows.counters, !scouts_,
             s_.rows.scratch_starts, s_.rows.scratch_tokens, group_logits_, unread_logits_,
             unread_values_, corrections_}};
  }

  Args<sfi_append_params> append() const {
    auto p = in_step<sfi_append_params>();
    p.k = s_.k, p.v = s_.v, p.counts = s_.rows.counts;
    p.cache = s_.cache(), p.scales = layer_.scales, p.key_norms = layer_.key_norms;
    return p;
  }

  Args<sfi_sketch_params> sketch() const {
    auto p = in_step<sfi_sketch_params>();
    p.cache = s_.cache(), p.scales = layer_.scales, p.sketch = s_.sketch();
    p.last = static_cast<int32_t>(s_.k.shape[1]), p.recent = c_.recent;
    return p;
  }

  Args<sfi_scout_params> scout() const {
    auto p = in_step<sfi_scout_params>();
    p.q = s_.q, p.scale = s_.scale, p.sink_logits = s_.sink_logits;
    p.cache = s_.cache(), p.scales = layer_.scales, p.sketch = s_.sketch();
    p.recent_start = s_.rows.recent_start, p.rows = s_.rows.fast;
    p.selected = layer_.selection, p.keep_selected = !c_.pack, p.indices = picks_;
    return p;
  }

  Args<EstimateParams> estimate() const {
    auto p = in_step<EstimateParams>();
    p.q = s_.q, p.scale = s_.scale, p.softcap = s_.softcap;
    p.cache = s_.cache(), p.recent_start = s_.rows.recent_start;
    p.value_fit = layer_.value_fit, p.picks = picks_;
    if (c_.pack) p.selection = layer_.selection;
    return p;
  }

  Args<ExactParams> exact(bool corrects) const {
    auto p = in_step<ExactParams>();
    p.k = s_.k, p.q = corrects ? s_.q : sfi_tensor{};
    p.cache = s_.cache(), p.scales = layer_.scales, p.exact_keys = layer_.exact_keys;
    p.slow = s_.rows.slow, p.recent_start = s_.rows.recent_start;
    if (!s_.attends) p.step.counters = {};
    return p;
  }

  Args<sfi_decode_params> decode(bool scores) const {
    auto p = in_step<sfi_decode_params>();
    p.q = s_.q, p.scale = s_.scale, p.softcap = s_.softcap, p.sink_logits = s_.sink_logits;
    p.cache = s_.cache(), p.scales = layer_.scales, p.out = out_, p.lse = lse_;
    p.slow = s_.rows.slow, p.recent_start = s_.rows.recent_start;
    if (scores) p.scores = scores_, p.sink = c_.sink, p.recent = c_.recent, p.alpha = c_.alpha;
    if (!s_.attends) p.step.counters = {};  // Only the pass that attends counts its rows.
    if (!s_.attends || !s_.is_scheduled()) return p;
    if (scouts_ || !c_.pack) p.indices = scouts_ ? picks_ : layer_.selection;
    if (c_.pack) {
      p.k_packed = layer_.k_packed, p.v_packed = layer_.v_packed;
      p.packed_lens = layer_.selection_lens, p.packed_scales = layer_.packed_scales;
    }
    return p;
  }

  Args<sfi_select_params> select() const {
    auto p = in_step<sfi_select_params>();
    p.scores = scores_, p.key_norms = layer_.key_norms;
    p.block_table = s_.rows.block_table, p.seq_lens = s_.rows.seq_lens, p.rows = s_.rows.slow;
    p.indices = layer_.selection, p.counts = layer_.selection_lens;
    p.sink = c_.sink, p.recent = c_.recent, p.budget = selected(c_);
    p.block_size = c_.block_size, p.radius = c_.radius, p.gamma = c_.gamma, p.beta = c_.beta;
    p.power = c_.power, p.eta = c_.eta, p.lambda_clip = c_.lambda_clip;
    p.alpha_soft = c_.alpha_soft, p.alpha_cross = c_.alpha_cross;
    p.temperature = c_.temperature, p.eps = c_.eps;
    return p;
  }

  Args<sfi_pack_params> pack() const {
    auto p = in_step<sfi_pack_params>();
    p.cache = s_.cache(), p.scales = layer_.scales, p.indices = layer_.selection,
    p.rows = s_.rows.slow;
    p.k_packed = layer_.k_packed, p.v_packed = layer_.v_packed;
    p.packed_lens = layer_.selection_lens, p.packed_scales = layer_.packed_scales;
    return p;
  }

  Args<FitParams> fit() const {
    auto p = in_step<FitParams>();
    p.cache = s_.cache(), p.scales = layer_.scales, p.rows = s_.rows.slow,
    p.value_fit = layer_.value_fit;
    p.sink = c_.sink, p.recent = c_.recent;
    return p;
  }

  Backend backend_;
  const LayerStep& s_;
  const sfi_config& c_;
  const sfi_layer& layer_;
  const bool scouts_, estimates_, scores_rows_;
  sfi_tensor out_, lse_, picks_, scores_;
  sfi_tensor group_logits_{}, unread_logits_{}, unread_values_{}, corrections_{};
  size_t own_bytes_;
};

}  // namespace
}  // namespace sfi

sfi_status sfi_layer_step_workspace(const sfi_context* context, const sfi_layer_step_params* params,
                                    size_t* bytes) {
  using namespace sfi;
  return guarded([&] {
    require(bytes != nullptr, "bytes is NULL");
    *bytes = Sequence(Backend(context), validated(params), Arena()).workspace_bytes();
  });
}

sfi_status sfi_layer_step(const sfi_context* context, const sfi_layer_step_params* params) {
  using namespace sfi;
  return guarded([&] {
    const Backend backend(context);
    const LayerStep step = validated(params);
    const Sequence sequence(backend, step, Arena(backend.context));
    const size_t bytes = sequence.workspace_bytes();
    backend.require_workspace(bytes);
    require_no_aliasing(
        step, dense_view(backend.context.workspace, SFI_BOOL, {static_cast<int64_t>(bytes)}));
    backend.check(step);
    sequence.run();
  });
}
