"""One step of the method over a paged cache, whichever host owns the cache."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sfi_cuda import _device, ops
from sfi_cuda._cache import PAGE_SIZE, Selection
from sfi_cuda._overlap import Overlap
from sfi_cuda._stats import Tally
from sfi_cuda.config import Config

_ANCHORS = 32  # keys that the scout reads exactly


class Options(NamedTuple):
    """What a layer declares about its attention."""

    scale: float | None = None
    softcap: float | None = None
    sink_logits: Tensor | None = None
    v_dim: int | None = None
    """For MLA, where there is no `v`."""


class Tokens(NamedTuple):
    """What the schedule reads of a decode step."""

    ids: Tensor
    """[batch] int32"""
    boundaries: Tensor


class Layer(Protocol):
    """Pages of PAGE_SIZE tokens."""

    k: Tensor
    v: Tensor | int
    norms: Tensor
    records: Tensor | None

    def select_with(self, config: Config) -> Selection: ...


def dense_limit(config: Config) -> int | None:
    """The longest sequence that needs no selection."""
    return None if config.budget is None else config.sink + config.budget + config.recent


def token_bytes(layer: Layer) -> int:
    """For each KV head."""
    return (2 if isinstance(layer.v, Tensor) else 1) * layer.k.shape[3] * layer.k.element_size()


class Rows:
    """A step's rows: planned once, then run by each layer. Tensors of tokens are
    [batch, n, heads, head_dim], and `seq_lens` counts them."""

    def __init__(self, config: Config, table: Tensor, seq_lens: Tensor, counts: Tensor) -> None:
        self.config, self.table, self.seq_lens, self.counts = config, table, seq_lens, counts
        self.plan: ops.Plan | None = None
        """None if the budget covers every row."""
        self.selects = self.scouts = False
        self.overlap = Overlap()

    def schedule(self, width: int, fast_left: Tensor, tokens: Tokens | None) -> Tensor:
        """No row is longer than `width`. A prefill has no `tokens`. Returns the new `fast_left`."""
        limit = dense_limit(self.config)
        if limit is None or width <= limit:
            return fast_left
        ids, boundaries = tokens or (None, None)
        self.plan = ops.schedule_step(
            self.seq_lens,
            fast_left,
            self.config,
            tokens=ids,
            boundaries=boundaries,
            counts=self.counts,
        )
        self.selects = self._any(self.plan.slow)
        self.scouts = self.config.scouted > 0 and tokens is not None and self._any(self.plan.fast)
        return self.plan.fast_left

    def to(self, device: torch.device) -> Rows:
        new = copy.copy(self)
        new.table, new.seq_lens = self.table.to(device), self.seq_lens.to(device)
        new.counts, new.overlap = self.counts.to(device), Overlap()
        new.plan = None if self.plan is None else ops.Plan(*(x.to(device) for x in self.plan))
        return new

    def append(self, layer: Layer, k: Tensor, v: Tensor | None) -> None:
        ops.append_tokens(k, v, *self._cache(layer), counts=self.counts, key_norms=layer.norms)

    def needs_sketching(self) -> bool:
        """Whether a decode step has a record to build."""
        return self.config.scouted > 0 and self._any(self._newly_sketched())

    def sketches_at(self, seq_len: int) -> bool:
        """The same for one row, whose length the host knows."""
        return seq_len % PAGE_SIZE == 0 or seq_len % PAGE_SIZE > self.config.recent

    def sketch(self, k: Tensor, records: Tensor, last: int | None) -> None:
        sketch, recent = ops.Sketch(records, self.table), self.config.recent
        ops.sketch_tokens(k, self.table, self.seq_lens, sketch, last=last, recent=recent)

    def attend(self, layer: Layer, q: Tensor, options: Options) -> Tensor:
        """The method's attention, and a new selection for the slow rows."""
        config, plan, cache = self.config, self.plan, self._cache(layer)
        scale, softcap, sinks, _ = options
        sinks = None if sinks is None else sinks.detach().float()
        if plan is None:
            return ops.dense_decode(q, *cache, scale, softcap=softcap, sink_logits=sinks)[0]
        indices, counts, packed = layer.select_with(config)
        listed = None if packed else indices
        if self.scouts:
            assert layer.records is not None
            sketch = ops.Sketch(layer.records, self.table)
            listed = ops.scout_tokens(
                *(q, layer.k, *cache[2:], sketch, plan.recent_start, config.scouted, scale),
                selected=indices,
                keep_selected=not packed,
                rows=plan.fast,
                sink_logits=sinks,
            )
        args = (q, *cache, listed, plan.recent_start)
        if not self.selects:
            return ops.sparse_decode(
                *args, scale, packed=packed, softcap=softcap, sink_logits=sinks
            )[0]

        scores = self.overlap.scores((*counts.shape, self.table.shape[1] * PAGE_SIZE), q)
        mixed = (*args, plan.slow, scores, config.sink, config.recent, scale)
        out, _ = ops.mixed_decode(
            *mixed, packed=packed, alpha=config.alpha, softcap=softcap, sink_logits=sinks
        )
        with self.overlap.aside():
            ops.select_tokens(
                scores, layer.norms, *cache[2:], config, rows=plan.slow, out=indices, counts=counts
            )
            if packed:
                ops.pack_tokens(*cache, indices, rows=plan.slow, out=packed)
        return out

    def selected_bytes(self, layers: Iterable[Layer]) -> Tensor:
        """The size of each row's selection. The overlap must have been joined."""
        by_size: dict[int, list[Tensor]] = {}
        for layer in layers:
            counts = layer.select_with(self.config).counts
            by_size.setdefault(token_bytes(layer), []).append(counts.to(self.counts.device))
        return torch.stack([torch.cat(x, 1).sum(1) * size for size, x in by_size.items()]).sum(0)

    def count(self, tally: Tally, layers: Iterable[Layer], selected: Tensor) -> None:
        """Adds a decode step. `selected` is `selected_bytes` after it."""
        c, sizes = self.config, Sizes.of(layers)
        live = self.counts.long()
        lengths = self.seq_lens * live
        full = lengths * sizes.token
        if self.plan is None:
            none = torch.zeros_like(live)
            tally.add(live, none, none, full, full)
            return
        slow, fast, start, _ = self.plan
        selecting = (lengths - (c.sink + c.recent)) * sizes.norm + selected * int(c.pack)
        read = (lengths - start * live) * sizes.token + selected * fast + selecting * slow
        if c.scouted:
            scan = (start.long() + PAGE_SIZE - 1) // PAGE_SIZE * sizes.record
            read = read + (scan + _ANCHORS * sizes.key + c.scouted * sizes.token) * fast
            read = read + self._newly_sketched() * live * sizes.key
        tally.add(live, slow.long(), fast.long(), read, full)

    def _cache(self, layer: Layer) -> tuple[Tensor, Tensor | int, Tensor, Tensor]:
        return layer.k, layer.v, self.table, self.seq_lens

    def _newly_sketched(self) -> Tensor:
        """The tokens of each row's last group, if a decode step builds its record."""
        tokens = (self.seq_lens - 1) % PAGE_SIZE + 1
        return tokens * (tokens > min(self.config.recent, PAGE_SIZE - 1))

    @staticmethod
    def _any(flags: Tensor) -> bool:
        """A step that cannot look leaves it to the kernels to skip the other rows."""
        return _device.runs_ahead(flags) or torch.compiler.is_compiling() or bool(flags.any())


class Sizes(NamedTuple):
    """Bytes, over all layers and heads."""

    token: int
    key: int
    norm: int
    record: int

    @staticmethod
    def of(layers: Iterable[Layer]) -> Sizes:
        token = key = norm = record = 0
        for layer in layers:
            _, _, heads, dim = layer.k.shape
            size = heads * dim * layer.k.element_size()
            token, key = token + size * (2 if isinstance(layer.v, Tensor) else 1), key + size
            norm, record = norm + 4 * heads, record + 4 * heads * ops.sketch_words(dim)
        return Sizes(token, key, norm, record)
