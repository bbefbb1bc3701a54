"""Arrays that grow without moving."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
from typing import NoReturn

import torch
from torch import Tensor

_HUGE_PAGE = 2**21
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Reservation:
    """Room for `capacity` items. On the CPU it is address space: memory comes as it is written."""

    def __init__(
        self, capacity: int, item: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._item_bytes = math.prod(item) * dtype.itemsize
        self._map: mmap.mmap | None = None
        if device.type != "cpu":
            self.array = torch.empty((capacity, *item), dtype=dtype, device=device)
            return
        size = capacity * self._item_bytes
        try:
            self._map = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        except OSError as error:
            raise MemoryError(f"the KV cache cannot reserve {size} bytes: {error}") from error
        raw = torch.frombuffer(self._map, dtype=torch.uint8)
        self._start = -raw.data_ptr() % _HUGE_PAGE
        self.array = raw[self._start : self._start + size].view(dtype).view(capacity, *item)

    def first(self, count: int) -> Tensor:
        """The first items, which the caller is about to fill."""
        whole = count * self._item_bytes // _HUGE_PAGE * _HUGE_PAGE
        if self._map is not None and whole and hasattr(mmap, "MADV_HUGEPAGE"):
            # Huge pages read faster. Asking only for full ones wastes no memory.
            with contextlib.suppress(OSError):
                self._map.madvise(mmap.MADV_HUGEPAGE, self._start, whole)
        return self.array[:count]

    def __reduce__(self) -> NoReturn:
        raise TypeError("a paged cache cannot be pickled: store its layers' keys and values")
