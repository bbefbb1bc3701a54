"""One step of an engine: chunks of prompts and decode tokens, laid end to end."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sfi_cuda._cache import PAGE_SIZE
from sfi_cuda._dense import staircase
from sfi_cuda._device import ints
from sfi_cuda._method import Options, Rows, Tokens
from sfi_cuda._serving import requests
from sfi_cuda._serving.pages import Pages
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


class _Decodes:
    """The decode tokens of a run of slots, in one launch. A slot that has none is an empty row."""

    def __init__(self, state: Requests, entries: list[Entry], table: Tensor, ids: Tensor) -> None:
        self._state, by_slot = state, {entry.request.slot: entry for entry in entries}
        self.slots = slice(min(by_slot), max(by_slot) + 1)
        slots = range(self.slots.start, self.slots.stop)
        lines = [
            (e.row, e.first, e.seq_len, 1) if (e := by_slot.get(s)) else (0,) * 4 for s in slots
        ]
        rows, self._sources, lens, counts = ints([list(x) for x in zip(*lines, strict=True)], table)
        pairs = [[e.first for e in entries], [e.request.slot - slots.start for e in entries]]
        self._places, self._live = ints(pairs, table).long()
        first = lines[0][1]
        in_order = [line[1] for line in lines] == list(range(first, first + len(entries)))
        self._run = slice(first, first + len(entries)) if in_order else None

        width = max(entry.seq_len for entry in entries)
        self.rows = Rows(state.config, table[:, : -(-width // PAGE_SIZE)][rows], lens, counts)
        tokens = Tokens(self._take(ids)[:, 0].int(), state.boundaries)
        self._fast_left = self.rows.schedule(width, state.fast_left[self.slots], tokens)
        self._sketches = any(self.rows.sketches_at(entry.seq_len) for entry in entries)
        self._layers: list[Pages] = []

    def store(self, layer: Pages, k: Tensor, v: Tensor) -> None:
        self.rows.append(layer, self._take(k), self._take(v))
        if self._sketches and layer.records is not None:
            self.rows.sketch(layer.k, layer.records, 1)

    def attend(
        self, number: int, layer: Pages, qkv: list[Tensor], out: Tensor, options: Options
    ) -> None:
        self._layers.append(layer.for_slots(self.slots))
        result = self.rows.attend(self._layers[-1], self._take(qkv[0]), options)[:, 0]
        if self._run:
            out[self._run] = result
        else:
            out.index_copy_(0, self._places, result.index_select(0, self._live))

    def commit(self) -> None:
        self.rows.overlap.join()
        self._state.fast_left[self.slots] = self._fast_left
        selected = self._state.selected_bytes[self.slots]
        if self.rows.selects:
            selected.copy_(self.rows.selected_bytes(self._layers))
        self.rows.count(self._state.tally, self._layers, selected)

    def _take(self, x: Tensor) -> Tensor:
        return (x[self._run] if self._run else x.index_select(0, self._sources))[:, None]


class _Chunk:
    """A piece of one prompt. Attention is dense, and the prompt's last queries make a selection."""

    def __init__(self, state: Requests, entry: Entry, table: Tensor) -> None:
        self._state, self._entry, c = state, entry, state.config
        self._tokens = slice(entry.first, entry.first + entry.size)
        self._slot = slice(entry.request.slot, entry.request.slot + 1)
        pages = table[entry.row, None, : -(-entry.seq_len // PAGE_SIZE)]
        self.rows = Rows(c, pages, *ints([[entry.seq_len], [entry.size]], table))
        self._window = min(c.prefill_queries, c.recent)
        self._ends = entry.seq_len >= entry.request.prefill_end
        # With too few queries, as after a hit in the prefix cache, the next step is slow instead.
        self._fast_left = torch.zeros_like(self.rows.counts)
        if self._ends and entry.request.prefilled + entry.size >= self._window:
            self._fast_left = self.rows.schedule(entry.seq_len, self._fast_left, None)
        self._layers: list[Pages] = []

    def store(self, layer: Pages, k: Tensor, v: Tensor) -> None:
        self.rows.append(layer, k[None, self._tokens], v[None, self._tokens])
        # Short prompts too: a long one may share their pages.
        if layer.records is not None:
            self.rows.sketch(layer.k, layer.records, self._entry.size)

    def attend(
        self, number: int, layer: Pages, qkv: list[Tensor], out: Tensor, options: Options
    ) -> None:
        request, _, _, count, length = self._entry
        q, k, v = (x[None, self._tokens].transpose(1, 2) for x in qkv)
        if length > count:
            k, v = layer.read(self.rows.table[0], length)
        seen = list(range(length - count + 1, length + 1))
        out[self._tokens] = staircase(q, k, v, seen, options)[0].transpose(0, 1)

        queries = q.transpose(1, 2)[:, -self._window :]
        queries = torch.cat([request.last_queries.pop(number, queries[:, :0]), queries], 1)
        if not self._ends:
            request.last_queries[number] = queries[:, -self._window :]
        elif self.rows.selects:
            self._layers.append(layer.for_slots(self._slot))
            self.rows.attend(self._layers[-1], queries[:, -self._window :], options)

    def commit(self) -> None:
        self.rows.overlap.join()
        self._entry.request.prefilled += self._entry.size
        self._state.fast_left[self._slot] = self._fast_left
        if self._layers:
            self._state.selected_bytes[self._slot] = self.rows.selected_bytes(self._layers)


class Batch:
    """Planned on the host from lengths alone. Token ids stay on the device."""

    def __init__(self, state: Requests, entries: list[Entry], table: Tensor, ids: Tensor) -> None:
        self._state = state
        decodes = [entry for entry in entries if entry.decodes]
        size = max(requests.LAUNCH_TOKENS // max((e.seq_len for e in decodes), default=1), 1)
        launches: dict[int, list[Entry]] = {}
        for entry in decodes:
            launches.setdefault(entry.request.slot // size, []).append(entry)
        # Chunks commit last: a launch also writes back the slots that lie between its own.
        self._parts: list[_Decodes | _Chunk] = [
            *(_Decodes(state, part, table, ids) for part in launches.values()),
            *(_Chunk(state, entry, table) for entry in entries if not entry.decodes),
        ]

    def attend(
        self, number: int, memory: Tensor, qkv: list[Tensor], out: Tensor, options: Options
    ) -> None:
        """`qkv` and `out` are [tokens, heads, head_dim], and `memory` is the layer's cache."""
        layer = self._state.layer(number, memory)
        # Hazard: a request may share a prefix that another is computing in this very step.
        for part in self._parts:
            part.store(layer, *qkv[1:])
        for part in self._parts:
            part.attend(number, layer, qkv, out, options)
            if len(self._parts) > 1:  # or each would hold a ring of scores
                part.rows.overlap.finish()

    def commit(self) -> None:
        for part in self._parts:
            part.commit()
