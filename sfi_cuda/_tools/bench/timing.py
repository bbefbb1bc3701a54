"""The one timing harness: calls on the CPU or on CUDA, taking turns, and the machine's limits."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import TypeVar

import torch

from sfi_cuda._native import kernels

# Untimed decode steps: half of the usual run of fast ones. Timing from a fresh selection would
# count too few slow steps.
WARM_UP = 20

Key = TypeVar("Key", bound=Hashable)
Runs = dict[str, Callable[[], object]]


def wall_time(run: Callable[[], object], device: torch.device) -> float:
    """Seconds, with the host's share."""
    wait = partial(torch.get_device_module(device).synchronize, device)
    wait()
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


def timer(run: Callable[[], object], device: torch.device) -> Callable[[], float]:
    """A function that runs `run` once more and returns its seconds.

    On CUDA it replays a graph between two events, so the host's launch time is not counted.
    """
    if device.type != "cuda":
        return partial(wall_time, run, device)

    with torch.cuda.device(device):
        run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
            run()

    def on_cuda(_keeps_its_tensors_alive: object = run) -> float:
        with torch.cuda.device(device):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # Empties the L2 cache, and keeps the device busy until all three below are queued.
            torch.ones(2**28, device=device).sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3

    return on_cuda


class Machine:
    """Holds a gigabyte, to measure bandwidth on and to push everything else out of the caches."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._square = 8192 if device.type == "cuda" else 1024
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

    def products(self, dtype: torch.dtype) -> Runs:
        """Matrix products in `dtype` and in fp32, which some processors do faster.

        On the CPU our own kernel takes `dtype`, since torch's is slow on many processors.
        """
        square = torch.randn(self._square, self._square, device=self.device)
        own, multiply = square.to(dtype), kernels._linear if square.is_cpu else None
        narrow = partial(multiply, own, own, None, None) if multiply else partial(own.mm, own.T)
        return {"matmul in fp32": partial(square.mm, square.T), "matmul": narrow}

    def limits(self, seconds: Mapping[str, float]) -> tuple[float, float]:
        """Bytes and flops a second, from the times of `streams` and, if they ran, `products`."""
        flops = 2 * self._square**3
        rates = [flops / x for name, x in seconds.items() if name.startswith("matmul")]
        fastest = min(seconds[name] for name in self.streams())
        return self._buffer.nbytes / fastest, max(rates, default=torch.inf)

    def evict(self) -> None:
        self._buffer[: 2**27].sum()

    def interleave(self, runs: Mapping[Key, Callable[[], object]], rounds: int) -> dict[Key, float]:
        """Median seconds of each run, from cold caches. They take turns, so drift hits all."""
        timers = {key: timer(run, self.device) for key, run in runs.items()}
        times: dict[Key, list[float]] = {key: [] for key in runs}
        for _ in range(rounds + 1):
            for key, once in timers.items():
                self.evict()
                times[key].append(once())
        return {key: statistics.median(values[1:]) for key, values in times.items()}
