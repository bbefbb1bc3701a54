"""How a model marks the parts of its answer: reasoning, text and tool calls."""

from __future__ import annotations

import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

REASONING_FIELDS = ("reasoning_content", "thinking")
CALL_OPENING, CALL_CLOSING = "<tool_call>", "</tool_call>"

# For models of which transformers has no response template. Each key is a sign in a chat template.
_REASONING_MARKS = {
    "</think>": ("<think>", "</think>"),
    "<|channel|>final": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}
_JSON_CALLS = {
    "open_pattern": rf"\s*{CALL_OPENING}",
    # Only outside a string, so after whole strings alone.
    "close_pattern": rf'{CALL_CLOSING}(?<={CALL_OPENING}(?:[^"]|"(?:[^"\\]|\\.)*")*)',
    "repeats": True,
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}


class ResponseFormat:
    def __init__(self, tokenizer: Any, config: Any) -> None:
        from transformers.cli.serving.utils import get_response_template

        self._tokenizer, chat = tokenizer, str(tokenizer.chat_template)
        # One version of transformers takes a model here, and another its config.
        model = SimpleNamespace(config=config, model_type=config.model_type)
        self._template = get_response_template(tokenizer, model) or _usual_template(chat)
        fields = self._template["fields"]
        self._fields = {x: fields[x] for x in (*REASONING_FIELDS, "content") if x in fields}
        if "think>" not in f"{chat}{tokenizer.added_tokens_encoder}":
            # transformers gives Qwen2 the template of Qwen3.
            self._fields = {n: x for n, x in self._fields.items() if x.get("open") != "<think>"}
        self.reasoning = next((x for n, x in self._fields.items() if n != "content"), None)
        self._calls = fields.get("tool_calls")
        self.has_json_calls = (
            CALL_OPENING in chat and '"arguments' in chat and "<function=" not in chat
        )
        """Whether its calls are JSON between `CALL_OPENING` and `CALL_CLOSING`."""

    @property
    def shows_calls(self) -> bool:
        return self.has_json_calls or self._calls is not None

    def parser(self, prompt: list[int], tools: Sequence[Any] = (), is_forced: bool = False) -> Any:
        """transformers' parser, or None if all is text. Without `tools`, a call stays text too.

        A forced call is in JSON, whatever the model's own form is.
        """
        prefix = self._tokenizer.decode(prompt[-256:])
        fields = {n: x if n == "content" else _at_start(x, prefix) for n, x in self._fields.items()}
        if tools:
            fields["tool_calls"] = _JSON_CALLS if is_forced or self.has_json_calls else self._calls
        elif not (self.reasoning or fields.get("content", {}).keys() & {"open", "open_pattern"}):
            return None
        options = {"prefix": prefix}
        options |= {"tools": list(tools)} if tools else {}
        return self._tokenizer.get_response_parser(self._template | {"fields": fields}, **options)

    def is_reasoning_after(self, prompt: list[int]) -> bool:
        """Whether the chat template has opened the reasoning itself."""
        events = self.parser(prompt).initial_events if self.reasoning else []
        own = [x["type"] for x in events if x["field"] in REASONING_FIELDS]
        return bool(own) and own[-1] != "region_close"

    def reasoning_opening(self) -> list[int]:
        """The tokens with which the model begins to reason. It may have none."""
        opening = next(iter(_listed((self.reasoning or {}).get("open"))), "")
        return list(self._tokenizer.encode(opening, add_special_tokens=False))

    def closes_reasoning(self, tokens: list[int]) -> bool:
        assert self.reasoning is not None
        pattern = self.reasoning.get("close_pattern") or _any_of(self.reasoning.get("close"))
        return re.search(pattern, self._tokenizer.decode(tokens[-64:])) is not None


def _usual_template(chat: str) -> dict[str, Any]:
    fields: dict[str, Any] = {"content": {"content": "text"}}
    for sign, (opening, closing) in _REASONING_MARKS.items():
        if sign in chat:
            fields["reasoning_content"] = {"open": opening, "close": closing, "content": "text"}
            break
    # The chat template may have opened the reasoning, at the very end of the prompt.
    return {"start_anchor_pattern": r"(?s)\A.*?(?=(?:<think>\s*)?\Z)", "fields": fields}


def _at_start(reasoning: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Once the text has begun, a mark of reasoning is one of its words."""
    opening = reasoning.get("open_pattern") or _any_of(reasoning.get("open"))
    rest = {name: x for name, x in reasoning.items() if name != "open"}
    start = rf"(?<=(?:\A|{re.escape(prefix[-32:])})\s*)"
    return rest | {"open_pattern": f"{start}(?:{opening})"} if opening else reasoning


def _any_of(marks: str | list[str] | None) -> str:
    return "|".join(map(re.escape, _listed(marks)))


def _listed(marks: str | list[str] | None) -> list[str]:
    return [marks] if isinstance(marks, str) else marks or []
