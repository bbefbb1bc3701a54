"""Gets one answer from a model, with its reasoning and its tool calls apart, and times it."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import sfi_cuda
from sfi_cuda._tools import loading
from sfi_cuda._tools.ask.response import REASONING_FIELDS
from sfi_cuda._tools.ask.template import Template
from sfi_cuda._tools.driver import Driver

Show = Callable[[str, bool], None]
"""Takes a piece of text, and whether it is reasoning."""


class Call(NamedTuple):
    name: str
    arguments: str
    """As JSON."""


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
    reasoning_tokens: int = 0
    calls: list[Call] = field(default_factory=list)

    @property
    def is_missing(self) -> bool:
        """Whether the model only reasoned."""
        return bool(self.reasoning) and not self.text.strip()

    def as_json(self) -> dict[str, Any]:
        facts = {n: x for n, x in vars(self).items() if n not in ("reasoning_tokens", "calls")}
        return facts | {"tokens": len(self.tokens), "stats": self.stats and vars(self.stats)}


@dataclass(frozen=True)
class Rules:
    """Where an answer ends, and what is taken out of its text."""

    text_tokens: int | None = None
    """The most after the reasoning."""
    stop: Sequence[str] = ()
    """The text ends before the first of these."""
    tools: Sequence[Any] = ()
    is_call_forced: bool = False
    has_one_call: bool = False
    is_raw: bool = False
    """Whether it continues a text that is no chat, and so has no parts."""


class Asker:
    def __init__(
        self, template: Template, sampling: dict[str, Any], rules: Rules | None = None
    ) -> None:
        self.template, self.sampling, self.rules = template, sampling, rules or Rules()

    @property
    def usual_tokens(self) -> int:
        """The limit, without the room for reasoning."""
        return self.rules.text_tokens or int(self.sampling["max_new_tokens"])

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
        stream = _Stream(template, ids, ends, answer, show, self.rules)
        options |= {"max_new_tokens": limit, "eos_token_id": ends or None}
        options |= {"stopping_criteria": [stream], "pad_token_id": template.tokenizer.eos_token_id}
        options["tokenizer"] = template.tokenizer  # for a checkpoint's stop strings
        torch.manual_seed(seed)
        began = time.perf_counter()
        try:
            driver.generate(ids, **self.sampling | options)
        except KeyboardInterrupt:
            if not can_stop:
                raise
            answer.finish_reason = "interrupted"
        is_at_limit = len(answer.tokens) == limit or stream.is_full
        stream.end(is_cut := is_at_limit and answer.tokens[-1] not in ends)
        if is_cut and not stream.is_stopped:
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
    _Stream(template, prompt, ends, answer, None, Rules()).end()
    return answer.text, answer.reasoning


class _Stream:
    """It decodes the whole answer again for each token, so that the pieces add up to its text."""

    def __init__(
        self,
        template: Template,
        ids: list[int],
        ends: list[int],
        answer: Answer,
        show: Show | None,
        rules: Rules,
    ) -> None:
        self._tokenizer, self._ends, self._rules = template.tokenizer, ends, rules
        self._answer, self._show = answer, show
        self._parser: Any = None
        self._context: list[int] = []
        if rules.is_raw:  # Alone, a token may lose the space with which it begins.
            self._context = ids[-4:]
        else:
            self._parser = template.response.parser(ids, rules.tools, rules.is_call_forced)
        self._keeps_special = self._parser is not None
        self._decoded = len(self._decode([])) if self._context else 0
        self._unparsed, self._shown = "", 0
        self.is_stopped = self._is_in_call = False
        self.arrivals: list[float] = []

    @property
    def is_full(self) -> bool:
        answer, most = self._answer, self._rules.text_tokens
        return most is not None and len(answer.tokens) - answer.reasoning_tokens >= most

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        """As a stopping criterion of `generate`."""
        self.put(int(input_ids[0, -1]))
        return input_ids.new_full((1,), self.is_stopped or self.is_full, dtype=torch.bool)

    def put(self, token: int) -> None:
        self.arrivals.append(time.perf_counter())
        self._answer.tokens.append(token)
        if self._show or self._parser or self._rules.stop:
            text = self._decode(self._answer.tokens)
            self._advance(text.rstrip("\ufffd"))  # A character may be half done.

    def end(self, is_cut: bool = False) -> None:
        self._advance(self._decode(self._answer.tokens))
        if is_cut and self._parser is not None and self._is_in_call:
            self._add_text(self._unparsed)  # The parser would make a call of its first arguments.
        elif self._parser is not None:
            self._parse(lambda: self._parser.finalize()[1])
        self._show_text(len(self._answer.text))

    def _decode(self, tokens: list[int]) -> str:
        tokens = [*self._context, *(x for x in tokens if x not in self._ends)]
        options = {"skip_special_tokens": not self._keeps_special}
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False, **options))

    def _advance(self, text: str) -> None:
        if not (new := text[self._decoded :]):
            return
        self._decoded = len(text)
        if self._parser is None:
            return self._add_text(new)
        self._unparsed += new
        self._parse(lambda: self._parser.feed(new))

    def _parse(self, step: Callable[[], list[dict[str, Any]]]) -> None:
        """A tool call that is malformed stays text, and so does all that follows."""
        answer = self._answer
        try:
            for event in step():
                kind, name = event["type"], event["field"]
                self._is_in_call = name == "tool_calls" and kind != "region_close"
                if (kind, name) == ("region_close", "tool_calls"):
                    self._add_calls(event["value"])
                elif kind == "region_chunk" and name in REASONING_FIELDS:
                    text = event["text"] if answer.reasoning else event["text"].lstrip()
                    answer.reasoning += text
                    answer.reasoning_tokens = len(answer.tokens)
                    if text and self._show is not None:
                        self._show(text, True)
                elif (kind, name) == ("region_chunk", "content"):
                    self._add_text(event["text"] if answer.text else event["text"].lstrip())
                else:
                    continue
                shown = event.get("text")
                self._unparsed = self._unparsed.partition(shown)[2] if shown else ""
        except (ValueError, KeyError, TypeError):
            self._parser = None
            self._add_text(self._unparsed)

    def _add_calls(self, found: Any) -> None:
        for function in (x["function"] for x in (found if isinstance(found, list) else [found])):
            name, arguments = function["name"], function["arguments"]
            if name not in (tool["function"]["name"] for tool in self._rules.tools):
                raise KeyError(name)
            if not self.is_stopped:
                text = json.dumps(arguments, ensure_ascii=False)
                self._answer.calls.append(Call(name, arguments if type(arguments) is str else text))
                self.is_stopped = self._rules.has_one_call

    def _add_text(self, new: str) -> None:
        """It holds back what may turn out to begin a stop string."""
        if self.is_stopped:
            return
        answer, stop = self._answer, self._rules.stop
        text = answer.text = answer.text + new
        if found := [place for x in stop if (place := text.find(x, self._shown)) >= 0]:
            answer.text, self.is_stopped = text[: min(found)], True
            return
        begun = (n for n in range(self._shown, len(text)) for x in stop if x.startswith(text[n:]))
        self._show_text(next(begun, len(text)))

    def _show_text(self, end: int) -> None:
        if (text := self._answer.text[self._shown : end]) and self._show is not None:
            self._show(text, False)
        self._shown = end
