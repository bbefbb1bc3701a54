"""A worker's statistics, for the server's metrics and for the log."""

from __future__ import annotations

import time
from typing import Any

from vllm.logger import init_logger

from sfi_cuda import ops
from sfi_cuda._core.stats import Stats
from sfi_cuda._serving.requests import Requests

logger = init_logger("vllm.sfi_cuda")
_LOG_SECONDS = 10


class Report:
    """Its methods wait for the device, so a decode step never calls them."""

    def __init__(self, state: Requests, writes_log: bool) -> None:
        self._state, self.writes_log = state, writes_log
        self._logged, self._next_log = Stats(), 0.0
        self.fault: ValueError | None = None
        """What the kernels found while `counts` was asked. The next step must raise it."""

    def counts(self) -> dict[str, Any]:
        try:
            ops.check_faults()
        except ValueError as fault:  # Raised here, it would end only the server's logging.
            self.fault = fault
        state = self._state
        *_, bytes_read, dense_bytes = state.tally.sums.tolist()
        stats = state.tally.stats()
        names = ("slow_steps", "fast_steps", "dense_steps", "kv_read_fraction")
        return {name: getattr(stats, name) for name in names} | {
            "requests": len(state.running),
            "slotless_steps": state.slotless_steps,
            "bytes_read": bytes_read,
            "dense_bytes": dense_bytes,
        }

    def log(self, always: bool) -> None:
        if not always and time.monotonic() < self._next_log:
            return
        self._next_log = time.monotonic() + _LOG_SECONDS
        ops.check_faults()
        stats = self._state.tally.stats()
        steps = max(stats.slow_steps + stats.fast_steps + stats.dense_steps, 1)
        if self.writes_log and (always or stats != self._logged):
            logger.info(
                "SFI since the start: %.1f%% fast steps, %.1f%% slow, %.1f%% of the cache read; "
                "%d requests hold state",
                *(100 * x for x in (stats.fast_steps / steps, stats.slow_steps / steps)),
                *(100 * stats.kv_read_fraction, len(self._state.running)),
            )
        self._logged = stats
