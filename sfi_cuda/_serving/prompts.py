"""A step's chunks of prompts."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate, groupby

from torch import Tensor

from sfi_cuda._core.dense import causal_attention
from sfi_cuda._core.layer import CachedTokens, Layer
from sfi_cuda._core.layout import PAGE_SIZE
from sfi_cuda._core.outliers import has_huge_channels
from sfi_cuda._core.plan import Rows
from sfi_cuda._core.prefill import PrefillPlan
from sfi_cuda._native.device import ints
from sfi_cuda._serving.flash import Flash, Ragged
from sfi_cuda._serving.requests import Entry, Requests
from sfi_cuda._serving.tokens import Places, Tokens, pages_of, places_of

_LAST_QUERIES = 16  # the most that select, or that judge an fp8 layer
_JUDGED = 16  # A chunk needs this many tokens to show whether fp8 can hold a layer's keys.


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
        self._ragged: tuple[Places, Ragged] | None = None

    def _plan_store(self, entries: list[Entry]) -> tuple[Places, int, PrefillPlan]:
        state, n = self._state, entries[-1].size
        places = [e.first + max(i, 0) for e in entries for i in range(e.size - n, e.size)]
        rows, unused = _rows(entries, self._table), state.no_prompt
        plan = PrefillPlan(state.config, rows, 0, unused.prompt_tokens, unused, selects=False)
        return places_of(places, self._table), n, plan

    def store(self, layer: Layer, tokens: Tokens) -> None:
        if tokens.k is None:
            return
        if layer.number in self._state.unjudged:
            self._judge(layer, tokens.k, tokens)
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
            self._attend_to_all(layer, tokens, flash)
        for entry, plan in self._selecting:
            q = self._last_queries(entry, tokens)
            plan.select(layer, layer.fitted(q), tokens.options)

    def _last_queries(self, entry: Entry, tokens: Tokens) -> Tensor:
        q = tokens.q[entry.first : entry.first + entry.size][-_LAST_QUERIES:]
        return _one_row(q if tokens.projection is None else tokens.projection.absorb(q))

    def _attend_to_all(self, layer: Layer, tokens: Tokens, flash: Flash) -> None:
        if self._ragged is None:
            entries, table = self._entries, self._table
            sizes, lengths = [e.size for e in entries], [e.seq_len for e in entries]
            starts, seq_lens = ints([0, *accumulate(sizes)], table), ints(lengths, table)
            ragged = Ragged(pages_of(entries, table), starts, seq_lens, max(sizes), max(lengths))
            numbers = [i for e in entries for i in range(e.first, e.first + e.size)]
            self._ragged = places_of(numbers, table), ragged
        (places, ragged), b = self._ragged, layer.buffers
        assert isinstance(b.v_cache, Tensor)
        own = tokens._replace(q=tokens.q[places], out=tokens.out[places])
        flash(own, b.k_cache, b.v_cache, ragged)
        if not isinstance(places, slice):
            tokens.out[places] = own.out

    def _attend_to_one(self, entry: Entry, layer: Layer, tokens: Tokens) -> None:
        own, pages = slice(entry.first, entry.first + entry.size), self._table[entry.row]
        cached = entry.seq_len - entry.size
        earlier: Iterable[tuple[Tensor, Tensor]] = CachedTokens(layer, pages, cached)
        if tokens.k is None:
            page, skipped = divmod(cached, PAGE_SIZE)
            k, v = (x[:, :, skipped:] for x in layer.read(pages[page:], skipped + entry.size))
        elif tokens.projection is not None:
            expand = tokens.projection.expand
            (k, v), earlier = expand(_one_row(tokens.k[own])), (expand(x) for x, _ in earlier)
        else:
            assert tokens.v is not None
            k, v = _one_row(tokens.k[own]), _one_row(tokens.v[own])
        q, seen = _one_row(tokens.q[own]), list(range(1, entry.size + 1))
        out = causal_attention(q, k, v, seen, tokens.options, earlier if cached else None)
        tokens.out[own] = out[0].transpose(0, 1)

    def _judge(self, layer: Layer, k: Tensor, tokens: Tokens) -> None:
        """It reads the device, until a long chunk has passed. A first key is unlike all others."""
        entry = max(self._entries, key=lambda entry: entry.size)
        keys = _one_row(k[entry.first + 1 : entry.first + entry.size])
        counted = keys.new_ones(1, entry.size - 1).bool()
        scaled = self._last_queries(entry, tokens) * tokens.options.scale
        if has_huge_channels(keys, counted, layer.shape.v_dim, scaled):
            raise ValueError(
                f"the keys of full-attention layer {layer.number} have huge channels, which fp8 "
                "rounds too coarsely: serve this model without an fp8 cache"
            )
        if entry.size >= _JUDGED:
            self._state.unjudged.remove(layer.number)


def _one_row(x: Tensor) -> Tensor:
    return x[None].transpose(1, 2)
