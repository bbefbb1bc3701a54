"""Arrays that grow without moving."""

from __future__ import annotations

import contextlib
import math
import mmap
import re
import sys
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

_HUGE_PAGE = 2**21
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def lasting(tensor: Tensor) -> Tensor:
    """Tells torch.compile that this tensor keeps its address, so a CUDA graph may write to it."""
    torch._dynamo.mark_static_address(tensor)
    return tensor


def require_room(size: int, device: torch.device) -> None:
    """Linux hands out any address space, and kills the process that then writes too much of it."""
    if device.type == "cpu" and size > 0 and size > (free := _free_bytes()):
        raise MemoryError(
            f"the KV cache cannot grow by {size >> 20} MiB: {free >> 20} MiB of memory are free"
        )


def _free_bytes() -> int:
    """Of the machine, or of the tightest control group around this process."""
    machine = _numbers(Path("/proc/meminfo"))
    free = 1024 * (machine.get("MemAvailable", sys.maxsize) + machine.get("SwapFree", 0))
    for version_1, name in re.findall(
        r"^\d+:(memory)?:(.*)", _text(Path("/proc/self/cgroup")), re.M
    ):
        for group in (Path(name), *Path(name).parents):
            folder = Path(f"/sys/fs/cgroup/{version_1}{group}")
            stat = _numbers(folder / "memory.stat")
            limit = stat.get("hierarchical_memory_limit") or _numbers(folder / "memory.max").get("")
            if limit:
                free = min(free, limit - stat.get("total_rss", stat.get("anon", 0)))
    return max(free, 0)


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(x) for name, x in re.findall(r"^([A-Za-z_]*):? *(\d+)", _text(path), re.M)}


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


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
