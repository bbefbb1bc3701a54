"""A step's decode tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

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
        sizes, part, room = state.sizes, slice(0, rows), 0
        if rows <= sizes.launch_rows:
            room = min(sizes.launch_tokens, rows * sizes.room(sizes.context))
        pages = table[part, : pages_for(sizes.context if room else sizes.dense_limit)]
        plan = state.schedule.plan(part, pages, room, state.tally.sums)
        return cls(plan, part, keeps_workspace=False)

    def attend(self, layer: Layer, tokens: Tokens) -> None:
        places, projection = self._places, tokens.projection
        q = tokens.absorbed(tokens.q[places])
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


@dataclass
class _Group:
    """The rows of one launch, and the scratch that they take."""

    entries: list[Entry] = field(default_factory=list)
    room: int = 0


class Decodes:
    """Making one loads the schedule's rows, which is all that a graph's replay needs."""

    def __init__(self, state: Requests, entries: list[Entry], ids: Tensor) -> None:
        self._state, self._is_scheduled, sizes = state, False, state.sizes
        self.lengths = [entry.seq_len for entry in entries]
        if not sizes.fits_launch(len(entries), self.lengths):  # The short rows then stay together.
            entries = sorted(entries, key=lambda entry: -entry.seq_len)
        self._groups, lines = [_Group()], []
        for entry in entries:
            group, length, room = self._groups[-1], entry.seq_len, sizes.room(entry.seq_len)
            is_full = len(group.entries) == sizes.launch_rows
            if group.room and (is_full or group.room + room > sizes.launch_tokens):
                self._groups.append(group := _Group())
            selects = room > 0 and state.give_slot(entry.request)
            lines.append((length, entry.request.slot, length * selects, 1, group.room))
            group.entries.append(entry)
            group.room += room
        places = places_of([entry.first for entry in entries], ids) if entries else slice(0)
        state.schedule.load(lines, ids[places])

    def launches(self, table: Tensor, is_alone: bool) -> Iterator[Launch]:
        if not self.lengths:
            return
        state, first = self._state, 0
        if not self._is_scheduled:
            state.schedule.advance()
            self._is_scheduled = True
        for group in self._groups:
            own = group.entries
            part = slice(first, first := first + len(own))
            plan = state.schedule.plan(part, pages_of(own, table), group.room, state.tally.sums)
            places = places_of([entry.first for entry in own], table)
            yield Launch(plan, places, is_alone and len(self._groups) == 1)
