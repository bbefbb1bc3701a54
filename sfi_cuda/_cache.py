"""One layer's paged cache, and its selection and its sketch."""

from __future__ import annotations

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_cuda._memory import Reservation, lasting
from sfi_cuda.config import Config
from sfi_cuda.ops import SKETCH_TOKENS, Packed, sketch_words

PAGE_SIZE = SKETCH_TOKENS  # so that one table serves the cache and its sketch


def block_table(batch: int, tokens: int, device: torch.device) -> Tensor:
    """Rows take their pages in turn, so a cache that grows only ever extends its memory."""
    pages = -(-tokens // PAGE_SIZE)
    numbers = torch.arange(pages * batch, dtype=torch.int32, device=device)
    return numbers.view(pages, batch).t().contiguous()


class Selection(NamedTuple):
    indices: Tensor
    counts: Tensor
    packed: Packed | None

    def tensors(self) -> list[Tensor]:
        buffers = self.packed[:2] if self.packed else ()
        return [x for x in (self.indices, self.counts, *buffers) if x is not None]

    def clear(self) -> None:
        self.indices.fill_(-1)
        self.counts.zero_()


class LayerCache:
    """K, V and the keys' norms, as [pages, page_size, kv_heads, ...] views of head-major pages."""

    def __init__(self, like: Tensor, v_dim: int | None, expected: int, fixed: bool) -> None:
        """`like` is [batch, n, kv_heads, head_dim]. With `v_dim` it is an MLA latent."""
        self.batch, _, self.heads, self.dim = like.shape
        self.dtype, self.device, self.v_dim = like.dtype, like.device, v_dim
        self._halves = 1 if v_dim else 2
        self.selection: Selection | None = None
        self.last_queries: Tensor | None = None
        self.records: Tensor | None = None
        """The sketch, while every step keeps it up to date."""
        self._sketch: Reservation | None = None
        self._expected, self._fixed = expected, fixed
        self._pools: list[Reservation] = []
        self._pages = 0  # for each row
        self._page_bytes = PAGE_SIZE * self.heads * self._halves * self.dim * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return self._pages * self._page_bytes

    def growth(self, tokens: int) -> int:
        """The bytes of K and V that `reserve` would add."""
        return (-(-tokens // PAGE_SIZE) - self._pages) * self.batch * self._page_bytes

    def reserve(self, tokens: int) -> None:
        pages = -(-tokens // PAGE_SIZE)
        if pages <= self._pages:
            return
        with torch.inference_mode(False):
            if not self._pools or pages * self.batch > len(self._pools[0].array):
                self._move(self._capacity(pages))
            *kv, self.norms = (self._view(pool, pages * self.batch) for pool in self._pools)
        self.k = kv[0]
        self.v: Tensor | int = self.v_dim or kv[1]
        self._pages = pages
        if self._sketch is not None:
            self.keep_sketch(self._sketch)

    def new_sketch(self, count: int | None = None) -> Reservation:
        item = (self.heads, sketch_words(self.dim))
        with torch.inference_mode(False):
            return Reservation(count or len(self._pools[0].array), item, torch.int32, self.device)

    def keep_sketch(self, sketch: Reservation | None) -> None:
        self._sketch, self.records = sketch, None
        if sketch is not None:
            with torch.inference_mode(False):
                self.records = self._lasting(sketch.first(self._pages * self.batch))

    def select_with(self, config: Config) -> Selection:
        """The layer's selection, which starts empty."""
        if self.selection is None:
            shape = (self.batch, self.heads, config.sink + config.selected)
            with torch.inference_mode(False):
                indices = lasting(self.k.new_full(shape, -1, dtype=torch.int32))
                counts, packed = lasting(indices.new_zeros(shape[:2])), None
                if config.pack:
                    k, *v = (self._view(p, self.batch) for p in self._kv(self.batch, shape[2]))
                    packed = Packed(k, v[0] if v else None, counts)
            self.selection = Selection(indices, counts, packed)
        return self.selection

    def read(self, row: int, length: int) -> list[Tensor]:
        """A copy of one row's K, and V if there is one, each [kv_heads, length, head_dim]."""
        pages = (pool[: -(-length // PAGE_SIZE), row] for pool in self._by_row()[:-1])
        return [x.transpose(0, 1).flatten(1, 2)[:, :length] for x in pages]

    def take_rows(self, config: Config, rows: Tensor) -> LayerCache:
        """A new cache of these rows, which may repeat."""
        rows = rows.to(self.device)
        new = copy.copy(self)
        new.batch, new._pools, new._pages, new.selection = len(rows), [], 0, None
        new.keep_sketch(None)
        new.reserve(self._pages * PAGE_SIZE)
        for to, source in zip(new._by_row(), self._by_row(), strict=True):
            torch.index_select(source, 1, rows, out=to)
        if self.records is not None:
            new.keep_sketch(sketch := new.new_sketch())
            to = sketch.array[: self._pages * new.batch].unflatten(0, (-1, new.batch))
            torch.index_select(self.records.unflatten(0, (-1, self.batch)), 1, rows, out=to)
        if self.selection is not None:
            tensors = new.select_with(config).tensors()
            for to, source in zip(tensors, self.selection.tensors(), strict=True):
                to.copy_(source[rows])
        if self.last_queries is not None:
            new.last_queries = self.last_queries[rows]
        return new

    def _capacity(self, pages: int) -> int:
        if self._fixed:
            return pages
        if self.device.type == "cpu":  # address space is free: reserve the model's whole context
            return max(2 * pages, self._expected // PAGE_SIZE)
        return pages + max(pages // 8, 1024 // PAGE_SIZE)

    def _kv(self, count: int, tokens: int) -> list[Reservation]:
        item = (self.heads, tokens, self.dim)
        return [Reservation(count, item, self.dtype, self.device) for _ in range(self._halves)]

    def _view(self, pool: Reservation, count: int) -> Tensor:
        return self._lasting(pool.first(count).transpose(1, 2))

    def _lasting(self, view: Tensor) -> Tensor:
        return lasting(view.detach()) if self._fixed else view

    def _move(self, capacity: int) -> None:
        count, used = capacity * self.batch, self._pages * self.batch
        norms = Reservation(count, (self.heads, PAGE_SIZE), torch.float32, self.device)
        pools = [*self._kv(count, PAGE_SIZE), norms]
        for new, old in zip(pools, self._pools, strict=False):
            new.first(used).copy_(old.array[:used])
        if self._sketch is not None:
            sketch = self.new_sketch(count)
            sketch.first(used).copy_(self._sketch.array[:used])
            self._sketch = sketch
        self._pools = pools

    def _by_row(self) -> list[Tensor]:
        used = self._pages * self.batch
        return [pool.array[:used].unflatten(0, (self._pages, self.batch)) for pool in self._pools]
