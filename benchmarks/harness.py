"""Interleaved timing, the machine's bandwidth, and result tables."""

from __future__ import annotations

import itertools
import platform
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

from sfi_cuda import _C
from sfi_cuda._timing import timer

CPU = torch.device("cpu")
Runs = dict[str, Callable[[], object]]


def hardware(device: torch.device = CPU) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return (
        f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads, "
        f"{_C.get_isa()} kernels, torch {torch.__version__}"
    )


class Machine:
    """Holds a gigabyte, to measure bandwidth on and to push everything else out of the caches."""

    def __init__(self, device: torch.device = CPU) -> None:
        self.device = device
        self._buffer = torch.ones(2**28, device=device)

    def streams(self) -> Runs:
        """Ways to move the gigabyte: a copy on CUDA, and on the CPU every fast way to read it."""
        halves = self._buffer.chunk(2)
        if self.device.type == "cuda":
            return {"copy": lambda: halves[0].copy_(halves[1])}
        return {
            "sum": self._buffer.sum,
            "dot": lambda: torch.dot(*halves),
            "gemv": lambda: self._buffer.view(-1, 2**12) @ self._buffer[: 2**12],
        }

    def bandwidth(self, times: Mapping[str, float]) -> float:
        return self._buffer.nbytes / min(times[name] for name in self.streams())

    def interleave(self, runs: Runs, rounds: int) -> dict[str, float]:
        """Median seconds of each run, from cold caches. They take turns, so drift hits all."""
        timers = {name: timer(run, self.device) for name, run in runs.items()}
        times: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(rounds + 1):
            for name, once in timers.items():
                self._buffer[: 2**27].sum()
                times[name].append(once())
        return {name: statistics.median(values[1:]) for name, values in times.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(row) + " |", flush=True)
    print(flush=True)
