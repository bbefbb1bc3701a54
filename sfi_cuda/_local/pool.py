"""The pages of all layers, which a cache shares with its copies.

Copies may run on different threads. Their steps write only to pages of their own and take no lock.
All else holds `LOCK`. Growing moves the pages of every user, so it waits for none: a cache that
finds another in mid-step moves out to a pool of its own instead. So does one that needs the pages
in another form.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from weakref import WeakMethod, WeakSet

import numpy as np
import torch

from sfi_cuda._core.free_memory import require_room
from sfi_cuda._core.layout import PAGE_SIZE, HeadShape
from sfi_cuda._local.pages import LayerPages
from sfi_cuda._local.table import Assignment, Ints, compacted, named_pages
from sfi_cuda._lock import LOCK

# Rows of fewer tokens leave much of their pages unwritten, which huge pages would make resident.
_LONG_ROW = 4 * PAGE_SIZE
_LEAST_SPARE = 8  # pages


class _Pool:
    def __init__(self, layers: dict[int, LayerPages], extent: int) -> None:
        self.layers = layers
        self.extent = extent
        """No page from here on has been used."""
        self.users: WeakSet[Lease] = WeakSet()


class Lease:
    """One cache's pages. Its methods need `LOCK`, and can be repeated if they fail."""

    def __init__(
        self, batch: int, is_static: bool, on_move: Callable[..., None], like: Lease | None = None
    ) -> None:
        """`on_move` is a method, which is called after one layer's arrays have moved, or all."""
        self.table: Ints = np.full((batch, 0), -1) if like is None else like.table
        self._pool: _Pool = _Pool({}, 0) if like is None else like._pool
        self._is_static, self._on_move = is_static, WeakMethod(on_move)
        self._width: int = 0 if like is None else like._width
        self.is_stepping = False
        """The owner sets this before it looks at `may_move`, and a grower the other way round."""
        self.may_move = True
        """Whether the arrays may have moved since the owner last cleared this."""
        self._pool.users.add(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Its copies may live on for long. When Python exits, this module's names are gone."""
        if is_finalizing() or "_pool" not in vars(self):  # An interrupt can cut `__init__` short.
            return
        with LOCK:
            if self._others():
                self._release(self.table, [])

    @property
    def layers(self) -> dict[int, LayerPages]:
        return self._pool.layers

    @property
    def pool_pages(self) -> int:
        return self._pool.extent

    def other_tables(self) -> list[Ints]:
        return [user.table for user in self._others()]

    def shares_pages(self) -> bool:
        return bool(self._others()) or len(named_pages(self.table)) < (self.table >= 0).sum()

    def page_bytes(self, device: torch.device | None = None) -> int:
        """What one more page takes, in all layers or in those on `device`."""
        there = [x for x in self.layers.values() if device in (None, x.device)]
        return self._resident(sum(a[:1].nbytes for x in there for a in x.arrays().values()))

    def is_wasteful(self, table: Ints) -> bool:
        """Whether it is alone in a pool that is far larger than its own table and this one need."""
        needed = len(named_pages(table, self.table)) + _LEAST_SPARE
        return not (self._is_static or self._others()) and self._pool.extent > 2 * needed

    def apply(self, new: Assignment, width: int) -> bool:
        """Takes the table, for rows of up to `width` tokens. It is False after moving out."""
        pool, self._width = self._pool, width
        extent = int(new.table.max(initial=-1)) + 1
        if self.is_wasteful(new.table):
            self.move_out()
            return False
        self._require_room(extent - pool.extent)
        if any(x.capacity < extent for x in pool.layers.values()) and not self._grow(extent):
            self.move_out()
            return False
        pool.extent = max(pool.extent, extent)
        for pages in pool.layers.values():
            pages.expect(self._filled(pool.extent))
            pages.copy(new.sources, new.targets)
        self.table = new.table
        return True

    def share_equal_pages(self, before: Ints, after: Ints) -> None:
        """Rows of one length share the pages that a prompt has filled alike. These are lengths."""
        column = np.arange(self.table.shape[1])
        rows, columns = np.nonzero(
            (before[:, None] // PAGE_SIZE <= column) & (column < after[:, None] // PAGE_SIZE)
        )
        if len(set(after)) == len(after) or not len(rows):
            return
        # The last layer's key norms find the candidates, and all layers then decide.
        pages, last = self.table[rows, columns], self.layers[max(self.layers)]
        norms = last.arrays()["key_norms"][pages.tolist()].view(torch.int32).cpu().numpy()
        marks = np.column_stack([columns, after[rows], norms])
        _, firsts, kinds = np.unique(marks, axis=0, return_index=True, return_inverse=True)
        leaders = pages[firsts[kinds.ravel()]]
        later = np.flatnonzero(leaders != pages)
        for layer in self.layers.values():
            later = later[layer.are_equal(pages[later], leaders[later]).cpu().numpy()]
        old, table = self.table, self.table.copy()
        table[rows[later], columns[later]] = leaders[later]
        self.table = table
        self._release(old, [table])

    def move_out(self) -> None:
        """Copies its pages to a pool of its own."""
        table, pages = compacted(self.table)
        self._require_room(len(pages))
        layers = {
            number: x.take(pages, self._capacity(len(pages), x.device), self._filled(len(pages)))
            for number, x in self.layers.items()
        }
        old, new = self._pool, _Pool(layers, len(pages))
        new.users.add(self)
        self.may_move = True
        self._pool, self.table = new, table
        old.users.discard(self)
        self._moved()

    def make_private(self) -> None:
        if self._others():
            self.move_out()

    def add_layer(self, number: int, shape: HeadShape, device: torch.device, depth: int) -> None:
        """The first layer checks that there is room for `depth` like it."""
        extent = self._pool.extent
        if not self.layers:
            require_room(self._resident(depth * extent * LayerPages.kv_bytes(shape)), device)
        pages = LayerPages(shape, device, self._capacity(extent, device))
        pages.expect(self._filled(extent))
        self.layers[number] = pages

    def convert_layer(self, number: int, shape: HeadShape) -> None:
        """The pool must be private."""
        old, pages = self.layers[number], named_pages(self.table)
        require_room(self._resident(len(pages) * LayerPages.kv_bytes(shape)), old.device)
        self.layers[number] = old.converted(shape, pages, self._filled(self._pool.extent))

    def _others(self) -> list[Lease]:
        return [user for user in self._pool.users if user is not self and user._pool is self._pool]

    def _release(self, table: Ints, kept: list[Ints]) -> None:
        unused = np.setdiff1d(
            named_pages(table), named_pages(table[:0], *kept, *self.other_tables())
        )
        for pages in self.layers.values():
            pages.release(unused)

    def _grow(self, extent: int) -> bool:
        """It goes layer by layer, so that the cache is never there twice."""
        others = self._others()
        for user in (self, *others):
            user.may_move = True
        if any(user.is_stepping for user in others):
            return False
        for number, pages in self.layers.items():
            if pages.capacity < extent:
                pages.grow(
                    self._capacity(extent, pages.device), self._pool.extent, self._filled(extent)
                )
                for user in (self, *others):
                    user._moved(number)
        return True

    def _moved(self, *number: int) -> None:
        if (on_move := self._on_move()) is not None:
            on_move(*number)

    def _require_room(self, pages: int) -> None:
        for device in {x.device for x in self.layers.values()} if pages > 0 else ():
            require_room(pages * self.page_bytes(device), device)

    def _capacity(self, extent: int, device: torch.device) -> int:
        """On the CPU, spare pages are only address space."""
        if self._is_static or device.type != "cpu":
            return extent
        return extent + max(extent // 2, _LEAST_SPARE)

    def _filled(self, extent: int) -> int:
        return extent if self._width >= _LONG_ROW else 0

    def _resident(self, size: int) -> int:
        return size * min(self._width, PAGE_SIZE) // PAGE_SIZE
