"""Times one call on the CPU or on CUDA."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch


def timer(run: Callable[[], object], device: torch.device) -> Callable[[], float]:
    """A function that runs `run` once more and returns its seconds.

    On CUDA it replays a graph between two events, so the host's launch time is not counted.
    """
    if device.type != "cuda":

        def on_cpu() -> float:
            start = time.perf_counter()
            run()
            return time.perf_counter() - start

        return on_cpu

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
