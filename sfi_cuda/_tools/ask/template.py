"""Turns messages into tokens, through the model's chat template."""

from __future__ import annotations

import copy
import json
import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from jinja2 import TemplateError  # torch needs it too

from sfi_cuda._tools.ask.response import (
    CALL_CLOSING,
    CALL_OPENING,
    REASONING_FIELDS,
    ResponseFormat,
)
from sfi_cuda._tools.loading import context_of, encode_start, require_vocabulary

Message = dict[str, Any]

# It stands for a token that a text spells. No text can hold it, and quoting leaves it as it is.
_NONCE = f"sfi{secrets.token_hex(8)}"
_MARK = re.compile(rf"{_NONCE}n(\d+)x")
# Tokenizers do not flag these as special, but a user's or a tool's text must not give them either.
_TOOL_MARKS = (CALL_OPENING, CALL_CLOSING, "<tool_response>", "</tool_response>")
_NOW = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")
_SYSTEM_ROLES = ("system", "developer")
# `apply_chat_template` has arguments of these names.
_OWN_VARIABLES = {"messages", "conversation", "chat_template", "tools", "add_generation_prompt"}
_OWN_VARIABLES |= {"tokenize", "continue_final_message", "self"}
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
        self._source, self._variables = str(tokenizer.chat_template or ""), dict[str, Any]()
        self._variables = self.with_variables(variables)._variables
        self.response = ResponseFormat(tokenizer, config)
        self.date = (date or datetime.now()) if _NOW.search(self._source) else None
        """None if the model is not told it. It stays, or midnight would change a prompt's start."""
        added = tokenizer.added_tokens_decoder.values()
        special = {x.content for x in added if x.special}
        self._quotable = sorted(special | {x.content for x in added if x.content in _TOOL_MARKS})
        self._spelt, self._spelt_by_others = _any_token(special), _any_token(self._quotable)
        self._has_system_role = bool(self._after_probe("system", "user"))

    def question(self, question: str, document: str | None = None) -> Message:
        """Only the first question of a conversation comes with the document."""
        text = f"Question: {question}" if document or not self._is_chat else question
        text = f"{document}\n\n{text}" if document else text
        return {"role": "user", "content": text if self._is_chat else f"{text}\nAnswer:"}

    def shared_start(self, document: str | None = None) -> list[int]:
        """The tokens that come before any question about the document, if there is one."""
        one, other = (self.encode([self.question(x, document)]) for x in "A1")
        return one[: max(shared_length(one, other) - 1, 0)]

    def reads(self, variable: str) -> bool:
        """Whether the chat template has a use for it."""
        return re.search(rf"\b{re.escape(variable)}\b", self._source) is not None

    def with_variables(self, variables: dict[str, Any]) -> Template:
        for name in variables:
            if name in _OWN_VARIABLES or not (name.isidentifier() and self.reads(name)):
                raise ValueError(f"the model's chat template takes no variable {name!r}")
        other = copy.copy(self)
        other._variables = self._variables | variables
        return other

    def of_today(self) -> Template:
        other = copy.copy(self)
        other.date = self.date and datetime.now()
        return other

    def shows_names(self) -> bool:
        """Whether the model would see who wrote a user's message."""
        return _PROBE in self._render([{"role": "user", "content": "?", "name": _PROBE}])

    def encode(self, messages: list[Message], tools: Sequence[Any] | None = None) -> list[int]:
        """It refuses a prompt that leaves no room for an answer, a huge one without reading it."""
        messages = self._system + messages
        for message in messages:
            self._require_not_huge(message["content"])
        return self.fitting(self._tokens(messages, tools))

    def encode_text(self, text: str) -> list[int]:
        """The same for a text that is to be continued, with the special tokens that it spells."""
        self._require_not_huge(text)
        return self.fitting(self.tokenizer.encode(_checked(text), verbose=False))

    def fitting(self, ids: list[int]) -> list[int]:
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

    def _require_not_huge(self, text: str) -> None:
        start, most = text[: 64 * self.context], self.context
        if len(text) > 8 * most and len(encode_start(self.tokenizer, _checked(start), most)) > most:
            raise TooLongError(f"the text is longer than the model's context, {most} tokens")

    def _tokens(self, messages: list[Message], tools: Sequence[Any] | None) -> list[int]:
        """Where a text spells a special token, such as the end of a turn, it stays text."""

        quoting = copy.copy(self)
        quoting._variables, tools = self._marked((self._variables, tools or None), self._spelt)
        messages = [
            self._marked(x, self._spelt_by_others if x["role"] in ("user", "tool") else self._spelt)
            for x in messages
        ]
        messages = self._with_one_system_turn(messages)
        if self.response.has_json_calls and not self.reads("tool_calls"):
            messages = list(map(_with_calls_as_text, messages))
        rendered = quoting._render(messages, tools)
        quoting._require_whole(rendered, messages, tools)
        self._require_not_huge(_MARK.sub("", rendered))
        ids: list[int] = []
        for number, part in enumerate(_MARK.split(rendered)):
            is_quoted, adds = number % 2 == 1, not (number or self._is_chat)
            text = self._quotable[int(part)] if is_quoted else part
            # No option makes a tokenizer split a token that is not special.
            for piece in (text[0], text[1:]) if is_quoted and text in _TOOL_MARKS else (text,):
                ids += self.tokenizer.encode(
                    piece, add_special_tokens=adds, split_special_tokens=is_quoted, verbose=False
                )
        return ids

    def _marked(self, x: Any, spelt: re.Pattern[str]) -> Any:
        if isinstance(x, str):
            return spelt.sub(lambda own: f"{_NONCE}n{self._quotable.index(own[0])}x", _checked(x))
        if isinstance(x, dict):
            return dict(self._marked(list(x.items()), spelt))
        return [self._marked(own, spelt) for own in x] if isinstance(x, list | tuple) else x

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
        if self.date is not None:
            source = self.tokenizer.get_chat_template(tools=tools or None)
            options["chat_template"] = _with_date(self.date, source)
        try:
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except (TemplateError, TypeError, RecursionError) as error:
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


def _with_calls_as_text(message: Message) -> Message:
    """SmolLM3's template asks for calls in this form, but shows only a message's content.

    Without the reasoning that led to a call, that model tends to repeat the call.
    """
    rest = {name: x for name, x in message.items() if name != "tool_calls"}
    parts = [message["content"]] if message["content"] else []
    if "tool_calls" in message and (thought := message.get("reasoning_content")):
        parts.insert(0, f"<think>\n{str(thought).strip()}\n</think>")
    for function in (call["function"] for call in message.get("tool_calls", ())):
        call = {"name": function["name"], "arguments": function.get("arguments", {})}
        parts.append(f"{CALL_OPENING}\n{json.dumps(call, ensure_ascii=False)}\n{CALL_CLOSING}")
    return rest | {"content": "\n".join(parts)}


def _any_token(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _with_date(date: datetime, template: str) -> str:
    return _NOW.sub(lambda call: json.dumps(date.strftime(call[1][1:-1])), template)


def _checked(text: str) -> str:
    if found := re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"the text holds {found[0]!a}, which is NUL or not valid Unicode")
    return text
