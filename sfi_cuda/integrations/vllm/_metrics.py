"""Prometheus metrics, which the server sets whenever it logs its own statistics."""

from __future__ import annotations

from collections import Counter
from functools import cache, partial

from prometheus_client import Gauge

_KINDS = ("slow", "fast", "dense")


class Metrics:
    """All are gauges: each API server asks for the same totals, which counters would add up."""

    def __init__(self) -> None:
        gauge = partial(Gauge, multiprocess_mode="mostrecent")
        self._steps = gauge("sfi_cuda:decode_steps", "Rows' steps since the start.", ["kind"])
        self._slotless = gauge("sfi_cuda:slotless_steps", "Steps that found no free slot.")
        self._fast = gauge("sfi_cuda:fast_step_share", "Of the latest interval with steps.")
        self._read = gauge("sfi_cuda:cache_read_share", "Of the latest interval with steps.")
        self._before: Counter[str] = Counter()

    def update(self, stats: dict[str, int]) -> None:
        totals = Counter(stats)
        new, self._before = totals - self._before, totals
        for kind in _KINDS:
            self._steps.labels(kind).set(totals[f"{kind}_steps"])
        self._slotless.set(totals["slotless_steps"])
        if steps := sum(new[f"{kind}_steps"] for kind in _KINDS):
            self._fast.set(new["fast_steps"] / steps)
            self._read.set(new["bytes_read"] / new["dense_bytes"])


metrics = cache(Metrics)
