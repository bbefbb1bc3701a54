"""The memory that a process uses."""

from __future__ import annotations

import ctypes
import re
from pathlib import Path

import torch


def resident(field: str = "VmRSS", process: int | str = "self") -> int:
    """Bytes, on Linux."""
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024


def forget_peak(process: int | str = "self") -> None:
    Path(f"/proc/{process}/clear_refs").write_text("5")


def trim() -> None:
    """Returns freed memory to the system."""
    ctypes.CDLL(None).malloc_trim(0)


def peak(device: torch.device) -> int:
    """The most bytes in use since `start_over`."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else resident("VmHWM")


def start_over(device: torch.device) -> int:
    """Forgets the peak so far, and returns the bytes in use."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return torch.cuda.memory_allocated(device)
    trim()
    forget_peak()
    return resident()
