"""Answers prompts in each mode, and measures how the answers differ."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_cuda._tools.ask.prompts import Prompt
from sfi_cuda._tools.ask.reader import Answer, Reader, Speaker
from sfi_cuda._tools.ask.template import shared_length
from sfi_cuda._tools.bench.memory import peak, start_over
from sfi_cuda.config import Config

MODES = ("stock", "dense", "sfi", "dense again")
_START, _END = r"(?<![^\W\u0e00-\uffff])", r"(?![^\W\u0e00-\uffff])"
_JUDGED_STEPS = 256  # whose logits are kept


@dataclass
class Outcome:
    answer: Answer
    memory: int
    """The bytes of the cache and of decoding, above the loaded model."""
    is_right: bool | None
    shared_tokens: int = 0
    """The first tokens that are dense mode's too."""
    kl: tuple[float, ...] = ()
    """From dense mode, at each step that follows the same text."""

    def as_json(self) -> dict[str, Any]:
        own = {"memory_bytes": self.memory, "right": self.is_right}
        return self.answer.as_json() | own | {"shared_tokens": self.shared_tokens}


Outcomes = dict[str, Outcome]
"""By mode."""


def compare(
    speaker: Speaker,
    config: Config,
    start: list[int],
    prompts: list[tuple[Prompt, list[int]]],
    seed: int,
) -> Iterator[Outcomes]:
    """The prompts share `start`. SFI takes its turn between the two of dense mode, against drift.

    The second of those has another seed, and so shows what sampling alone changes.
    """
    stock = _Mode(speaker.stock(len(start)), None, start)
    first = [stock.answer(*prompt, seed)[0] for prompt in prompts]
    del stock
    dense, sfi = _Mode(speaker, Config(budget=None), start), _Mode(speaker, config, start)
    for prompt, by_stock in zip(prompts, first, strict=True):
        (exact, exact_logits), (ours, logits) = (x.answer(*prompt, seed) for x in (dense, sfi))
        again = dense.answer(*prompt, seed + 1)[0]
        outcomes = dict(zip(MODES, (by_stock, exact, ours, again), strict=True))
        for own in outcomes.values():
            own.shared_tokens = shared_length(own.answer.tokens, exact.answer.tokens)
        # The first token comes from the prompt, which both read densely.
        steps = list(zip(logits, exact_logits, strict=False))[1 : ours.shared_tokens + 1]
        ours.kl = tuple(_divergence(*pair) for pair in steps)
        yield outcomes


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


class _Mode:
    def __init__(self, speaker: Speaker, config: Config | None, start: list[int]) -> None:
        self._reader, self._device = Reader(speaker, config), speaker.model.device
        speaker.use(config)
        before = start_over(self._device)
        self._reader.read(start)
        # An answer's copy of a stock cache is whole, and of ours it shares the pages.
        self._held = 0 if config is None else start_over(self._device) - before

    def answer(self, prompt: Prompt, ids: list[int], seed: int) -> tuple[Outcome, list[Tensor]]:
        logits: list[Tensor] = []

        def keep(input_ids: Tensor, scores: Tensor) -> Tensor:
            if len(logits) < _JUDGED_STEPS:
                logits.append(scores[0].clone())
            return scores

        before = start_over(self._device)
        answer = self._reader.answer(ids, seed, logits_processor=[keep])
        memory = self._held + peak(self._device) - before - sum(x.nbytes for x in logits)
        is_right = any(contains(answer.text, x) for x in prompt.expected)
        return Outcome(answer, max(memory, 0), is_right if prompt.expected else None), logits


def _divergence(ours: Tensor, exact: Tensor) -> float:
    ours, exact = (x.clamp(min=torch.finfo(x.dtype).min / 2).log_softmax(0) for x in (ours, exact))
    return float(F.kl_div(ours, exact, reduction="sum", log_target=True))
