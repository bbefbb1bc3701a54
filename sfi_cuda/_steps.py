"""One forward pass: planned once, run by each layer, then committed."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sfi_cuda import _device, ops
from sfi_cuda._cache import PAGE_SIZE, LayerCache
from sfi_cuda._controller import Controller, State
from sfi_cuda._gradients import without_gradient
from sfi_cuda._overlap import Overlap
from sfi_cuda._schedule import Plan, dense_limit, plan_step

_ANCHORS = 32  # keys that the scout reads exactly


class Options(NamedTuple):
    """What a layer declares about its attention."""

    scale: float | None = None
    softcap: float | None = None
    sink_logits: Tensor | None = None
    v_dim: int | None = None
    """For MLA, where there is no `v`."""


class _Rows(NamedTuple):
    """What the layers on one device need of a step."""

    table: Tensor
    seq_lens: Tensor
    counts: Tensor
    plan: Plan | None
    overlap: Overlap


class Step:
    """Tensors of tokens are [batch, n, heads, head_dim]. A step that is not committed leaves the
    sequences as they were: what it has appended lies past their lengths."""

    prefills = False

    def __init__(
        self,
        controller: Controller,
        before: State,
        mask: Tensor,
        new: Tensor,
        boundary: Tensor | None,
    ) -> None:
        """`new` is the new columns of `mask`. Without `boundary`, every long row is slow."""
        self.controller, self.before, self.tokens = controller, before, new.shape[1]
        self.counts = new.sum(1, dtype=torch.int32)
        self.after = before._replace(mask=mask, seq_lens=before.seq_lens + self.counts)
        self.width = controller.capacity or mask.shape[1]
        self.table = controller.table_for(self.width)
        self.plan: Plan | None = None
        self.selects = self._sketches = self._scouts = False
        config = controller.config
        limit = dense_limit(config)
        if limit is not None and self.width > limit:
            live = self.counts > 0
            self.plan = plan_step(config, self.after.seq_lens, before.fast_left, boundary, live)
            self.after = self.after._replace(fast_left=self.plan.fast_left)
            # A step that cannot look leaves it to the kernels to skip the other rows.
            blind = _device.runs_ahead(new) or torch.compiler.is_compiling()
            self.selects = blind or bool(self.plan.slow.any())
            if config.scouted:
                self._scouts = not self.prefills and (blind or bool(self.plan.fast.any()))
                self._sketches = self.prefills or blind or bool(self._newly_sketched().any())
        self.layers: dict[int, LayerCache] = {}
        self._rows: dict[torch.device, _Rows] = {}

    def attend(
        self, number: int, q: Tensor, k: Tensor, v: Tensor | None, options: Options
    ) -> Tensor:
        """Adds the tokens to layer `number`'s cache, and returns their attention."""
        raise NotImplementedError

    def join(self) -> None:
        for rows in self._rows.values():
            rows.overlap.join()

    def commit(self) -> None:
        self.join()
        selected = self._selected_bytes() if self.selects else self.controller.state.selected_bytes
        self.after = self.after._replace(selected_bytes=selected)
        if not self.controller.layers:
            self.controller.layers = self.layers
        self.controller.advance(self.after, self.tokens)

    def abort(self) -> None:
        """A half-replaced selection must not serve a step that is tried again."""
        self.join()
        if self.selects and self.layers:
            self.controller.drop_selection()

    def _selected_bytes(self) -> Tensor:
        by_size: dict[int, list[Tensor]] = {}
        for layer in self.layers.values():
            counts = layer.select_with(self.controller.config).counts
            by_size.setdefault(layer.token_bytes, []).append(counts.to(self.counts.device))
        return torch.stack([torch.cat(x, 1).sum(1) * size for size, x in by_size.items()]).sum(0)

    def _on(self, device: torch.device) -> _Rows:
        if device not in self._rows:
            table, lens, counts = (
                x.to(device) for x in (self.table, self.after.seq_lens, self.counts)
            )
            plan = None if self.plan is None else Plan(*(x.to(device) for x in self.plan))
            self._rows[device] = _Rows(table, lens, counts, plan, Overlap())
        return self._rows[device]

    def layer(self, number: int) -> LayerCache | None:
        return self.layers.get(number) or self.controller.layers.get(number)

    def _append(self, number: int, k: Tensor, v: Tensor | None, v_dim: int | None) -> LayerCache:
        c, layer = self.controller, self.layer(number)
        if layer is None:
            layer = LayerCache(k, v_dim, c.context, fixed=c.capacity > 0)
        layer.reserve(self.width)
        counts = self._on(layer.device).counts
        ops.append_tokens(k, v, *self._cache(layer), counts=counts, key_norms=layer.norms)
        self._sketch(layer)
        self.layers[number] = layer
        return layer

    def _sketch(self, layer: LayerCache) -> None:
        config, rows = self.controller.config, self._on(layer.device)

        def build(records: Tensor, last: int | None) -> None:
            sketch = ops.Sketch(records, rows.table)
            ops.sketch_tokens(
                layer.k, rows.table, rows.seq_lens, sketch, last=last, recent=config.recent
            )

        if rows.plan is None or not config.scouted:
            if layer.records is not None:
                layer.keep_sketch(None)
        elif layer.records is None:
            sketch = layer.new_sketch()
            build(sketch.array, None)
            layer.keep_sketch(sketch)
        elif self._sketches:
            build(layer.records, self.tokens)

    def _newly_sketched(self) -> Tensor:
        """The tokens of each row's last group, if a decode step builds its record."""
        tokens = (self.after.seq_lens - 1) % PAGE_SIZE + 1
        return tokens * (tokens > min(self.controller.config.recent, PAGE_SIZE - 1))

    def _cache(self, layer: LayerCache) -> tuple[Tensor, Tensor | int, Tensor, Tensor]:
        rows = self._on(layer.device)
        return layer.k, layer.v, rows.table, rows.seq_lens

    def _decode(self, layer: LayerCache, q: Tensor, options: Options) -> Tensor:
        """The method's attention, and a new selection for the slow rows."""
        config, rows, cache = self.controller.config, self._on(layer.device), self._cache(layer)
        scale, softcap, sinks, _ = options
        sinks = None if sinks is None else sinks.detach().float()
        if rows.plan is None:
            return ops.dense_decode(q, *cache, scale, softcap=softcap, sink_logits=sinks)[0]
        indices, counts, packed = layer.select_with(config)
        listed = None if packed else indices
        if self._scouts:
            assert layer.records is not None
            sketch = ops.Sketch(layer.records, rows.table)
            listed = ops.scout_tokens(
                *(q, layer.k, *cache[2:], sketch, rows.plan.recent_start, config.scouted, scale),
                selected=indices,
                keep_selected=not packed,
                rows=rows.plan.fast,
                sink_logits=sinks,
            )
        args = (q, *cache, listed, rows.plan.recent_start)
        if not self.selects:
            return ops.sparse_decode(
                *args, scale, packed=packed, softcap=softcap, sink_logits=sinks
            )[0]

        slow = rows.plan.slow
        scores = rows.overlap.scores((layer.batch, layer.heads, rows.table.shape[1] * PAGE_SIZE), q)
        mixed = (*args, slow, scores, config.sink, config.recent, scale)
        out, _ = ops.mixed_decode(
            *mixed, packed=packed, alpha=config.alpha, softcap=softcap, sink_logits=sinks
        )
        with rows.overlap.aside():
            ops.select_tokens(
                scores, layer.norms, *cache[2:], config, rows=slow, out=indices, counts=counts
            )
            if packed:
                ops.pack_tokens(*cache, indices, rows=slow, out=packed)
        return out


