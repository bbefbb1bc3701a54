"""A step's tokens lie end to end. These find the tokens and the pages of some of its requests."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from sfi_cuda._core.latent import Projection
from sfi_cuda._core.layer import AttentionOptions
from sfi_cuda._core.layout import pages_for
from sfi_cuda._native.device import ints
from sfi_cuda._serving.requests import Entry

Places = slice | Tensor


class Tokens(NamedTuple):
    """One layer's. The tensors are [tokens, heads, dim]."""

    q: Tensor
    k: Tensor | None
    """None in a layer that reads another's keys."""
    v: Tensor | None
    """None there too, and for MLA."""
    out: Tensor
    options: AttentionOptions
    projection: Projection | None = None
    """For MLA, where `k` is the latent with the rotated part, and `q` is not absorbed."""

    def absorbed(self, q: Tensor) -> Tensor:
        """Some of the queries, as the cached keys meet them."""
        return q if self.projection is None else self.projection.absorb(q)


def one_row(x: Tensor) -> Tensor:
    """[1, heads, tokens, dim]"""
    return x[None].transpose(1, 2)


def places_of(numbers: list[int], like: Tensor) -> Places:
    """A slice where that will do, since it needs no copy."""
    if numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return slice(numbers[0], numbers[-1] + 1)
    return ints(numbers, like).long()


def pages_of(entries: list[Entry], table: Tensor) -> Tensor:
    columns = pages_for(max(entry.seq_len for entry in entries))
    return table[places_of([entry.row for entry in entries], table), :columns]
