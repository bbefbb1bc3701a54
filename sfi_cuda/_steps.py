"""One forward pass: planned once, run by each layer, then committed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from sfi_cuda import _device, _prefill, ops
from sfi_cuda._cache import PAGE_SIZE, LayerCache, Selection
from sfi_cuda._controller import Controller
from sfi_cuda._overlap import Overlap
from sfi_cuda._schedule import Plan, dense_limit, plan_step


class Step(ABC):
    """Tensors of tokens are [batch, n, heads, head_dim]."""

    def __init__(self, controller: Controller, new: Tensor, boundary: Tensor | None) -> None:
        """`new` is [batch, n], False at padding. Without `boundary`, every row is at one."""
        self.controller = c = controller
        self.mask = torch.cat([c.mask, new], 1)
        self.counts = new.sum(1, dtype=torch.int32)
        self.seq_lens = c.seq_lens + self.counts
        self.table = c.table_for(self.mask.shape[1])
        self.plan: Plan | None = None
        self.selects = False
        limit = dense_limit(c.config)
        if limit is not None and self.mask.shape[1] > limit:
            boundary = torch.ones_like(new[:, 0]) if boundary is None else boundary
            self.plan = plan_step(c.config, self.seq_lens, c.fast_left, boundary)
            # Only the CPU can look without waiting; elsewhere the kernels skip the other rows.
            self.selects = _device.runs_ahead(new) or bool(self.plan.slow.any())
        self._layers: dict[int, LayerCache] = {}
        self._overlap = Overlap()

    @abstractmethod
    def attend(self, number: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        """Adds the tokens to layer `number`'s cache, and returns their attention."""

    def commit(self) -> None:
        self._overlap.join()
        c = self.controller
        c.layers, c.mask, c.seq_lens = self._layers, self.mask, self.seq_lens
        if self.plan is not None:
            c.fast_left = self.plan.fast_left
        if self.selects:
            c.selected_bytes = torch.stack(
                [
                    layer.selection.counts.sum(1) * layer.token_bytes
                    for layer in self._layers.values()
                    if layer.selection is not None
                ]
            ).sum(0)

    def abort(self) -> None:
        """Tokens past a row's length do no harm, but a half-replaced selection would."""
        self._overlap.join()
        if self.selects and self._layers:
            self.controller.drop_selection()

    def _append(self, number: int, k: Tensor, v: Tensor) -> LayerCache:
        layer = self.controller.layers.get(number) or LayerCache(k, self.controller.context)
        layer.reserve(self.mask.shape[1])
        cache = self._cache(layer)
        ops.append_tokens(k, v, *cache, counts=self.counts, key_norms=layer.norms)
        self._layers[number] = layer
        return layer

    def _cache(self, layer: LayerCache) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return layer.k, layer.v, self.table, self.seq_lens

    def _selection(self, layer: LayerCache) -> Selection:
        if layer.selection is None:
            with torch.inference_mode(False):
                layer.selection = Selection.empty(self.controller.config, layer.batch, layer.k)
        return layer.selection

    def _sparse(self, layer: LayerCache, q: Tensor, scale: float | None) -> Tensor:
        """The method's attention, and a new selection for the slow rows."""
        assert self.plan is not None
        config, slow, cache = self.controller.config, self.plan.slow, self._cache(layer)
        indices, counts, packed = self._selection(layer)
        lists = (None if packed else indices, self.plan.recent_start)
        if not self.selects:
            return ops.sparse_decode(q, *cache, *lists, scale, packed=packed)[0]

        shape = (layer.batch, layer.heads, self.table.shape[1] * PAGE_SIZE)
        scores = self._overlap.scores(shape, q)
        args = (q, *cache, *lists, slow, scores, config.sink, config.recent, scale)
        out, _ = ops.mixed_decode(*args, packed=packed, alpha=config.alpha)
        with self._overlap.aside():
            ops.select_tokens(
                scores, layer.norms, *cache[2:], config, rows=slow, out=indices, counts=counts
            )
            if packed:
                ops.pack_tokens(*cache, indices, rows=slow, out=packed)
        return out


