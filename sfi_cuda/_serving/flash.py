"""Reads a step's prompts with an engine's flash kernel, and checks that it can."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_cuda._core.dense import causal_attention
from sfi_cuda._core.layer import SLAB_TOKENS, AttentionOptions, Layer
from sfi_cuda._core.layout import PAGE_SIZE, pages_for
from sfi_cuda._core.prefill import QueryWindow
from sfi_cuda._native.device import ints
from sfi_cuda._serving.pages import bytes_per_token, page_buffers
from sfi_cuda._serving.requests import Entry, Request
from sfi_cuda._serving.sizes import LayerShape
from sfi_cuda._serving.tokens import Places, Tokens, one_row, pages_of, places_of
from sfi_cuda.config import Config


class Ragged(NamedTuple):
    """Some chunks of a step, and the keys that they attend to."""

    table: Tensor | None
    """Without it, K and V are the chunks' own, and lie as their queries do."""
    starts: Tensor
    """[chunks + 1] int32, among their own tokens."""
    seq_lens: Tensor
    largest: int
    longest: int
    is_causal: bool


Flash = Callable[[Tokens, Tensor, Tensor, Ragged], Tensor]
"""Attention of `q` to K and V, into `out`. Returns the log-sum-exp, [heads, tokens]."""


class _Slab(NamedTuple):
    """Cached pages that are widened together, and the chunks that attend to them."""

    pages: Tensor
    tokens: slice
    """Among those of all chunks."""
    chunks: Ragged


class FlashChunks:
    """A step's chunks over one block table."""

    def __init__(self, entries: list[Entry], table: Tensor) -> None:
        self._entries, self._table = entries, table

    def attend(self, layer: Layer, tokens: Tokens, flash: Flash) -> None:
        (places, chunks), b = self._all, layer.buffers
        assert isinstance(b.v_cache, Tensor)
        own = tokens._replace(q=tokens.q[places], out=tokens.out[places])
        if layer.shape.is_fp8:
            assert tokens.k is not None
            assert tokens.v is not None
            alone = chunks._replace(table=None, longest=chunks.largest)
            self._add_cached(
                layer, own, flash(own, tokens.k[places], tokens.v[places], alone), flash
            )
        else:
            flash(own, b.k_cache, b.v_cache, chunks)
        if not isinstance(places, slice):
            tokens.out[places] = own.out

    def _add_cached(self, layer: Layer, own: Tokens, lse: Tensor, flash: Flash) -> None:
        """The kernel cannot read our fp8. So it gets widened slabs, whose results are merged."""
        out = own.out.float() if self._slabs else own.out
        options = own.options._replace(sink_logits=None)  # `lse` holds them.
        for pages, part, chunks in self._slabs:
            widened = layer.read(pages, len(pages) * PAGE_SIZE)
            k, v = (x[0].unflatten(1, (-1, PAGE_SIZE)).permute(1, 2, 0, 3) for x in widened)
            result = torch.empty_like(own.out[part])
            other = flash(Tokens(own.q[part], None, None, result, options), k, v, chunks)
            lse[:, part] = torch.logaddexp(lse[:, part], other)
            out[part].lerp_(result.float(), (other - lse[:, part]).exp().T[..., None])
        own.out.copy_(out)

    @cached_property
    def _all(self) -> tuple[Places, Ragged]:
        entries, table = self._entries, self._table
        numbers = [i for e in entries for i in range(e.first, e.first + e.size)]
        lengths = [e.seq_len for e in entries]
        return places_of(numbers, table), _ragged(entries, pages_of(entries, table), lengths, True)

    @cached_property
    def _slabs(self) -> list[_Slab]:
        """A slab's chunks are neighbours, so one with nothing cached ends it."""
        slabs, first, size = [], 0, SLAB_TOKENS // PAGE_SIZE
        for _, run in groupby(self._entries, lambda e: e.seq_len > e.size):
            entries = list(run)
            *starts, end = accumulate((e.size for e in entries), initial=first)
            pages = [
                (i, column)
                for i, e in enumerate(entries)
                for column in range(pages_for(e.seq_len - e.size))
            ]
            slabs += [
                self._slab(entries, starts, pages[i : i + size]) for i in range(0, len(pages), size)
            ]
            first = end
        return slabs

    def _slab(self, entries: list[Entry], starts: list[int], pages: list[tuple[int, int]]) -> _Slab:
        """Each of `pages` is an entry's number and a column of the table."""
        first, last, table = pages[0][0], pages[-1][0], self._table
        own = entries[first : last + 1]
        places: list[list[int]] = [[] for _ in own]
        lengths = [0] * len(own)
        for place, (i, column) in enumerate(pages):
            places[i - first].append(place)
            cached = entries[i].seq_len - entries[i].size
            lengths[i - first] += min(cached - column * PAGE_SIZE, PAGE_SIZE)
        width = max(map(len, places))
        own_table = ints([x + [0] * (width - len(x)) for x in places], table)
        rows, columns = ints([[entries[i].row for i, _ in pages], [x for _, x in pages]], table)
        tokens = slice(starts[first], starts[last] + own[-1].size)
        return _Slab(table[rows, columns], tokens, _ragged(own, own_table, lengths, False))


def _ragged(entries: list[Entry], table: Tensor, lengths: list[int], is_causal: bool) -> Ragged:
    sizes = [e.size for e in entries]
    starts, seq_lens = ints([0, *accumulate(sizes)], table), ints(lengths, table)
    return Ragged(table, starts, seq_lens, max(sizes), max(lengths), is_causal)


def check_flash(flash: Flash, shape: LayerShape, has_sinks: bool, device: torch.device) -> None:
    """Our pages have strides that the engine's own never have."""
    heads, random = shape.heads, torch.Generator().manual_seed(0)
    size, length = 40, 300

    def noise(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=random, device="cpu").to(device, heads.dtype)

    page = heads.kv_heads * PAGE_SIZE * bytes_per_token(Config(), heads)
    memory = torch.zeros(3, page, dtype=torch.uint8, device=device)
    buffers = page_buffers(memory, Config(), heads)
    for name in ("k_cache", "v_cache"):
        buffers[name].copy_(noise(*buffers[name].shape))
    if heads.is_fp8:
        buffers["scales"].fill_(1)
    layer, table = Layer(0, heads, buffers), ints([[2, 0, 1]], memory)
    q, (k, v) = noise(size, shape.q_heads, heads.dim), layer.read(table[0], length)
    own, earlier = [x[:, :, -size:] for x in (k, v)], [(k[:, :, :-size], v[:, :, :-size])]
    sinks = noise(shape.q_heads).float() + 5 if has_sinks else None
    options = AttentionOptions(2 * heads.dim**-0.5, 5.0 * shape.has_softcap, sinks)

    out, (new_k, new_v) = torch.full_like(q, torch.nan), (x[0].transpose(0, 1) for x in own)
    entry = Entry(Request(0, length, QueryWindow(table, {})), 0, 0, size, length)
    FlashChunks([entry], table).attend(layer, Tokens(q, new_k, new_v, out, options), flash)

    seen = list(range(1, size + 1))
    expected = causal_attention(one_row(q), own[0], own[1], seen, options, earlier)[0].float()
    if not (out.transpose(0, 1) - expected).norm() < 0.03 * expected.norm():
        raise RuntimeError(f"the engine's flash kernel gives a wrong result on pages of {heads}")
