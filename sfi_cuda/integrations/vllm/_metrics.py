"""Prometheus metrics, which the server sets whenever it logs its own statistics."""

from __future__ import annotations

import asyncio
from collections import Counter
from functools import cache, partial, wraps
from typing import Any

from prometheus_client import Gauge
from vllm.v1.engine.async_llm import AsyncLLM

from sfi_cuda.integrations.vllm import is_asked_for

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

    def update(self, totals: Counter[str]) -> None:
        new, self._before = totals - self._before, totals
        for kind in _KINDS:
            self._steps.labels(kind).set(totals[f"{kind}_steps"])
        self._slotless.set(totals["slotless_steps"])
        if steps := sum(new[f"{kind}_steps"] for kind in _KINDS):
            self._fast.set(new["fast_steps"] / steps)
            self._read.set(new["bytes_read"] / new["dense_bytes"])


_metrics = cache(Metrics)


def add_up(engines: list[list[dict[str, int]]]) -> Counter[str]:
    """Takes each worker's `sfi_stats`. An engine's workers share its steps, and split its bytes."""
    totals: Counter[str] = Counter()
    for workers in engines:
        for name in (*(f"{kind}_steps" for kind in _KINDS), "slotless_steps"):
            totals[name] += max(worker[name] for worker in workers)
        for name in ("bytes_read", "dense_bytes"):
            totals[name] += sum(worker[name] for worker in workers)
    return totals


@cache
def hook_server() -> None:
    do_log_stats = AsyncLLM.do_log_stats

    @wraps(do_log_stats)
    async def with_metrics(self: Any) -> None:
        await do_log_stats(self)
        if is_asked_for(self.vllm_config):
            # `collective_rpc` would give only the first engine's.
            core, call = self.engine_core, ("collective_rpc", "sfi_stats")
            calls = (core._call_utility_async(*call, engine=x) for x in core.core_engines)
            _metrics().update(add_up(await asyncio.gather(*calls)))

    AsyncLLM.do_log_stats = with_metrics
