"""Turns messages into tokens, and knows how the model marks the parts of its answer."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from types import SimpleNamespace
from typing import Any

from jinja2 import TemplateError  # torch needs it too
from torch.utils._pytree import tree_map_only

from sfi_cuda._tools.loading import context_of, encode_start, require_vocabulary

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking")
# A document cannot hold NUL, so no text is taken for this mark. It also passes through JSON.
_MARK = re.compile(r"(?:\0|\\u0000)sfi(\d+)(?:\0|\\u0000)")
_NOW = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")
_SYSTEM_ROLES = ("system", "developer")
_REASONING_MARKS = {
    "</think>": ("<think>", "</think>"),
    "<|channel|>final": (
        r"<\|channel\|>analysis<\|message\|>",
        r"<\|end\|><\|start\|>assistant<\|channel\|>final<\|message\|>",
    ),
}
_PROBE = "Xylophones quiver"


class Template:
    def __init__(
        self,
        tokenizer: Any,
        system: str | None,
        config: Any,
        variables: dict[str, Any],
        date: datetime | None = None,
    ) -> None:
        """`date` is what the chat template tells the model, in place of today's."""
        self.tokenizer, self._config, self.context = tokenizer, config, context_of(config)
        self._system = [{"role": "system", "content": system}] if system else []
        self._is_chat = tokenizer.chat_template is not None
        self._variables = variables
        # A new date at midnight would change the start of the prompt.
        dated = partial(_with_date, date or datetime.now())
        tokenizer.chat_template = tree_map_only(str, dated, tokenizer.chat_template)
        added = tokenizer.added_tokens_decoder.values()
        self._special = sorted({x.content for x in added if x.special}, key=len, reverse=True)
        self._spelt = re.compile("|".join(map(re.escape, self._special)) or "(?!)")
        self._has_system_role = bool(self._after_probe("system", "user"))

    def question(self, question: str, document: str | None = None) -> Message:
        """Only the first question of a conversation comes with the document."""
        text = f"Question: {question}" if document or not self._is_chat else question
        text = f"{document}\n\n{text}" if document else text
        return {"role": "user", "content": text if self._is_chat else f"{text}\nAnswer:"}

    def shared_start(self, document: str) -> list[int]:
        """The tokens that come before any question about the document."""
        one, other = (self.encode([self.question(x, document)]) for x in "A1")
        return one[: max(shared_length(one, other) - 1, 0)]

    def encode(self, messages: list[Message], tools: Sequence[Any] | None = None) -> list[int]:
        """It refuses a prompt that leaves no room for an answer, a huge one without reading it."""
        if messages[0]["role"] not in _SYSTEM_ROLES:
            messages = self._system + messages
        for text in (message["content"] for message in messages):
            start = text[: 64 * self.context]
            if len(text) > 8 * self.context and (
                len(encode_start(self.tokenizer, _checked(start), self.context)) > self.context
            ):
                raise TooLongError(
                    f"the text is longer than the model's context, {self.context} tokens"
                )
        ids = self._tokens(messages, tools)
        require_vocabulary(self._config, ids)
        if not ids:
            raise ValueError("the prompt has no tokens")
        if len(ids) >= self.context:
            raise TooLongError(
                f"the prompt would have {len(ids)} tokens and leave no room for an answer: the "
                f"model's context is {self.context}"
            )
        return ids

    def end_tokens(self, generation_config: Any) -> list[int]:
        """The checkpoint's, the tokenizer's, and the one with which the template ends an answer."""
        own = generation_config.eos_token_id
        ends = [*(own if isinstance(own, list) else [own]), self.tokenizer.eos_token_id]
        if closing := self._spelt.match(self._after_probe("user", "assistant", probed=1).lstrip()):
            thought = dict.fromkeys(("reasoning", *REASONING_FIELDS), _PROBE)
            turns = [
                {"role": "user", "content": "?"},
                {"role": "assistant", "content": "§"} | thought,
            ]
            between = ""
            with suppress(ValueError):  # Some models end their reasoning with the same token.
                between = self._render(turns, opens=False).partition(_PROBE)[2].partition("§")[0]
            if closing[0] not in between:
                ends.append(self.tokenizer.convert_tokens_to_ids(closing[0]))
        return sorted({x for x in ends if x is not None})

    def response_parser(self, prompt: list[int]) -> Any:
        """transformers' parser for reasoning and the answer. None if the model has no template."""
        from transformers.cli.serving.utils import get_response_template

        # One version of transformers takes a model here, and another its config.
        model = SimpleNamespace(config=self._config, model_type=self._config.model_type)
        template = get_response_template(self.tokenizer, model) or self._usual_response()
        if template is None:
            return None
        wanted = (*REASONING_FIELDS, "content")  # So a tool call stays in the answer, as text.
        fields = {name: x for name, x in template["fields"].items() if name in wanted}
        is_thinker = (
            "<think>" in f"{self.tokenizer.chat_template}{self.tokenizer.added_tokens_encoder}"
        )
        if not is_thinker and any(x.get("open") == "<think>" for x in fields.values()):
            return None  # transformers gives Qwen2 the template of Qwen3.
        prefix = self.tokenizer.decode(prompt[-256:])
        return self.tokenizer.get_response_parser(template | {"fields": fields}, prefix=prefix)

    def _usual_response(self) -> dict[str, Any] | None:
        """A response template for the two usual ways to mark reasoning."""
        for sign, (opening, closing) in _REASONING_MARKS.items():
            if sign in str(self.tokenizer.chat_template):
                reasoning = {"open_pattern": opening, "close_pattern": closing, "content": "text"}
                fields = {"reasoning_content": reasoning, "content": {"content": "text"}}
                # The template may have opened the reasoning itself, at the very end of the prompt.
                return {"start_anchor_pattern": r"(?s)\A.*?(?=(?:<think>\s*)?\Z)", "fields": fields}
        return None

    def _tokens(self, messages: list[Message], tools: Sequence[Any] | None) -> list[int]:
        """Where a text spells a special token, such as the end of a turn, it stays text."""

        def marked(text: str) -> str:
            return self._spelt.sub(lambda x: f"\0sfi{self._special.index(x[0])}\0", _checked(text))

        messages, tools = tree_map_only(str, marked, (messages, tools or None))
        messages = self._with_one_system_turn(messages)
        rendered = self._render(messages, tools)
        self._require_whole(rendered, messages, tools)
        ids: list[int] = []
        for number, part in enumerate(_MARK.split(rendered)):
            is_quoted, adds = number % 2 == 1, not (number or self._is_chat)
            text = self._special[int(part)] if is_quoted else part
            ids += self.tokenizer.encode(
                text, add_special_tokens=adds, split_special_tokens=is_quoted, verbose=False
            )
        return ids

    def _with_one_system_turn(self, messages: list[Message]) -> list[Message]:
        """If the template has no system role, the instructions open the first turn."""
        messages = [x | {"role": "system"} if x["role"] in _SYSTEM_ROLES else x for x in messages]
        count = next((n for n, x in enumerate(messages) if x["role"] != "system"), len(messages))
        count += bool(count) and not self._has_system_role
        if not (joined := messages[:count]):
            return messages
        return [
            joined[-1] | {"content": "\n\n".join(x["content"] for x in joined)},
            *messages[count:],
        ]

    def _require_whole(self, rendered: str, messages: list[Message], tools: Any) -> None:
        """Templates drop without a word what they do not know. An old answer they may drop."""
        probed = [
            x | {"content": f"{x['content'][:99]}{_PROBE}{n}."} for n, x in enumerate(messages)
        ]
        seen = self._render(probed, tools)
        for n, message in enumerate(messages):
            if message["role"] != "assistant" and f"{_PROBE}{n}." not in seen:
                raise ValueError(
                    f"the model's chat template leaves out a {message['role']} message"
                )
        plain = [{key: x for key, x in own.items() if key != "tool_calls"} for own in messages]
        for part, without in {"tools": (messages, None), "tool calls": (plain, tools)}.items():
            is_same = False
            with suppress(ValueError):
                is_same = without != (messages, tools) and self._render(*without) == rendered
            if is_same:
                raise ValueError(f"the model's chat template leaves out the {part}")

    def _render(self, messages: list[Message], tools: Any = None, opens: bool = True) -> str:
        if not self._is_chat:
            parts = (("" if x["role"] == "assistant" else "\n\n") + x["content"] for x in messages)
            return "".join(parts).removeprefix("\n\n")
        options = {"tools": tools or None} | self._variables
        options |= {"add_generation_prompt": opens, "tokenize": False}
        try:
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the model's chat template refuses the messages: {error}") from error

    def _after_probe(self, *roles: str, probed: int = 0) -> str:
        """What the template writes after one of these turns. Nothing, if it drops or refuses it."""
        turns = [
            {"role": x, "content": _PROBE if n == probed else "?"} for n, x in enumerate(roles)
        ]
        with suppress(ValueError):
            return self._render(turns, opens=False).partition(_PROBE)[2]
        return ""


class TooLongError(ValueError):
    pass


def shared_length(one: list[int], other: list[int]) -> int:
    """How many of their first tokens are the same."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))


def _with_date(date: datetime, template: str) -> str:
    return _NOW.sub(lambda call: json.dumps(date.strftime(call[1][1:-1])), template)


def _checked(text: str) -> str:
    if found := re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"the text holds {found[0]!a}, which is NUL or not valid Unicode")
    return text
