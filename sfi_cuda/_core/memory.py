"""Arrays that grow without moving."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys

import torch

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
        self._huge_bytes = 0
        # Neighbouring maps with the same advice merge, and a process may have only 65,530.
        self._advise("MADV_NOHUGEPAGE", 0, len(self._map))

    def expect(self, count: int) -> None:
        """Says that the caller fills the first items.

        Huge pages read faster, but come whole at the first write. So only full ones are asked for.
        """
        whole = count * self._item_bytes // _HUGE_PAGE * _HUGE_PAGE
        if self._map is not None and whole > self._huge_bytes:
            self._advise("MADV_HUGEPAGE", self._start, self._start + whole)
            self._huge_bytes = whole

    def release(self, first: int, end: int) -> None:
        """On the CPU, gives the memory of these items back. Their contents are lost."""
        if self._map is not None:
            start, stop = (self._start + i * self._item_bytes for i in (first, end))
            self._advise(
                "MADV_DONTNEED", start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
            )

    def _advise(self, advice: str, start: int, stop: int) -> None:
        if self._map is not None and hasattr(mmap, advice) and start < stop:
            with contextlib.suppress(OSError):
                self._map.madvise(getattr(mmap, advice), start, stop - start)
