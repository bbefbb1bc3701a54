"""A step's decode tokens."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from sfi_cuda._core.layer import Layer
from sfi_cuda._core.layout import pages_for
from sfi_cuda._core.plan import DecodePlan
from sfi_cuda._serving.requests import Entry, Requests
from sfi_cuda._serving.tokens import Places, Tokens, pages_of, places_of


class Launch:
    """Decode rows that run together, over one block table."""

    def __init__(self, plan: DecodePlan, places: Places, keeps_workspace: bool) -> None:
        self._plan, self._places = plan, places
        plan.keeps_workspace = keeps_workspace

    @classmethod
    def for_graph(cls, state: Requests, rows: int, table: Tensor) -> Launch:
        """Its workspace must come from the graph's own memory, so it keeps none from a warm-up."""
        width, part = state.sizes.widest(rows), slice(0, rows)
        plan = state.schedule.plan(part, table[part, : pages_for(width)], width, state.tally.sums)
        return cls(plan, part, keeps_workspace=False)

    def attend(self, layer: Layer, tokens: Tokens) -> None:
        places, projection = self._places, tokens.projection
        q = tokens.q[places] if projection is None else projection.absorb(tokens.q[places])
        k, v = (x if x is None else x[places, :, None] for x in (tokens.k, tokens.v))
        q = q[:, :, None]
        if layer.takes is None:
            q = layer.fitted(q)
            k, v = (x if x is None else layer.fitted(x) for x in (k, v))
        elif projection is None and isinstance(places, slice) and not self._plan.keeps_workspace:
            self._plan.attend_into(tokens.out[places, None], layer, q, k, v, tokens.options)
            return
        if k is None:
            out = self._plan.attend_into(None, layer, q, k, v, tokens.options)
        else:
            out = self._plan.attend(layer, q, k, v, tokens.options)
        out = out[:, 0, :, : layer.shape.out_dim]
        tokens.out[places] = out if projection is None else projection.to_values(out)


class Decodes:
    """Making one loads the schedule's rows, which is all that a graph's replay needs."""

    def __init__(self, state: Requests, entries: list[Entry], ids: Tensor) -> None:
        self._state, limit, lines = state, state.sizes.dense_limit, []
        self.longest = max((entry.seq_len for entry in entries), default=0)
        if entries and self.longest > state.sizes.widest(len(entries)):
            entries = sorted(entries, key=lambda entry: -entry.seq_len)
        self._entries, self._is_scheduled = entries, False
        for request, _, _, _, length in entries:
            selects = length > limit and state.give_slot(request)
            lines.append((length, request.slot, length * selects, 1))
        places = places_of([entry.first for entry in entries], ids) if entries else slice(0)
        state.schedule.load(lines, ids[places])

    def launches(self, table: Tensor, is_alone: bool) -> Iterator[Launch]:
        """Several hold the longest rows first, so that each takes as many as it can."""
        state, first = self._state, 0
        if self._entries and not self._is_scheduled:
            state.schedule.advance()
            self._is_scheduled = True
        while rest := self._entries[first:]:
            width = max(entry.seq_len for entry in rest)
            own = rest[: state.sizes.rows_in_launch(width)]
            part = slice(first, first := first + len(own))
            plan = state.schedule.plan(part, pages_of(own, table), width, state.tally.sums)
            places = places_of([entry.first for entry in own], table)
            yield Launch(plan, places, is_alone and len(own) == len(self._entries))
