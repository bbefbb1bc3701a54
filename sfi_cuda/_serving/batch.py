"""One step of an engine: chunks of prompts and decode tokens, laid end to end."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from sfi_cuda._core.dense import causal_attention
from sfi_cuda._core.layer import AttentionOptions, Layer
from sfi_cuda._core.layout import pages_for
from sfi_cuda._core.plan import DecodePlan, DecodeTokens, Rows
from sfi_cuda._core.prefill import PrefillPlan
from sfi_cuda._native.device import ints
from sfi_cuda._serving import requests
from sfi_cuda._serving.requests import Request, Requests


class Entry(NamedTuple):
    """One request's part of a step."""

    request: Request
    row: int
    """In the engine's block table."""
    first: int
    """Its place among the step's tokens."""
    size: int
    seq_len: int
    """With this step's tokens."""

    @property
    def decodes(self) -> bool:
        return self.size == 1 and self.seq_len > self.request.prefill_end


def _rows(entries: list[Entry], table: Tensor) -> Rows:
    lines = [(e.row, e.seq_len, e.size, e.request.slot) for e in entries]
    rows, seq_lens, counts, slots = ints([list(x) for x in zip(*lines, strict=True)], table)
    return Rows(
        table[:, : pages_for(max(e.seq_len for e in entries))][rows], seq_lens, counts, slots
    )


class _Decodes:
    """Decode tokens that share a launch."""

    def __init__(self, state: Requests, entries: list[Entry], table: Tensor, ids: Tensor) -> None:
        places = [entry.first for entry in entries]
        in_order = places == list(range(places[0], places[0] + len(places)))
        self._places = slice(places[0], places[-1] + 1) if in_order else ints(places, table).long()
        rows, width = _rows(entries, table), max(entry.seq_len for entry in entries)
        tokens = DecodeTokens(ids[self._places].int(), state.boundaries)
        self.plan = DecodePlan(state.config, rows, width, state.slots.fast_left(rows.slots), tokens)

    def attend(
        self, layer: Layer, qkv: list[Tensor], out: Tensor, options: AttentionOptions
    ) -> None:
        q, k, v = (x[self._places, :, None] for x in qkv)
        out[self._places, None] = self.plan.attend(layer, q, k, v, options)


class _Chunk:
    """A piece of one prompt."""

    def __init__(self, state: Requests, entry: Entry, table: Tensor) -> None:
        self._entry, self._places = entry, slice(entry.first, entry.first + entry.size)
        request, rows = entry.request, _rows([entry], table)
        fast_left, ends = state.slots.fast_left(rows.slots), entry.seq_len >= request.prefill_end
        self.plan = PrefillPlan(
            state.config, rows, entry.seq_len, fast_left, request.window, selects=ends
        )

    def store(self, layer: Layer, qkv: list[Tensor]) -> None:
        self.plan.store(layer, self._take(qkv[1]), self._take(qkv[2]))

    def attend(
        self, layer: Layer, qkv: list[Tensor], out: Tensor, options: AttentionOptions
    ) -> None:
        _, _, _, count, length = self._entry
        q, k, v = map(self._take, qkv)
        earlier = layer.slabs(self.plan.rows.table[0], length - count) if length > count else None
        seen = list(range(1, count + 1))
        out[self._places] = causal_attention(q, k, v, seen, options, earlier)[0].transpose(0, 1)
        self.plan.select(layer, q, options)

    def commit(self) -> None:
        self._entry.request.advance(self.plan.window, self._entry.seq_len)

    def _take(self, x: Tensor) -> Tensor:
        return x[None, self._places].transpose(1, 2)


class Batch:
    """Planned on the host from lengths alone. Token ids stay on the device."""

    def __init__(self, state: Requests, entries: list[Entry], table: Tensor, ids: Tensor) -> None:
        self._state = state
        decodes = [entry for entry in entries if entry.decodes]
        size = max(requests.LAUNCH_TOKENS // max((e.seq_len for e in decodes), default=1), 1)
        self._decodes = [
            _Decodes(state, decodes[first : first + size], table, ids)
            for first in range(0, len(decodes), size)
        ]
        for part in self._decodes:
            part.plan.keeps_workspace = len(self._decodes) == 1
        self._chunks = [_Chunk(state, entry, table) for entry in entries if not entry.decodes]
        self._parts: list[_Decodes | _Chunk] = [*self._decodes, *self._chunks]

    def attend(
        self, number: int, memory: Tensor, qkv: list[Tensor], out: Tensor, options: AttentionOptions
    ) -> None:
        """`qkv` and `out` are [tokens, heads, head_dim], and `memory` is the layer's cache."""
        layer = self._state.layer(number, memory)
        # Hazard: a prompt may share a prefix that another request computes in this very step. So
        # no chunk attends before all tokens are stored.
        for chunk in self._chunks:
            chunk.store(layer, qkv)
        for part in self._parts:
            part.attend(layer, qkv, out, options)

    def commit(self) -> None:
        for part in self._parts:
            self._state.slots.commit(part.plan)
        for chunk in self._chunks:
            chunk.commit()

    def abort(self) -> None:
        for part in self._parts:
            self._state.slots.abort(part.plan)