class Decode(Step):
    """At most one new token in each row. Nothing here reads the device."""

    def spoil(self, rows: Tensor) -> None:
        """Gives rows a length that stays impossible: kernels report it, and return NaN."""
        self.after = self.after._replace(seq_lens=self.after.seq_lens.masked_fill(rows, -(2**30)))

    def attend(
        self, number: int, q: Tensor, k: Tensor, v: Tensor | None, options: Options
    ) -> Tensor:
        if q.requires_grad or k.requires_grad or (v is not None and v.requires_grad):
            out = self.attend(
                number, q.detach(), k.detach(), v if v is None else v.detach(), options
            )
            return without_gradient(out, q, k, v)
        return self._decode(self._append(number, k, v, options.v_dim), q, options)

    def commit(self) -> None:
        self.after = self.after._replace(prefilled=torch.zeros_like(self.counts))
        super().commit()
        config = self.controller.config
        token_bytes = sum(layer.heads * layer.token_bytes for layer in self.layers.values())
        norm_bytes = sum(layer.heads * layer.norms.element_size() for layer in self.layers.values())
        live, selected = self.counts.long(), self.after.selected_bytes
        lengths = self.after.seq_lens * live
        full = lengths * token_bytes
        if self.plan is None:
            none = torch.zeros_like(live)
            self.controller.tally.add(live, none, none, full, full)
            return
        slow, fast, start, _ = self.plan
        read = (lengths - start * live) * token_bytes + selected * fast
        selecting = (lengths - (config.sink + config.recent)) * norm_bytes + selected * int(
            config.pack
        )
        if config.scouted:
            layers = self.layers.values()
            key_bytes = sum(x.heads * x.dim * x.dtype.itemsize for x in layers)
            record_bytes = sum(x.heads * ops.sketch_words(x.dim) * 4 for x in layers)
            scan = (start.long() + PAGE_SIZE - 1) // PAGE_SIZE * record_bytes
            read = read + (scan + _ANCHORS * key_bytes + config.scouted * token_bytes) * fast
            read = read + self._newly_sketched() * live * key_bytes
        self.controller.tally.add(live, slow.long(), fast.long(), read + selecting * slow, full)