class Decode(Step):
    """One new token in every row. Nothing here reads the device."""

    def spoil(self, rows: Tensor) -> None:
        """Gives rows a length that stays impossible: kernels report it, and return NaN."""
        self.seq_lens = self.seq_lens.masked_fill(rows, -(2**30))

    def attend(self, number: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        if q.requires_grad or k.requires_grad or v.requires_grad:
            out = self.attend(number, q.detach(), k.detach(), v.detach(), scale)
            return _without_gradient(out, q, k, v)
        layer = self._append(number, k, v)
        if self.plan is None:
            return ops.dense_decode(q, *self._cache(layer), scale)[0]
        return self._sparse(layer, q, scale)

    def commit(self) -> None:
        super().commit()
        c = self.controller
        token_bytes = norm_bytes = 0
        for layer in c.layers.values():
            layer.last_queries = None
            token_bytes += layer.heads * layer.token_bytes
            norm_bytes += layer.heads * layer.norms.element_size()
        lengths = self.seq_lens.long()
        full = lengths * token_bytes
        if self.plan is None:
            c.tally.add_dense(full)
            return
        slow, fast, start, _ = self.plan
        read = (lengths - start) * token_bytes + c.selected_bytes * fast
        candidates = lengths - (c.config.sink + c.config.recent)
        read += (candidates * norm_bytes + c.selected_bytes * c.config.pack) * slow
        c.tally.add(self.plan, read, full)


class Prefill(Step):
    """Any number of new tokens. Attention is dense, and the last queries make the selection."""

    def __init__(self, controller: Controller, new: Tensor) -> None:
        super().__init__(controller, new, None)
        self._new = new
        self._past: list[int] = controller.seq_lens.tolist()
        self._plain = not any(self._past) and bool(new.all())
        self._seen: list[list[int]] = (
            [] if self._plain else (controller.seq_lens[:, None] + new.cumsum(1)).tolist()
        )
        self._last_queries: dict[int, Tensor] = {}

    def attend(self, number: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        layer = self.store(number, k, v)
        out = self._dense(layer, q, k, v, scale)
        if self.controller.config.budget is not None:
            queries = self._last_queries[number] = self._observe(layer, q.detach())
            if self.selects:
                self._sparse(layer, queries, scale)
        return _without_gradient(out, q, k, v) if any(self._past) and out.requires_grad else out

    def store(self, number: int, k: Tensor, v: Tensor) -> LayerCache:
        k, v = (x.detach() for x in (k, v))
        if not self._plain:
            k, v = (_right_aligned(x, self._new) for x in (k, v))
        return self._append(number, k, v)

    def commit(self) -> None:
        super().commit()
        for number, layer in self._layers.items():
            layer.last_queries = self._last_queries.get(number)

    def _dense(
        self, layer: LayerCache, q: Tensor, k: Tensor, v: Tensor, scale: float | None
    ) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if self._plain:
            return _prefill.causal(q, k, v, scale).transpose(1, 2)
        rows = []
        for b, (past, seen) in enumerate(zip(self._past, self._seen, strict=True)):
            real = self._new[b]
            keys, values = layer.read(b, seen[-1]) if past else (k[b][:, real], v[b][:, real])
            rows.append(_prefill.staircase(q[b, None], keys[None], values[None], seen, scale))
        return torch.cat(rows).transpose(1, 2)

    def _observe(self, layer: LayerCache, q: Tensor) -> Tensor:
        """Each row's last real queries. They may reach back into the previous chunk."""
        config, real = self.controller.config, self._new
        if layer.last_queries is not None:
            earlier = layer.last_queries.shape[1]
            lengths = self.controller.seq_lens[:, None]
            real = torch.cat([torch.arange(earlier, 0, -1, device=q.device) <= lengths, real], 1)
            q = torch.cat([layer.last_queries, q], 1)
        return _right_aligned(q, real, min(config.prefill_queries, config.recent))


def _right_aligned(x: Tensor, real: Tensor, keep: int = 0) -> Tensor:
    """Moves each row's real tokens to its end, and returns the last `keep` places, or all."""
    order = real.argsort(dim=1, stable=True)[:, -keep:]
    return x[torch.arange(len(x), device=x.device)[:, None], order]


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            "sfi_cuda's KV cache keeps no gradients, so this pass cannot be differentiated: "
            "run the whole sequence in one pass, or unpatch the model"
        )


def _without_gradient(out: Tensor, *inputs: Tensor) -> Tensor:
    """Makes a backward pass fail, where it would otherwise be silently incomplete."""
    result: Tensor = _NoGradient.apply(out.detach(), *inputs)  # type: ignore[no-untyped-call]
    return result
