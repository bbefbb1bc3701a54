"""One layer's pages. An interrupt leaves them whole."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from sfi_cuda._core.layer import Layer
from sfi_cuda._core.layout import HeadShape, page_items
from sfi_cuda._core.memory import Reservation
from sfi_cuda._local.table import Ints
from sfi_cuda._native.device import ints, mark_static
from sfi_cuda.config import Config

_PIECE = 64  # pages that a conversion holds twice


class LayerPages:
    """K and V with their scales, the keys' norms, and while it is wanted the sketch."""

    def __init__(self, shape: HeadShape, device: torch.device, capacity: int) -> None:
        self.shape, self.device = shape, device
        # The norms are kept in dense mode too, since the settings can change later.
        self._items, self._is_fine = page_items(Config(), shape), Config.fine_sketch
        self._rooms = {name: self._room(name, capacity) for name in self._items if name != "sketch"}

    @property
    def capacity(self) -> int:
        return len(self._rooms["k_cache"].array)

    @property
    def sketch_is_fine(self) -> bool | None:
        """None without a sketch."""
        return self._is_fine if "sketch" in self._rooms else None

    @staticmethod
    def kv_bytes(shape: HeadShape) -> int:
        """Of one page."""
        items = page_items(Config(budget=None), shape)
        return sum(item.nbytes for item in items.values())

    def arrays(self) -> dict[str, Tensor]:
        """Each is [capacity, size]."""
        return {name: room.array for name, room in self._rooms.items()}

    def buffers(self, is_static: bool = False, **others: Reservation) -> dict[str, Tensor]:
        """By their names in `ops.Layer`."""
        with torch.inference_mode(False):
            views = {
                name: self._items[name].view(room.array).detach()
                for name, room in (self._rooms | others).items()
            }
        return {name: mark_static(x) for name, x in views.items()} if is_static else views

    def expect(self, count: int) -> None:
        """Says that the first pages are, or soon will be, mostly full."""
        for room in self._rooms.values():
            room.expect(count)

    def grow(self, capacity: int, used: int, filled: int) -> None:
        """Keeps the first `used` pages. `filled` is for `expect`."""
        rooms = {name: self._room(name, capacity) for name in self._rooms}
        for name, old in self._rooms.items():
            rooms[name].expect(filled)
            rooms[name].array[:used] = old.array[:used]
        self._rooms = rooms

    def copy(self, sources: Ints, targets: Ints) -> None:
        for array in self.arrays().values():
            for first in range(0, len(sources), _PIECE):
                piece = slice(first, first + _PIECE)
                array[self._there(targets[piece])] = array[self._there(sources[piece])]

    def are_equal(self, pages: Ints, others: Ints) -> Tensor:
        """For each pair, whether all that its tokens have stored is the same, bit for bit."""
        is_equal = torch.ones(len(pages), dtype=torch.bool, device=self.device)
        for name, array in self.arrays().items():
            for first in range(0, len(pages) if name != "sketch" else 0, _PIECE):
                piece, raw = slice(first, first + _PIECE), array.view(torch.int32)
                a, b = (raw[self._there(x[piece])] for x in (pages, others))
                is_equal[piece] &= (a == b).all(1)
        return is_equal

    def release(self, pages: Ints) -> None:
        """`pages` ascend, and no table names them."""
        for run in np.split(pages, np.flatnonzero(np.diff(pages) > 1) + 1) if len(pages) else ():
            for room in self._rooms.values():
                room.release(int(run[0]), int(run[-1]) + 1)

    def take(self, pages: Ints, capacity: int, filled: int) -> LayerPages:
        """A copy of these pages, numbered from 0."""
        new = LayerPages(self.shape, self.device, capacity)
        if self.sketch_is_fine is not None:
            new.set_sketch(new.new_sketch(self._is_fine))
        new.expect(filled)
        index, targets = self._there(pages), new.arrays()
        for name, array in self.arrays().items():
            torch.index_select(array, 0, index, out=targets[name][: len(pages)])
        return new

    def converted(self, shape: HeadShape, pages: Ints, filled: int) -> LayerPages:
        """These pages under the same numbers in another dtype, without the sketch."""
        new = LayerPages(shape, self.device, self.capacity)
        new.expect(filled)
        source, target = Layer(0, self.shape, self.buffers()), Layer(0, shape, new.buffers())
        for piece in self._there(pages).split(_PIECE):
            target.copy_pages(source, piece)
        return new

    def new_sketch(self, is_fine: bool) -> Reservation:
        """Drops the sketch, and gives room for one that `set_sketch` takes once it is filled."""
        self.set_sketch(None)
        self._items, self._is_fine = page_items(Config(fine_sketch=is_fine), self.shape), is_fine
        return self._room("sketch", self.capacity)

    def set_sketch(self, sketch: Reservation | None) -> None:
        if sketch is None:
            self._rooms.pop("sketch", None)
        else:
            self._rooms["sketch"] = sketch

    def _there(self, pages: Ints) -> Tensor:
        return ints(pages.tolist(), self._rooms["k_cache"].array)

    def _room(self, name: str, count: int) -> Reservation:
        item = self._items[name]
        with torch.inference_mode(False):
            return Reservation(count, (item.size,), item.dtype, self.device)
