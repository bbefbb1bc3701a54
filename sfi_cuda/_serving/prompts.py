"""A step's chunks of prompts."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby

from torch import Tensor

from sfi_cuda._core.dense import causal_attention
from sfi_cuda._core.layer import CachedTokens, Layer
from sfi_cuda._core.layout import PAGE_SIZE
from sfi_cuda._core.plan import Rows
from sfi_cuda._core.prefill import PrefillPlan
from sfi_cuda._native.device import ints
from sfi_cuda._serving.flash import Flash, FlashChunks
from sfi_cuda._serving.requests import Entry, Requests
from sfi_cuda._serving.tokens import Places, Tokens, one_row, pages_of, places_of

_LAST_QUERIES = 16  # the most that select


def _rows(entries: list[Entry], table: Tensor) -> Rows:
    lines = [(e.seq_len, e.size, e.request.slot) for e in entries]
    seq_lens, counts, slots = ints([list(x) for x in zip(*lines, strict=True)], table)
    return Rows(pages_of(entries, table), seq_lens, counts, slots)


class Prompts:
    """Making one notes the chunks in their requests, and in the schedule."""

    def __init__(self, state: Requests, entries: list[Entry], table: Tensor) -> None:
        self.state, self.entries = state, entries
        self.selecting: list[tuple[Entry, PrefillPlan]] = []
        """The chunks that hold some of a long prompt's last queries."""
        for entry in entries:
            request, left = entry.request, entry.request.prefill_end - entry.seq_len
            is_long = request.prefill_end > state.sizes.dense_limit
            if not (is_long and max(left, 0) < state.config.observed_queries):
                continue
            selects = left <= 0 and state.give_slot(request)
            rows, fast_left = _rows([entry], table), state.schedule.fast_left[request.slot, None]
            plan = PrefillPlan(
                state.config, rows, entry.seq_len, fast_left, request.window, selects=selects
            )
            fast_left.copy_(plan.fast_left)
            request.window = plan.window if left > 0 else state.no_prompt
            self.selecting.append((entry, plan))


class Chunks:
    """A step's `Prompts` over one block table."""

    def __init__(self, prompts: Prompts, table: Tensor) -> None:
        self._state, self._entries, self._table = prompts.state, prompts.entries, table
        self._selecting = [(e, x.over(pages_of([e], table))) for e, x in prompts.selecting]
        # Chunks within a factor of two are stored together, padded to the largest.
        by_size = sorted(self._entries, key=lambda entry: entry.size)
        groups = groupby(by_size, lambda entry: entry.size.bit_length())
        self._stores = [self._plan_store(list(group)) for _, group in groups]
        self._flashed = FlashChunks(self._entries, table)

    def _plan_store(self, entries: list[Entry]) -> tuple[Places, int, PrefillPlan]:
        state, n = self._state, entries[-1].size
        places = [e.first + max(i, 0) for e in entries for i in range(e.size - n, e.size)]
        rows, unused = _rows(entries, self._table), state.no_prompt
        plan = PrefillPlan(state.config, rows, 0, unused.prompt_tokens, unused, selects=False)
        return places_of(places, self._table), n, plan

    def store(self, layer: Layer, tokens: Tokens) -> None:
        if tokens.k is None:
            return
        for places, n, plan in self._stores:
            k, *v = (
                layer.fitted(x[places].unflatten(0, (-1, n)).transpose(1, 2))
                for x in (tokens.k, tokens.v)
                if x is not None
            )
            plan.store(layer, k, v[0] if v else None)

    def attend(self, layer: Layer, tokens: Tokens, flash: Flash | None) -> None:
        """All chunks have been stored."""
        if flash is None:
            for entry in self._entries:
                self._attend_to_one(entry, layer, tokens)
        else:
            self._flashed.attend(layer, tokens, flash)
        for entry, plan in self._selecting:
            q = tokens.absorbed(tokens.q[entry.first : entry.first + entry.size][-_LAST_QUERIES:])
            plan.select(layer, layer.fitted(one_row(q)), tokens.options)

    def _attend_to_one(self, entry: Entry, layer: Layer, tokens: Tokens) -> None:
        own, pages = slice(entry.first, entry.first + entry.size), self._table[entry.row]
        cached = entry.seq_len - entry.size
        earlier: Iterable[tuple[Tensor, Tensor]] = CachedTokens(layer, pages, cached)
        if tokens.k is None:
            page, skipped = divmod(cached, PAGE_SIZE)
            k, v = (x[:, :, skipped:] for x in layer.read(pages[page:], skipped + entry.size))
        elif tokens.projection is not None:
            expand = tokens.projection.expand
            (k, v), earlier = expand(one_row(tokens.k[own])), (expand(x) for x, _ in earlier)
        else:
            assert tokens.v is not None
            k, v = one_row(tokens.k[own]), one_row(tokens.v[own])
        q, seen = one_row(tokens.q[own]), list(range(1, entry.size + 1))
        out = causal_attention(q, k, v, seen, tokens.options, earlier if cached else None)
        tokens.out[own] = out[0].transpose(0, 1)
