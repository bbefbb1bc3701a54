"""Peak memory while decoding, above the loaded model. Each measurement has a process of its own."""

from __future__ import annotations

import ctypes
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from sfi_cuda._tools.bench.models import Prompt, Source, Stepper
from sfi_cuda.config import Config

STEPS = 8
COLUMNS = {
    "context": ("Context", "{}"),
    "batch": ("Batch", "{}"),
    "mode": ("Mode", "{}"),
    "mib": ("MiB", "{:.0f}"),
}


def resident(field: str = "VmRSS") -> int:
    """Bytes, on Linux."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure(source: Source, config: Config | None, context: int, batch: int) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak, source, config, context, batch).result() / 2**20


def _peak(source: Source, config: Config | None, context: int, batch: int) -> int:
    stock = source.load()
    model, ids = source.twin(stock, config), torch.arange(1, 17)
    Stepper(model)(ids[None])  # mapped weights become resident
    loaded = start_over(source.device)
    stepper = Prompt(stock, ids, context - STEPS, STEPS, synthetic=True).stepper(model, batch)
    start_over(source.device)
    for token in ids[:STEPS]:
        stepper(token.expand(batch, 1))
    return peak(source.device) - loaded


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
