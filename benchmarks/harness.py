"""Interleaved timing, the machine's read bandwidth, and result tables."""

from __future__ import annotations

import itertools
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

from sfi_cuda import _C


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return (
        f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads, "
        f"{_C.get_isa()} kernels, torch {torch.__version__}"
    )


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def interleave(
    runs: Mapping[str, Callable[[], object]], rounds: int, between: Callable[[], object]
) -> dict[str, float]:
    """Median seconds of each run. They take turns, so that drift of the machine hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            between()
            times[name].append(seconds(run))
    return {name: statistics.median(values[1:]) for name, values in times.items()}


class Memory:
    """A gigabyte, to measure read bandwidth on and to push everything else out of the caches."""

    def __init__(self) -> None:
        self.buffer = torch.ones(2**28)

    def readers(self) -> dict[str, Callable[[], object]]:
        """Ways to read it all. Which is fastest depends on the processor: take the best."""
        halves = self.buffer.chunk(2)
        return {
            "read: sum": self.buffer.sum,
            "read: dot": lambda: torch.dot(*halves),
            "read: gemv": lambda: self.buffer.view(-1, 2**12) @ self.buffer[: 2**12],
        }

    def bandwidth(self, times: Mapping[str, float]) -> float:
        return self.buffer.nbytes / min(times[name] for name in self.readers())

    def evict(self) -> None:
        self.buffer[: 2**27].sum()


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(row) + " |", flush=True)
    print(flush=True)
