"""Answers prompts in each mode, and measures how the answers differ."""

from __future__ import annotations

import copy
import re
import time
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sfi_cuda._tools.ask.answer import Answer, Asker, Show
from sfi_cuda._tools.ask.prompts import Prompt
from sfi_cuda._tools.ask.template import shared_length
from sfi_cuda._tools.driver import Driver, Models, divergence
from sfi_cuda._tools.memory import peak, start_over
from sfi_cuda.config import Config

_START, _END = r"(?<![^\W\u0e00-\uffff])", r"(?![^\W\u0e00-\uffff])"


@dataclass
class Outcome:
    answer: Answer
    memory: int
    """The bytes of the cache and of decoding, above the loaded model."""
    is_right: bool | None
    """None if nothing is expected, or if the answer was cut off before it was right."""


@dataclass
class Result:
    """One prompt's."""

    name: str
    has_expected: bool
    modes: dict[str, Outcome]
    kl: list[float]
    """SFI's from dense mode, at each step of dense mode's answer."""
    is_prompt_changed: bool = False
    exact_steps: int = 0
    """The first steps, in which SFI was still dense."""

    @property
    def lossy_kl(self) -> list[float]:
        return self.kl if self.is_prompt_changed else self.kl[self.exact_steps :]

    @property
    def is_lossy(self) -> bool:
        stats = self.modes["sfi"].answer.stats
        return self.is_prompt_changed or (stats is not None and stats.fast_steps > 0)

    @property
    def is_lost(self) -> bool:
        """Whether dense mode is right every time, and SFI is not."""
        exact = all(x.is_right for mode, x in self.modes.items() if mode.startswith("dense"))
        return exact and not self.modes["sfi"].is_right

    def shared_tokens(self, mode: str) -> int:
        """The first tokens that are dense mode's too."""
        return shared_length(self.modes[mode].answer.tokens, self.modes["dense"].answer.tokens)

    def request_s(self, mode: str) -> float:
        """To the last token, had the answer been as long as dense mode's."""
        own, dense = self.modes[mode].answer, self.modes["dense"].answer
        rate = own.tokens_per_s or dense.tokens_per_s
        return own.first_token_s + ((len(dense.tokens) - 1) / rate if rate else 0)

    def as_json(self, mode: str) -> dict[str, Any]:
        own = self.modes[mode]
        facts = {"memory_bytes": own.memory, "right": own.is_right}
        facts |= {"shared_tokens": self.shared_tokens(mode)}
        return own.answer.as_json() | facts | {"request_s": self.request_s(mode)}


class Reading:
    """A driver that has read the start of some prompts. Its first answer is charged for that."""

    def __init__(
        self, driver: Driver, read: Callable[[Driver], None], is_judged: bool = False
    ) -> None:
        """If it `is_judged`, its answers come with their memory."""
        self.driver, self.is_judged = driver, is_judged
        before, began = self._in_use(), time.perf_counter()
        read(driver)
        self._unreported_s = time.perf_counter() - began
        # An answer's copy of a stock cache is whole, and of ours it shares the pages.
        self._held = self._in_use() - before if driver.config else 0

    def answer(
        self, asker: Asker, prompt: Prompt, ids: list[int], seed: int, show: Show | None = None
    ) -> Outcome:
        before = self._in_use()
        answer = asker.ask(self.driver.fork(), ids, seed, show)
        most = peak(self.driver.model.device) if self.is_judged else 0
        memory = self._held + most - before
        answer.first_token_s, self._unreported_s = answer.first_token_s + self._unreported_s, 0
        is_right = any(contains(answer.text, x) for x in prompt.expected)
        is_scored = prompt.expected and (is_right or answer.finish_reason == "stop")
        return Outcome(answer, max(memory, 0), is_right if is_scored else None)

    def _in_use(self) -> int:
        return start_over(self.driver.model.device) if self.is_judged else 0


def dense_reading(models: Models, sfi: Reading, start: list[int]) -> Reading:
    """If both read a prompt alike, timing that twice would only add noise."""
    driver = models.driver(Config(budget=None))
    if sfi.driver.config and sfi.driver.config.changes_prompts:
        return Reading(driver, partial(Driver.read, ids=start), sfi.is_judged)
    dense = copy.copy(sfi)
    dense.driver = driver.continuing(sfi.driver)
    return dense


def compare(
    models: Models,
    asker: Asker,
    config: Config,
    start: list[int],
    prompts: list[tuple[Prompt, list[int]]],
    seed: int,
) -> Iterator[Result]:
    """The prompts share `start`. SFI takes its turn between the two of dense mode, against drift.

    The second of those has another seed, and so shows what sampling alone changes.
    """
    read, limit = partial(Driver.read, ids=start), asker.usual_tokens
    stock = Reading(models.stock_driver(len(start or prompts[0][1]), limit), read, is_judged=True)
    first = [stock.answer(asker, *prompt, seed) for prompt in prompts]
    del stock
    sfi = Reading(models.driver(config), read, is_judged=True)
    dense = dense_reading(models, sfi, start)
    turns = {
        "dense": (dense, seed),
        "sfi": (sfi, seed),
        "dense again": (copy.copy(dense), seed + 1),
    }
    for (prompt, ids), by_stock in zip(prompts, first, strict=True):
        modes = {mode: x.answer(asker, prompt, ids, own) for mode, (x, own) in turns.items()}
        result = Result(prompt.name, bool(prompt.expected), {"stock": by_stock} | modes, [])
        result.is_prompt_changed = bool(config.cache_dtype) or (
            len(ids) > (config.prompt_budget or len(ids))
        )
        result.kl, result.exact_steps = _along(dense, sfi, ids, modes["dense"].answer.tokens)
        if not config.prompt_budget:  # The first token comes from the prompt alone.
            del result.kl[0]
        yield result


def _along(
    dense: Reading, sfi: Reading, ids: list[int], answer: list[int]
) -> tuple[list[float], int]:
    """SFI's KL for each token of the dense answer, and its number of dense steps."""

    def logits(driver: Driver) -> Iterator[Tensor]:
        # A pass of one token would be a decode step, and the prompt's last is none.
        driver.read(ids[: min(int(driver.cache.get_seq_length()), len(ids) - 2)])
        yield driver.feed(torch.tensor([ids[int(driver.cache.get_seq_length()) :]]))[0]
        yield from driver.force(answer[:-1])

    pieces = zip(logits(dense.driver.fork()), logits(ours := sfi.driver.fork()), strict=True)
    kl = [x for pair in pieces for x in divergence(*pair)]
    stats = ours.stats()
    assert stats is not None
    return kl, stats.dense_steps


def contains(text: str, expected: str) -> bool:
    """Case, spacing and Unicode's forms aside. 12 is not found in 120, 3.12 or -12."""
    text, expected = (
        " ".join(unicodedata.normalize("NFKC", x).casefold().split()) for x in (text, expected)
    )
    # Scripts from Thai on have no spaces between their words.
    before, after = (
        rule * (end.isalnum() and end < "\u0e00")
        for rule, end in ((_START, expected[0]), (_END, expected[-1]))
    )
    before += r"(?<!\d[.,])(?<!(?<!\w)-)" * expected[0].isdigit()
    after += r"(?![.,]\d*[1-9]|,\d)" * expected[-1].isdigit()
    return re.search(before + re.escape(expected) + after, text) is not None
