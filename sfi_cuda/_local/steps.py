"""One forward pass over a local cache. It writes only past the rows' lengths, until it commits.

New tokens are [batch, heads, n, dim], and results are [batch, n, heads, dim].
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_cuda._core.dense import causal_attention
from sfi_cuda._core.gradients import without_gradient
from sfi_cuda._core.layer import AttentionOptions, CachedTokens, Layer, SavedSelection
from sfi_cuda._core.layout import HeadShape
from sfi_cuda._core.outliers import has_huge_channels
from sfi_cuda._core.plan import DecodePlan, DecodeTokens, Rows, StepPlan
from sfi_cuda._core.prefill import PrefillPlan, QueryWindow
from sfi_cuda._core.sparse import sparse_attention, sparse_positions
from sfi_cuda._local.layers import Layers, require_valid
from sfi_cuda._native import device as _device
from sfi_cuda.config import Config

_JUDGED_QUERIES = 16


class Sequences(NamedTuple):
    """A batch between two steps. A step computes the next one, and never writes into this."""

    mask: Tensor
    """The host's view: [batch, width], False at padding."""
    seq_lens: Tensor
    fast_left: Tensor
    window: QueryWindow


class Step:
    plan: StepPlan
    after: Sequences
    tokens = 1
    """The columns that it adds to the mask."""
    is_first = False
    """Whether it is a prefill of an empty cache."""

    def __init__(self, layers: Layers, before: Sequences) -> None:
        self.layers, self._before = layers, before

    def attend(
        self, number: int, q: Tensor, k: Tensor, v: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        """Adds the tokens to layer `number`, and returns their attention."""
        raise NotImplementedError

    def _layer_for(
        self,
        number: int,
        k: Tensor,
        v: Tensor | None,
        v_dim: int | None,
        is_too_wide: Callable[[], bool] | None = None,
    ) -> Layer:
        v_head_dim = None if v is None or v.shape[3] == k.shape[3] else v.shape[3]
        shape = HeadShape(k.shape[1], k.shape[3], k.dtype, v_dim, v_head_dim)
        return self.layers.for_tokens(
            number, shape, k.device, self._before.seq_lens, self.is_first, is_too_wide
        )


class Decode(Step):
    """At most one new token in each row. Nothing here reads a device."""

    plan: DecodePlan
    eager_reason: str | None = "it is a draft token, or is traced"
    """Why it was not replayed. None if it was."""

    def __init__(
        self,
        config: Config,
        layers: Layers,
        before: Sequences,
        mask: Tensor,
        live: Tensor,
        tokens: DecodeTokens | None,
    ) -> None:
        """`live` is `mask`'s new column."""
        super().__init__(layers, before)
        counts = live.int()
        seq_lens = before.seq_lens + counts
        rows = Rows(layers.table, seq_lens, counts, layers.slots)
        self.plan = DecodePlan(config, rows, mask.shape[1], before.fast_left, tokens)
        # A row that sits this step out is still in its prompt.
        window = QueryWindow(
            before.window.prompt_tokens.masked_fill(live, 0), before.window.queries
        )
        self.after = Sequences(mask, seq_lens, self.plan.fast_left, window)
        self._tracks_gradients = torch.is_grad_enabled()

    def frozen(self) -> Decode:
        """A step for a CUDA graph to capture. It is never committed."""
        twin = copy.copy(self)
        twin.plan = self.plan.frozen()
        return twin

    def attend(
        self, number: int, q: Tensor, k: Tensor, v: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        layer = self.layers.by_number.get(number)
        if layer is not None and layer.takes is k.dtype and not self._tracks_gradients:
            return self.plan.attend(layer, q, k, v, options)
        if layer is None or layer.dtype != k.dtype:
            layer = self._layer_for(number, k, v, options.v_dim)
        values = None if v is None else layer.fitted(v)
        out = self.plan.attend(
            layer, layer.fitted(q), layer.fitted(k), values, _for_kernels(options)
        )
        out = out[..., : layer.shape.out_dim].to(q.dtype).contiguous()
        if self._tracks_gradients:
            self.layers.note_gradient(k, v)
        return without_gradient(out, q, options.sink_logits, self.layers.history)


class Prefill(Step):
    """Any number of new tokens of a prompt. Its last queries may make the selection."""

    plan: PrefillPlan

    def __init__(
        self,
        config: Config,
        layers: Layers,
        before: Sequences,
        mask: Tensor,
        later: int = 0,
        selects: bool = True,
    ) -> None:
        """`later` tokens of the prompt follow. A chunk that another follows need not select."""
        super().__init__(layers, before)
        require_valid(before.seq_lens)
        self._real = real = mask[:, before.mask.shape[1] :]
        self.tokens, counts = real.shape[1], real.sum(1, dtype=torch.int32)
        self._cached: list[int] = before.seq_lens.tolist()
        self.is_first, self._is_padded = not any(self._cached), not real.all()
        self._seen: list[list[int]] = real.cumsum(1).tolist()
        self._sparse = [
            sparse_positions(config.prompt_budget, range(n, n + seen[-1]), n + seen[-1] + later)
            for n, seen in zip(self._cached, self._seen, strict=True)
        ]
        rows = Rows(layers.table, before.seq_lens + counts, counts, layers.slots)
        padding = real if self._is_padded else None
        self.plan = PrefillPlan(
            config, rows, mask.shape[1], before.fast_left, before.window, padding, selects
        )
        self.after = Sequences(mask, rows.seq_lens, self.plan.fast_left, self.plan.window)

    def fewest_queries(self, wanted: int) -> int:
        """How many of the last queries a layer must give that stores nothing and wants these."""
        count = max(wanted, self.plan.config.observed_queries)
        suffice = not torch.is_grad_enabled() and self._real[:, -count:].all()
        return count if suffice else self.tokens

    def attend(
        self, number: int, q: Tensor, k: Tensor, v: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        layer = self.store_and_select(number, q, k, v, options)
        values = k[..., : options.v_dim] if v is None else v
        if self.is_first and q.shape[2] == self.tokens:
            return self.attend_to_new(q, k, values, options).contiguous()
        with torch.no_grad():
            out = self._by_rows(q, k, values, options, layer)
        return without_gradient(out, q, options.sink_logits, self.layers.history)

    def attend_to_new(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """The attention of a first prefill, which needs no cache and keeps its gradient."""
        if any(self._sparse):
            with torch.no_grad():
                out = self._by_rows(q, k, v, options, None)
            return without_gradient(out, q, k, v, options.sink_logits)
        if self._is_padded:
            return self._by_rows(q, k, v, options, None)
        return causal_attention(q, k, v, self._seen[0], options).transpose(1, 2)

    def _by_rows(
        self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, layer: Layer | None
    ) -> Tensor:
        lengths = {
            (cached, seen[-1]) for cached, seen in zip(self._cached, self._seen, strict=True)
        }
        rows, options = [], options._replace(is_ragged=len(lengths) > 1)
        for b, seen in enumerate(self._seen):
            real = self._real[b].to(q.device) if seen[-1] < self.tokens else slice(None)
            keys, values = (x[b, None][:, :, real] for x in (k, v))
            pages, cached = self.layers.table[b], self._cached[b]
            earlier = None if layer is None else CachedTokens(layer, pages, cached, q.shape[2])
            if self._sparse[b]:
                if layer is not None:  # It holds the new tokens too.
                    keys, values = (x.to(q.dtype) for x in layer.read(pages, cached + seen[-1]))
                rows.append(self._sparsely(b, q[b, None], keys, values[..., : v.shape[3]], options))
            else:
                own = seen[-q.shape[2] :]
                rows.append(causal_attention(q[b, None], keys, values, own, options, earlier))
        return torch.cat([row.transpose(1, 2) for row in rows])

    def _sparsely(
        self, row: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        """`k` and `v` are all of the row's. Queries at padding give zeros."""
        budget, sparse = self.plan.config.prompt_budget, self._sparse[row]
        assert budget is not None
        if self._seen[row][-1] == self.tokens:
            return sparse_attention(q, k, v, sparse, budget, options)
        real = self._real[row, -q.shape[2] :].to(q.device)
        out = q.new_zeros(*q.shape[:3], v.shape[3])
        out[:, :, real] = sparse_attention(q[:, :, real], k, v, sparse, budget, options)
        return out

    def store_and_select(
        self, number: int, q: Tensor, k: Tensor, v: Tensor | None, options: AttentionOptions
    ) -> Layer:
        layer = self.store(
            number, k, v, options.v_dim, q[:, :, -_JUDGED_QUERIES:].detach() * options.scale
        )
        self.plan.select(layer, layer.fitted(q), _for_kernels(options))
        return layer

    def store(
        self,
        number: int,
        k: Tensor,
        v: Tensor | None,
        v_dim: int | None,
        scaled_q: Tensor | None = None,
    ) -> Layer:
        def is_too_wide() -> bool:
            # A row's first token is an attention sink, whose key is unlike all others. It counts
            # only if there is nothing else to judge by.
            later = self._real & (self._before.seq_lens[:, None] + self._real.cumsum(1) > 1)
            return has_huge_channels(k, later if later.any() else self._real, v_dim, scaled_q)

        layer = self._layer_for(number, k, v, v_dim, is_too_wide)
        self.plan.store(layer, layer.fitted(k), None if v is None else layer.fitted(v))
        if torch.is_grad_enabled():
            self.layers.note_gradient(k, v)
        return layer


class DraftSteps:
    """Steps that share one forward pass, such as a prompt and a draft to verify.

    Each draft token takes the step that it would take alone, and `crop` can take them back.
    """

    def __init__(self, layers: Layers, steps: list[Step]) -> None:
        self.layers, self.steps = layers, steps
        for step in steps:
            step.plan.keeps_workspace = False
        self.replaced: dict[Step, dict[int, SavedSelection]] = {
            step: {} for step in steps if isinstance(step, Decode) and _may_select(step.plan)
        }
        """The selections from before each step that may replace some, by layer."""

    def attend(
        self, number: int, q: Tensor, k: Tensor, v: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        outs, end = [], 0
        for step in self.steps:
            part = slice(end, end := end + step.tokens)
            if step in self.replaced and number in self.layers.by_number:
                self.replaced[step][number] = self.layers.by_number[number].save_selection()
            values = None if v is None else v[:, :, part]
            outs.append(step.attend(number, q[:, :, part], k[:, :, part], values, options))
        return torch.cat(outs, 1)


def steps_of(running: Step | DraftSteps) -> list[Step]:
    return running.steps if isinstance(running, DraftSteps) else [running]


def _may_select(plan: StepPlan) -> bool:
    """Reading a CUDA flag would synchronise, so there it assumes that a row is slow."""
    if plan.schedule is None:
        return False
    return _device.is_async_device(plan.schedule.slow) or bool(plan.schedule.slow.any())


def _for_kernels(options: AttentionOptions) -> AttentionOptions:
    scale, softcap, sink_logits, v_dim, _ = options
    return AttentionOptions(
        scale, softcap, None if sink_logits is None else sink_logits.detach(), v_dim
    )
