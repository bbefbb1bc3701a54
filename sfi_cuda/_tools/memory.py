"""The memory that this process uses."""

from __future__ import annotations

import ctypes
import re
from pathlib import Path

import torch


def resident(field: str = "VmRSS") -> int:
    """Bytes, on Linux."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def peak(device: torch.device) -> int:
    """The most bytes in use since `start_over`."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else resident("VmHWM")


def start_over(device: torch.device) -> int:
    """Forgets the peak so far, and returns the bytes in use."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return torch.cuda.memory_allocated(device)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident()
