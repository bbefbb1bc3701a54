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
from sfi_cuda._tools.terminal import note

FOLLOW_UP_TOKENS = 32
_WARM_UP_TOKENS = 32
# An engine's text is sensible if half of its first tokens are among the model's likeliest.
_CHECKED_PROMPT, _CHECKED_ANSWER, _LIKELIEST = 128, 64, 20

COLUMNS = {
    "prompt": ("Prompt", "{}"),
    "batch": ("Batch", "{}"),
    "mode": ("Mode", "{}"),
    "dtype": ("dtype", "{}"),
    "first_s": ("First token s", "{:.2f}"),
    "last_s": ("Last token s", "{:.2f}"),
    "prompt_tokens_s": ("Prompt tokens/s", "{:.0f}"),
    "step_ms": ("Step ms", "{:.1f}"),
    "first_over_peer": ("First, over fastest peer", "{:.2f}x"),
    "last_over_peer": ("Last, over fastest peer", "{:.2f}x"),
    "follow_up_s": ("Follow-up s", "{:.2f}"),
    "peak_mib": ("Peak MiB", "{:.0f}"),
    "extra_mib": ("Peak MiB above the cache", "{:.0f}"),
    "likely": ("Likely tokens", "{:.0%}"),
}


class _Clock:
    """A stopping criterion that only notes when each token is known."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self.seconds: list[float] = []
        self.tokens: list[list[int]] = []  # for each step

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        self.tokens.append(input_ids[:, -1].tolist())  # A GPU has finished only now.
        self.seconds.append(time.perf_counter() - self._start)
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


class _Local:
    def __init__(self, empty: Driver) -> None:
        self._empty = empty

    def request(
        self, prompts: Tensor, new_tokens: int, follow_ups: Tensor
    ) -> tuple[Row, list[int]]:
        """A follow-up is a second question, which is added to a prompt and its answer."""
        driver, device = self._empty.fork(), self._empty.model.device
        memory.start_over(device)
        first = _timed(driver, prompts, new_tokens)
        peak, kept = memory.peak(device), memory.start_over(device)
        answers = torch.tensor(first.tokens).T
        second = _timed(driver, torch.cat([prompts, answers, follow_ups], 1), 1)
        row = {"first_s": first.seconds[0], "last_s": first.seconds[-1]}
        row |= {"follow_up_s": second.seconds[0], "peak_mib": peak / 2**20}
        return row | {"extra_mib": max(peak - kept, 0) / 2**20}, answers[0].tolist()


def _timed(driver: Driver, ids: Tensor, count: int) -> _Clock:
    options: dict[str, Any] = {"do_sample": False, "eos_token_id": None, "max_new_tokens": count}
    driver.generate(ids.tolist(), stopping_criteria=[clock := _Clock()], **options)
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

    def measure(
        self, text: Tensor, length: int, batch: int, new_tokens: int, rounds: int
    ) -> Iterator[Row]:
        """The modes take turns, request by request. Each figure is the median of the rounds."""
        sizes = [length, FOLLOW_UP_TOKENS]
        prompts, follow_ups = text[: batch * sum(sizes)].view(batch, -1).split(sizes, 1)
        drivers = {
            mode: self._models.driver(config)
            if config
            else self._models.stock_driver(length, new_tokens)
            for mode, config in self._modes.items()
        }
        has_two_models = any(
            x.config is None and x.model is not self._models.stock for x in drivers.values()
        )
        runners: dict[str, _Local | Engine] = {name: _Local(x) for name, x in drivers.items()}
        job = job_for(self._source, length, length + new_tokens, batch) | {"bench": "request"}
        with ExitStack() as stack:
            for name, command in self._engines.items():
                runners[name] = stack.enter_context(closing(Engine(command, job)))
            for runner in runners.values():
                runner.request(prompts[:, :_WARM_UP_TOKENS], 2, follow_ups[:, :2])

            def turn(name: str) -> Row:
                row, answer = runners[name].request(prompts, new_tokens, follow_ups)
                if name in drivers and has_two_models:
                    del row["peak_mib"]  # It would count both.
                if name in self._engines and not answer:
                    note(f"{name} gave no tokens, so its text is not checked.")
                elif name in self._engines and not self._source.random_weights:
                    row["likely"] = self._check_text(name, prompts[0].tolist(), answer)
                return row

            turns = [{name: turn(name) for name in runners} for _ in range(rounds)]

        rows = {
            name: {key: statistics.median(x[name][key] for x in turns) for key in turns[0][name]}
            for name in runners
        }
        peers = [row for name, row in rows.items() if self._modes.get(name) is None]
        for name, row in rows.items():
            first, last = row["first_s"], row["last_s"]
            dtype = loading.name_of(drivers[name].model.dtype) if name in drivers else None
            row |= {"prompt_tokens_s": batch * length / first}
            row |= {"step_ms": (last - first) / (new_tokens - 1) * 1e3}
            for end in ("first", "last") if peers else ():
                row[f"{end}_over_peer"] = min(x[f"{end}_s"] for x in peers) / row[f"{end}_s"]
            yield {"prompt": length, "batch": batch, "mode": name, "dtype": dtype} | row

    def _check_text(self, name: str, prompt: list[int], answer: list[int]) -> float:
        """An engine that computes nonsense may run at another speed. Returns its likely share.

        A token counts only where it first comes, since the model also expects nonsense to repeat.
        """
        answer, judge = answer[:_CHECKED_ANSWER], self._models.driver(sfi_cuda.Config(budget=None))
        ids = torch.tensor([prompt[-_CHECKED_PROMPT:] + answer[:-1]])
        likeliest = judge.feed(ids, all_logits=True)[0, -len(answer) :].topk(_LIKELIEST).indices
        share = statistics.fmean(x in likeliest[answer.index(x)] for x in set(answer))
        text = self._models.tokenizer.decode(answer)
        if share < 0.5 or len(set(answer)) < len(answer) // 8:
            raise ValueError(f"{name} writes text that is unlikely or repetitive: {text!r}")
        note(f"{name} writes {text!r}")
        return share
