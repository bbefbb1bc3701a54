"""Whole requests on real text: the wait for the first token, and for the last."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import Tensor

import sfi_cuda
from sfi_cuda._tools import loading, memory
from sfi_cuda._tools.bench.engine import Engine, job_for
from sfi_cuda._tools.bench.report import Row
from sfi_cuda._tools.driver import Driver

FOLLOW_UP_TOKENS = 32
_WARM_UP_TOKENS = 32

COLUMNS = {
    "prompt": ("Prompt", "{}"),
    "mode": ("Mode", "{}"),
    "dtype": ("dtype", "{}"),
    "first_s": ("First token s", "{:.2f}"),
    "last_s": ("Last token s", "{:.2f}"),
    "prompt_tokens_s": ("Prompt tokens/s", "{:.0f}"),
    "step_ms": ("Step ms", "{:.1f}"),
    "first_over_peer": ("First, over fastest peer", "{:.2f}x"),
    "last_over_peer": ("Last, over fastest peer", "{:.2f}x"),
    "follow_up_s": ("Follow-up s", "{:.2f}"),
    "extra_mib": ("Peak MiB above the cache", "{:.0f}"),
}


class _Clock:
    """A stopping criterion that only notes when each token is known."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self.seconds: list[float] = []
        self.tokens: list[int] = []

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        self.tokens.append(int(input_ids[0, -1]))  # A GPU has finished only now.
        self.seconds.append(time.perf_counter() - self._start)
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


class _Local:
    def __init__(self, empty: Driver) -> None:
        self._empty = empty

    def request(self, prompt: Tensor, new_tokens: int, follow_up: Tensor) -> Row:
        """The follow-up is a second question, which is added to the prompt and its answer."""
        driver, device = self._empty.fork(), self._empty.model.device
        memory.start_over(device)
        first = _timed(driver, prompt.tolist(), new_tokens)
        extra = memory.peak(device) - memory.start_over(device)
        second = _timed(driver, [*prompt.tolist(), *first.tokens, *follow_up.tolist()], 1)
        row = {"first_s": first.seconds[0], "last_s": first.seconds[-1]}
        return row | {"follow_up_s": second.seconds[0], "extra_mib": max(extra, 0) / 2**20}


def _timed(driver: Driver, ids: list[int], count: int) -> _Clock:
    options: dict[str, Any] = {"do_sample": False, "eos_token_id": None, "max_new_tokens": count}
    driver.generate(ids, stopping_criteria=[clock := _Clock()], **options)
    return clock


class Requests:
    def __init__(
        self,
        source: loading.Source,
        modes: dict[str, sfi_cuda.Config | None],
        engines: dict[str, str],
    ) -> None:
        self._source, self._modes, self._engines = source, modes, engines
        self._models = source.load()

    def measure(self, text: Tensor, length: int, new_tokens: int, rounds: int) -> Iterator[Row]:
        """The modes take turns, request by request. Each figure is the median of the rounds."""
        prompt, follow_up = text[:length], text[length : length + FOLLOW_UP_TOKENS]
        drivers = {
            mode: self._models.driver(config)
            if config
            else self._models.stock_driver(length, new_tokens)
            for mode, config in self._modes.items()
        }
        runners: dict[str, _Local | Engine] = {name: _Local(x) for name, x in drivers.items()}
        job = job_for(self._source, length, length + new_tokens, 1) | {"bench": "request"}
        with ExitStack() as stack:
            for name, command in self._engines.items():
                runners[name] = stack.enter_context(closing(Engine(command, job)))
            for runner in runners.values():
                runner.request(prompt[:_WARM_UP_TOKENS], 2, follow_up[:2])
            turns = [
                {name: x.request(prompt, new_tokens, follow_up) for name, x in runners.items()}
                for _ in range(rounds)
            ]

        rows = {
            name: {key: statistics.median(x[name][key] for x in turns) for key in turns[0][name]}
            for name in runners
        }
        peers = [row for name, row in rows.items() if self._modes.get(name) is None]
        for name, row in rows.items():
            first, last = row["first_s"], row["last_s"]
            dtype = loading.name_of(drivers[name].model.dtype) if name in drivers else None
            row |= {"prompt_tokens_s": length / first}
            row |= {"step_ms": (last - first) / (new_tokens - 1) * 1e3}
            for end in ("first", "last") if peers else ():
                row[f"{end}_over_peer"] = min(x[f"{end}_s"] for x in peers) / row[f"{end}_s"]
            yield {"prompt": length, "mode": name, "dtype": dtype} | row
