"""Turns messages into tokens."""

from __future__ import annotations

import re
from typing import Any

from jinja2 import TemplateError  # torch needs it too

from sfi_cuda._tools.loading import context_of, encode_start, require_vocabulary

Message = dict[str, str]

# A document cannot hold NUL, so no text is taken for this mark.
_MARK = re.compile("\0(\\d+)\0")


class Template:
    def __init__(self, tokenizer: Any, system: str | None, config: Any, new_tokens: int) -> None:
        self._tokenizer, self._config, self._new_tokens = tokenizer, config, new_tokens
        self._context = context_of(config)
        self._system = [{"role": "system", "content": system}] if system else []
        self._is_chat = tokenizer.chat_template is not None
        added = tokenizer.added_tokens_decoder.values()
        self._special = sorted({x.content for x in added if x.special}, key=len, reverse=True)

    def question(self, question: str, document: str | None = None) -> Message:
        """Only the first question of a conversation comes with the document."""
        text = f"Question: {question}" if document or not self._is_chat else question
        text = f"{document}\n\n{text}" if document else text
        return {"role": "user", "content": text if self._is_chat else f"{text}\nAnswer:"}

    def shared_start(self, messages: list[Message], document: str | None = None) -> list[int]:
        """The tokens that come before any next question."""
        one, other = (self.encode([*messages, self.question(x, document)]) for x in "A1")
        return one[: max(shared_length(one, other) - 1, 0)]

    def encode(self, messages: list[Message]) -> list[int]:
        """It refuses a prompt that leaves no room for the answer, a huge one without reading it."""
        if messages[0]["role"] != "system":
            messages = self._system + messages
        for text in (message["content"] for message in messages):
            _require_text(text)
            start = text[: 64 * self._context]
            if len(text) > 8 * self._context and (
                len(encode_start(self._tokenizer, start, self._context)) > self._context
            ):
                raise ValueError(
                    f"the text is longer than the model's context, {self._context} tokens"
                )
        ids = self._tokens(messages)
        require_vocabulary(self._config, ids)
        if not ids:
            raise ValueError("the prompt has no tokens")
        if len(ids) + self._new_tokens > self._context:
            raise ValueError(
                f"the prompt would have {len(ids)} tokens and the answer {self._new_tokens} "
                f"(--max-new-tokens), but the model's context is {self._context}"
            )
        return ids

    def _tokens(self, messages: list[Message]) -> list[int]:
        """Where a text spells a special token, such as the end of a turn, it stays text."""
        special = re.compile("|".join(map(re.escape, self._special)) or "(?!)")

        def marked(text: str) -> str:
            return special.sub(lambda found: f"\0{self._special.index(found[0])}\0", text)

        messages = [x | {"content": marked(x["content"])} for x in messages]
        rendered = self._render(messages)
        if self._system and messages[0]["content"].strip() not in rendered:
            raise ValueError("the model's chat template leaves the system prompt out")
        parts = _MARK.split(rendered)
        ids: list[int] = []
        for number, part in enumerate(parts):
            is_quoted, adds = number % 2 == 1, not (number or self._is_chat)
            text = self._special[int(part)] if is_quoted else part
            ids += self._tokenizer.encode(
                text, add_special_tokens=adds, split_special_tokens=is_quoted, verbose=False
            )
        return ids

    def _render(self, messages: list[Message]) -> str:
        if not self._is_chat:
            gaps = ("" if x["role"] == "assistant" else "\n\n" for x in messages)
            return "".join(
                gap + x["content"] for gap, x in zip(gaps, messages, strict=True)
            ).removeprefix("\n\n")
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, tokenize=False
                )
            )
        except TemplateError as error:
            raise ValueError(f"the model's chat template refuses the messages: {error}") from error


def shared_length(one: list[int], other: list[int]) -> int:
    """How many of their first tokens are the same."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))


def _require_text(text: str) -> None:
    if found := re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"the text holds {found[0]!a}, which is NUL or not valid Unicode")
