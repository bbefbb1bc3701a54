"""Gets one answer from a model, with its reasoning apart, and times it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import sfi_cuda
from sfi_cuda._tools import loading
from sfi_cuda._tools.ask.template import REASONING_FIELDS, Template
from sfi_cuda._tools.driver import Driver

Show = Callable[[str, bool], None]
"""Takes a piece of text, and whether it is reasoning."""


@dataclass
class Answer:
    text: str = ""
    reasoning: str = ""
    tokens: list[int] = field(default_factory=list)
    finish_reason: str = "stop"
    """Or "length", or "interrupted"."""
    first_token_s: float = 0
    """It includes reading whatever part of the prompt was not read for an earlier answer."""
    tokens_per_s: float | None = None
    """Of the decode steps."""
    stats: sfi_cuda.Stats | None = None
    dtype: str = ""

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"tokens": len(self.tokens), "stats": self.stats and vars(self.stats)}


class Asker:
    def __init__(self, template: Template, sampling: dict[str, Any]) -> None:
        self.template, self.sampling = template, sampling

    def ask(
        self,
        driver: Driver,
        ids: list[int],
        seed: int,
        show: Show | None = None,
        can_stop: bool = False,
        **options: Any,
    ) -> Answer:
        """With `can_stop`, Ctrl-C ends the answer. Other keywords go to `generate`."""
        template, answer = self.template, Answer(dtype=loading.name_of(driver.model.dtype))
        limit = min(self.sampling["max_new_tokens"], template.context - len(ids))
        ends = template.end_tokens(driver.model.generation_config)
        stream = _Stream(template, ids, ends, answer, show)
        options |= {"max_new_tokens": limit, "eos_token_id": ends or None, "streamer": stream}
        options["pad_token_id"] = template.tokenizer.eos_token_id
        options["tokenizer"] = template.tokenizer  # for a checkpoint's stop strings
        torch.manual_seed(seed)
        began = time.perf_counter()
        try:
            driver.generate(ids, **self.sampling | options)
        except KeyboardInterrupt:
            if not can_stop:
                raise
            answer.finish_reason = "interrupted"
            stream.end()
        if len(answer.tokens) == limit and answer.tokens[-1] not in ends:
            answer.finish_reason = "length"
        if times := stream.arrivals:
            answer.first_token_s = times[0] - began
        if len(times) > 1:
            answer.tokens_per_s = (len(times) - 1) / (times[-1] - times[0])
        answer.stats = driver.stats()
        return answer


def parts_of(
    template: Template, prompt: list[int], tokens: list[int], ends: list[int]
) -> tuple[str, str]:
    """A finished answer's text, and its reasoning."""
    answer = Answer(tokens=tokens)
    _Stream(template, prompt, ends, answer, None).end()
    return answer.text, answer.reasoning


class _Stream:
    """It decodes the whole answer again for each token, so that the pieces add up to its text."""

    def __init__(
        self, template: Template, ids: list[int], ends: list[int], answer: Answer, show: Show | None
    ) -> None:
        self._tokenizer, self._ends = template.tokenizer, ends
        self._answer, self._show, self._parser = answer, show, template.response_parser(ids)
        self._decoded: str | None = None
        self.arrivals: list[float] = []

    def put(self, tokens: Tensor) -> None:
        if self._decoded is None:  # The first are the prompt's.
            self._decoded = ""
            return
        self.arrivals.append(time.perf_counter())
        self._answer.tokens += tokens.flatten().tolist()
        if self._show is not None:
            self._advance(self._decode().rstrip("\ufffd"))  # A character may be half done.

    def end(self) -> None:
        self._advance(self._decode())
        if self._parser is not None:
            self._take(self._parser.finalize()[1])

    def _decode(self) -> str:
        tokens = [x for x in self._answer.tokens if x not in self._ends]
        options = {"skip_special_tokens": not self._parser, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

    def _advance(self, text: str) -> None:
        if new := text[len(self._decoded or "") :]:
            self._decoded = text
            plain = [{"type": "region_chunk", "field": "content", "text": new}]
            self._take(self._parser.feed(new) if self._parser else plain)

    def _take(self, events: list[dict[str, Any]]) -> None:
        for event in (x for x in events if x["type"] == "region_chunk"):
            is_reasoning = event["field"] in REASONING_FIELDS
            name = "reasoning" if is_reasoning else "text"
            so_far = getattr(self._answer, name)
            text = event["text"] if so_far or not self._parser else event["text"].lstrip()
            setattr(self._answer, name, so_far + text)
            if text and self._show is not None:
                self._show(text, is_reasoning)
