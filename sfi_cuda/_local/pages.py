"""One layer's pages, in memory that grows with the longest row."""

from __future__ import annotations

import torch
from torch import Tensor

from sfi_cuda._core.layout import PAGE_SIZE, HeadShape, page_items
from sfi_cuda._core.memory import Reservation
from sfi_cuda._native.device import mark_static
from sfi_cuda.config import Config


def block_table(batch: int, pages: int, device: torch.device) -> Tensor:
    """Rows take their pages in turn, so a cache that grows only ever extends its memory."""
    numbers = torch.arange(pages * batch, dtype=torch.int32, device=device)
    return numbers.view(pages, batch).t().contiguous()


class LayerPages:
    """K, V, the keys' norms, and while it is wanted the sketch. An interrupt leaves them whole."""

    def __init__(
        self, shape: HeadShape, batch: int, device: torch.device, context: int, is_static: bool
    ) -> None:
        """`context` is the most tokens that a row is expected to have."""
        self.shape, self.device = shape, device
        self._batch, self._context, self._is_static = batch, context, is_static
        # The norms are kept in dense mode too, since the settings can change later.
        self._items, self._is_fine = page_items(Config(), shape), Config.fine_sketch
        self._pools: dict[str, Reservation] = {}
        self._pages = 0  # for each row

    def has_sketch(self, config: Config) -> bool:
        """Whether it keeps a sketch of the kind that `config` needs."""
        return "sketch" in self._pools and self._is_fine == config.fine_sketch

    def kv_bytes(self, pages: int | None = None) -> int:
        """One row's K and V, with its present number of pages or with `pages`."""
        page = sum(item.nbytes for name, item in self._items.items() if name.endswith("_cache"))
        return page * (self._pages if pages is None else pages)

    def reserve(self, pages: int) -> None:
        if pages <= self._pages:
            return
        if not self._pools or pages * self._batch > len(self._pools["k_cache"].array):
            names = list(self._pools) or [name for name in self._items if name != "sketch"]
            pools = {name: self._pool(name, self._capacity(pages) * self._batch) for name in names}
            for name, old in self._pools.items():
                pools[name].first(self._used).copy_(old.array[: self._used])
            self._pools = pools
        self._pages = pages

    def new_sketch(self, is_fine: bool) -> Reservation:
        """Drops the sketch, and gives room for one that `set_sketch` takes once it is filled."""
        self.set_sketch(None)
        self._items, self._is_fine = page_items(Config(fine_sketch=is_fine), self.shape), is_fine
        return self._pool("sketch", len(self._pools["k_cache"].array))

    def set_sketch(self, sketch: Reservation | None) -> None:
        if sketch is None:
            self._pools.pop("sketch", None)
        else:
            self._pools["sketch"] = sketch

    def buffers(self, **others: Reservation) -> dict[str, Tensor]:
        """Views of the pages in use, by their names in `ops.Layer`."""
        with torch.inference_mode(False):
            views = {
                name: self._items[name].view(pool.first(self._used)).detach()
                for name, pool in (self._pools | others).items()
            }
        return {name: mark_static(x) for name, x in views.items()} if self._is_static else views

    def take_rows(self, rows: Tensor, dtype: torch.dtype | None = None) -> LayerPages:
        """A copy of these rows, which may repeat. With `dtype`, K and V are converted."""
        shape = self.shape._replace(dtype=dtype or self.shape.dtype)
        new = LayerPages(shape, len(rows), self.device, self._context, self._is_static)
        new.reserve(self._pages)
        if "sketch" in self._pools:
            new.set_sketch(new.new_sketch(self._is_fine))
        rows = rows.to(self.device)
        for name in self._pools:
            source, target = self._by_row(name), new._by_row(name)
            torch.index_select(source.to(target.dtype), 1, rows, out=target)
        return new

    @property
    def _used(self) -> int:
        return self._pages * self._batch

    def _by_row(self, name: str) -> Tensor:
        return (
            self._pools[name]
            .first(self._used)
            .view(self._pages, self._batch, self._items[name].size)
        )

    def _capacity(self, pages: int) -> int:
        if self._is_static or self.device.type != "cpu":
            return pages
        # Address space is free, so reserve the whole context.
        return max(2 * pages, self._context // PAGE_SIZE)

    def _pool(self, name: str, count: int) -> Reservation:
        item = self._items[name]
        with torch.inference_mode(False):
            return Reservation(count, (item.size,), item.dtype, self.device)
