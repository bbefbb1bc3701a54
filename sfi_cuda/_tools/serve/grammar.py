"""Makes an answer follow `response_format` and `tool_choice`, with llguidance.

Reasoning stays free. So does all text, if the model may choose whether to call a tool.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from llguidance import LLMatcher, hf
from torch import Tensor

from sfi_cuda._tools.ask.response import CALL_CLOSING, CALL_OPENING, ResponseFormat
from sfi_cuda._tools.serve.requests import Function, Refusal

_OBJECT = {"type": "object"}
# Where whitespace is free, small models write it without end.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPACE = r"SPACE: /[ \n]{1,4}/"


class Grammars:
    """For one model."""

    def __init__(self, tokenizer: Any, vocabulary: int, ends: list[int]) -> None:
        self._tokenizer, self._vocabulary, self.ends = tokenizer, vocabulary, ends
        self.call_token = self._token(CALL_OPENING)

    @cached_property
    def _tokens(self) -> Any:
        size = max(self._vocabulary, len(self._tokenizer))
        return hf.from_tokenizer(self._tokenizer, size, self.ends)

    def whole_answer(
        self, schema: dict[str, Any] | None, functions: Sequence[Function], has_one_call: bool
    ) -> LLMatcher:
        """JSON that follows the schema, or else calls of the functions."""
        calls = "call" if has_one_call else "call (SPACE? call)*"
        choices = ["json"] * (schema is not None) + [calls] * bool(functions)
        rules = [f"start: SPACE? ({' | '.join(choices)})"]
        if schema is not None:
            rules.append(f"json: {self._json('response_format', schema, is_strict=True)}")
        if functions:
            rules += [f"call: {self._mark(CALL_OPENING)} rest", *self._rest(functions, True)]
        return self._matcher("tools", rules)

    def rest_of_call(self, functions: Sequence[Function]) -> LLMatcher:
        """What follows `call_token`."""
        return self._matcher("tools", ["start: rest", *self._rest(functions, False)])

    def _rest(self, functions: Sequence[Function], is_forced: bool) -> list[str]:
        """A schema fixes the order of the arguments, so a call that is neither forced nor strict
        is only held to be a JSON object."""
        names = " | ".join(f"call_{n}" for n in range(len(functions)))
        rules = [f"rest: SPACE? ({names}) SPACE? {self._mark(CALL_CLOSING)}"]
        for n, function in enumerate(functions):
            given = function.parameters or {"additionalProperties": False}
            schema = _OBJECT | given if is_forced or function.strict else _OBJECT
            start = json.dumps(f'{{"name": {json.dumps(function.name)}, "arguments": ')
            rules.append(f'call_{n}: {start} arguments_{n} "}}"')
            rules.append(f"arguments_{n}: {self._json('tools', schema, function.strict)}")
        return rules

    def _json(self, param: str, schema: dict[str, Any], is_strict: bool) -> str:
        rule = "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": not is_strict}})
        self._matcher(param, [f"start: {rule}"])
        return rule

    def _matcher(self, param: str, rules: list[str]) -> LLMatcher:
        grammar = LLMatcher.grammar_from_lark("\n".join([*rules, _SPACE]))
        if (matcher := LLMatcher(self._tokens, grammar, log_level=0)).is_error():
            raise Refusal(param, f"its schema cannot be followed: {matcher.get_error()[:300]}")
        return matcher

    def _token(self, text: str) -> int | None:
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return int(tokens[0]) if len(tokens) == 1 else None

    def _mark(self, text: str) -> str:
        return json.dumps(text) if (token := self._token(text)) is None else f"<[{token}]>"


class Constraint:
    """A logits processor. With a `trigger`, the grammar holds only for what follows that token."""

    def __init__(
        self,
        matcher: LLMatcher,
        response: ResponseFormat,
        prompt: list[int],
        ends: list[int],
        trigger: int | None = None,
    ) -> None:
        self._matcher, self._response, self._start = matcher, response, len(prompt)
        self._ends, self._trigger = ends, trigger
        self._is_reasoning = response.is_reasoning_after(prompt)
        self._opening = [] if self._is_reasoning else response.reasoning_opening()
        self._is_held = trigger is None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = input_ids[0, self._start :].tolist()
        is_opening = tokens == self._opening[: len(tokens)]
        if tokens and is_opening:
            self._is_reasoning = tokens == self._opening
        elif tokens:
            self._take(tokens)
        if not self._is_held:
            return scores
        allowed = torch.zeros(scores.shape[1], dtype=torch.bool, device="cpu")
        if self._is_reasoning:
            allowed.fill_(True)[self._ends] = False
        elif not (tokens and is_opening):
            bias = torch.frombuffer(
                bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8
            )
            allowed = bias[: len(allowed)] != 0
            if self._matcher.is_error():
                raise ValueError(
                    f"the schema cannot be followed: {self._matcher.get_error()[:300]}"
                )
        if is_opening:
            allowed[self._opening[len(tokens) : len(tokens) + 1]] = True
        return scores.masked_fill(~allowed.to(scores.device), -torch.inf)

    def _take(self, tokens: list[int]) -> None:
        if self._is_reasoning:
            self._is_reasoning = not self._response.closes_reasoning(tokens)
        elif self._is_held:
            self._matcher.consume_token(tokens[-1])
            self._is_held = self._trigger is None or not self._matcher.is_accepting()
        elif tokens[-1] == self._trigger:
            self._matcher.reset()
            self._is_held = True
