"""Refuses growth that the machine has no memory for."""

from __future__ import annotations

import re
import sys
from pathlib import Path

import torch


def require_room(size: int, device: torch.device) -> None:
    """Linux hands out any address space, and kills the process that then writes too much of it."""
    if device.type == "cpu" and size > 0 and size > (free := _free_bytes()):
        raise MemoryError(
            f"the KV cache cannot grow by {size >> 20} MiB: {free >> 20} MiB of memory are free"
        )


def _free_bytes() -> int:
    """The free memory of the machine, or of the tightest control group around this process."""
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
