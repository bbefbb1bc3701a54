"""A whole model's decode steps. Each row is fed another part of a text, so that slow and fast rows
mix as they do in use, and the modes take turns."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from torch import Tensor

import sfi_cuda
from sfi_cuda._native import extension
from sfi_cuda._tools import loading
from sfi_cuda._tools.bench.engine import Engine, job_for
from sfi_cuda._tools.bench.prompt import Prompt, pages_of
from sfi_cuda._tools.bench.report import Row
from sfi_cuda._tools.bench.static import on_fastest_backend
from sfi_cuda._tools.bench.timing import WARM_UP, wall_time
from sfi_cuda._tools.driver import Driver

# All steps of a dense mode cost the same, so it takes only every fourth turn.
_DENSE_TURN = 4

COLUMNS = {
    "context": ("Context", "{}"),
    "batch": ("Batch", "{}"),
    "mode": ("Mode", "{}"),
    "dtype": ("dtype", "{}"),
    "ms": ("ms", "{:.1f}"),
    "tokens_s": ("Tokens/s", "{:.1f}"),
    "over_stock": ("Over stock", "{:.2f}x"),
    "over_dense": ("Over fastest dense", "{:.2f}x"),
    "slow": ("Slow steps", "{:.1%}"),
    "read": ("Cache read", "{:.0%}"),
    "fast_ms": ("Fast step ms", "{:.1f}"),
    "controller": ("Controller", "{:.1%}"),
}


class _Local:
    def __init__(self, driver: Driver) -> None:
        self._driver, self.dense = driver, driver.config is None or driver.config.budget is None
        self.is_patched = driver.config is not None
        self._fast: list[tuple[float, float]] = []

    def step(self, ids: Tensor) -> float:
        model, native = self._driver.model, extension.kernel_seconds()
        before = 0 if self.dense else sfi_cuda.stats(model).fast_steps
        seconds = wall_time(partial(self._driver.feed, ids), model.device)
        if not self.dense and sfi_cuda.stats(model).fast_steps - before == len(ids):
            self._fast.append((seconds, 1 - (extension.kernel_seconds() - native) / seconds))
        return seconds

    def start_counting(self) -> None:
        self._fast.clear()
        for pages in pages_of(self._driver):
            pages.tally.reset()

    def figures(self) -> Row:
        row: Row = {"dtype": loading.name_of(self._driver.model.dtype)}
        if (stats := self._driver.stats()) is None:
            return row
        row["eager_steps"] = stats.eager_steps
        if self.dense:
            return row
        steps = stats.slow_steps + stats.fast_steps + stats.dense_steps
        row |= {"slow": stats.slow_steps / steps, "read": stats.kv_read_fraction}
        if self._fast:
            seconds, share = map(statistics.median, zip(*self._fast, strict=True))
            row |= {"fast_ms": seconds * 1e3, "controller": share}
        return row


class Decoding:
    def __init__(
        self,
        source: loading.Source,
        modes: dict[str, sfi_cuda.Config | None],
        engines: dict[str, str],
        settings: dict[str, Any],
        synthetic: bool,
    ) -> None:
        self._source, self._engines, self._settings = source, engines, settings
        self._models, self._synthetic = source.load(), synthetic
        stock = self._models.stock_driver(0, 1) if None in modes.values() else None
        self._drivers: dict[str, Any] = {
            mode: stock if config is None else self._models.driver(config, linear=mode != "paged")
            for mode, config in modes.items()
        }

    def measure(self, text: Tensor, context: int, batches: list[int], steps: int) -> Iterator[Row]:
        """The context counts the steps. The text's end is fed, and its start is the prompt."""
        steps += WARM_UP
        length = context - steps
        ids = text[:length]
        prompt = Prompt(self._models, ids, length, steps, self._synthetic)
        for batch in batches:
            with ExitStack() as stack:
                runners: dict[str, _Local | Engine] = {}
                for mode, empty in self._drivers.items():
                    if mode != "static":
                        runners[mode] = _Local(prompt.fill(empty, batch))
                if "static" in self._drivers:  # last, because it needs no room to spare
                    static = prompt.fill_static(self._drivers["static"], batch)
                    runners[on_fastest_backend(static, text[:batch, None])] = _Local(static)
                for name, command in self._engines.items():
                    job = job_for(self._source, length, context, batch)
                    job["settings"] = self._settings
                    engine = Engine(command, job)
                    runners[name] = stack.enter_context(closing(engine))
                fed = text[-batch * steps :].view(batch, steps)
                for row in _compare(runners, fed):
                    yield {"context": context, "batch": batch} | row


def compare_drivers(drivers: dict[str, Driver], tokens: Tensor) -> dict[str, Row]:
    """Times drivers that have read a prompt, on [batch, WARM_UP + steps] tokens."""
    for driver in (x for x in drivers.values() if x.config is not None):
        driver.context = partial(sfi_cuda.decoding, driver.model)  # as in `generate`
    rows = _compare({name: _Local(x) for name, x in drivers.items()}, tokens)
    return {row["mode"]: row for row in rows}


def _compare(runners: dict[str, _Local | Engine], fed: Tensor) -> Iterator[Row]:
    times: dict[str, list[float]] = {name: [] for name in runners}
    for step, ids in enumerate(fed.split(1, dim=1), -WARM_UP):
        for name, runner in runners.items():
            # Our dense modes need all of the warm-up to record their step.
            records = step < 0 and isinstance(runner, _Local) and runner.is_patched
            skips = step % _DENSE_TURN or step < -2 * _DENSE_TURN
            if runner.dense and skips and not records:
                continue
            if step == 0 and isinstance(runner, _Local):
                runner.start_counting()
            seconds = runner.step(ids)
            if step >= 0:
                times[name].append(seconds)
    mean = {name: statistics.mean(seconds) for name, seconds in times.items()}
    dense = min((mean[name] for name, x in runners.items() if x.dense), default=None)
    stock = min(
        (x for n, x in mean.items() if n.split(",")[0] in ("stock", "static")), default=None
    )
    for name, runner in runners.items():
        row: Row = {"mode": name, "ms": mean[name] * 1e3, "tokens_s": len(fed) / mean[name]}
        for key, base in (("over_stock", stock), ("over_dense", dense)):
            row[key] = base and base / mean[name]
        yield row | (runner.figures() if isinstance(runner, _Local) else {})
