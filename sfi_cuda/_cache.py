"""One layer's paged cache, and its selection."""

from __future__ import annotations

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_cuda._memory import Reservation
from sfi_cuda.config import Config
from sfi_cuda.ops import Packed

PAGE_SIZE = 64


def block_table(batch: int, tokens: int, device: torch.device) -> Tensor:
    """Rows take their pages in turn, so a cache that grows only ever extends its memory."""
    pages = -(-tokens // PAGE_SIZE)
    numbers = torch.arange(pages * batch, dtype=torch.int32, device=device)
    return numbers.view(pages, batch).t().contiguous()


class Selection(NamedTuple):
    indices: Tensor
    counts: Tensor
    packed: Packed | None

    @staticmethod
    def empty(config: Config, batch: int, k_cache: Tensor) -> Selection:
        assert config.budget is not None
        _, _, heads, dim = k_cache.shape
        shape = (batch, heads, config.sink + config.budget)
        indices = k_cache.new_full(shape, -1, dtype=torch.int32)
        counts = indices.new_zeros(shape[:2])
        if not config.pack:
            return Selection(indices, counts, None)
        k, v = (
            Reservation(batch, (*shape[1:], dim), k_cache.dtype, k_cache.device).first(batch)
            for _ in "kv"
        )
        return Selection(indices, counts, Packed(k.transpose(1, 2), v.transpose(1, 2), counts))

    def take_rows(self, config: Config, rows: Tensor, k_cache: Tensor) -> Selection:
        new = Selection.empty(config, len(rows), k_cache)
        for to, source in zip(new._tensors(), self._tensors(), strict=True):
            to.copy_(source[rows])
        return new

    def _tensors(self) -> tuple[Tensor, ...]:
        return (self.indices, self.counts, *(self.packed[:2] if self.packed else ()))


class LayerCache:
    """K, V and the keys' norms, as [pages, page_size, kv_heads, ...] views of head-major pages."""

    def __init__(self, like: Tensor, expected_tokens: int) -> None:
        """`like` is [batch, n, kv_heads, head_dim]."""
        self.batch, _, self.heads, self.dim = like.shape
        self.dtype, self.device = like.dtype, like.device
        self.token_bytes = 2 * self.dim * like.element_size()  # for each KV head
        self.selection: Selection | None = None
        self.last_queries: Tensor | None = None
        self._expected_tokens = expected_tokens
        self._pools: list[Reservation] = []
        self._pages = 0  # for each row

    def reserve(self, tokens: int) -> None:
        pages = -(-tokens // PAGE_SIZE)
        if pages <= self._pages:
            return
        # A cache that is made in inference mode must still be writable outside it.
        with torch.inference_mode(False):
            if not self._pools or pages * self.batch > len(self._pools[0].array):
                self._move(self._capacity(pages))
            kv, norms = (pool.first(pages * self.batch) for pool in self._pools)
            self.k, self.v = kv[:, 0].transpose(1, 2), kv[:, 1].transpose(1, 2)
            self.norms = norms.transpose(1, 2)
        self._pages = pages

    def _capacity(self, pages: int) -> int:
        """Address space is free, so the CPU reserves the model's whole context."""
        if self.device.type == "cpu":
            return max(2 * pages, self._expected_tokens // PAGE_SIZE)
        return pages + max(pages // 8, 1024 // PAGE_SIZE)

    def _move(self, capacity: int) -> None:
        count, used = capacity * self.batch, self._pages * self.batch
        pools = [
            Reservation(count, (2, self.heads, PAGE_SIZE, self.dim), self.dtype, self.device),
            Reservation(count, (self.heads, PAGE_SIZE), torch.float32, self.device),
        ]
        for new, old in zip(pools, self._pools, strict=False):
            new.first(used).copy_(old.array[:used])
        self._pools = pools

    def read(self, row: int, length: int) -> tuple[Tensor, Tensor]:
        """A copy of one row's K and V, each [kv_heads, length, head_dim]."""
        pages = self._by_row()[0][: -(-length // PAGE_SIZE), row]
        k, v = pages.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :length]
        return k, v

    def take_rows(self, config: Config, rows: Tensor) -> LayerCache:
        """A new cache of these rows, which may repeat."""
        rows = rows.to(self.device)
        new = copy.copy(self)
        new.batch, new._pools, new._pages = len(rows), [], 0
        new.reserve(self._pages * PAGE_SIZE)
        for to, source in zip(new._by_row(), self._by_row(), strict=True):
            torch.index_select(source, 1, rows, out=to)
        if self.selection is not None:
            with torch.inference_mode(False):
                new.selection = self.selection.take_rows(config, rows, new.k)
        if self.last_queries is not None:
            new.last_queries = self.last_queries[rows]
        return new

    def _by_row(self) -> list[Tensor]:
        used = self._pages * self.batch
        return [pool.array[:used].unflatten(0, (self._pages, self.batch)) for pool in self._pools]
