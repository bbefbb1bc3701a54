"""A file of prompts, as JSON Lines."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from sfi_cuda._tools.ask.template import Message

_ROLES = ("system", "developer", "user", "assistant", "tool")
_KEYS = ("prompt", "messages", "expected")


class Prompt(NamedTuple):
    name: str
    messages: list[Message]
    expected: list[str]
    """A right answer holds one of these."""


def parse_prompts(text: str, path: str) -> list[Prompt]:
    """Only a newline ends a line: JSON's strings may hold Unicode's other line breaks."""
    prompts = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line := line.strip().lstrip("\ufeff"):
                prompts.append(_prompt(f"line {number}", json.loads(line)))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {number}: it is not JSON ({error.msg}, column {error.colno}). "
                "Give one prompt on each line, or for a document, add questions."
            ) from error
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}: {error}") from error
    if not prompts:
        raise ValueError(f"{path} holds no prompt")
    return prompts


def _prompt(name: str, given: Any) -> Prompt:
    if not isinstance(given, dict):
        given = {"messages" if isinstance(given, list) else "prompt": given}
    if ("prompt" in given) == ("messages" in given):
        raise ValueError('it must have either "prompt" or "messages"')
    for key in given:
        if key.lower() == "system" or (key != key.lower() and key.lower() in _KEYS):
            raise ValueError(f'"{key}" would be ignored: use {", ".join(_KEYS)}, or --system')
    if "prompt" in given and not _is_text(given["prompt"]):
        raise ValueError("the prompt must be a string that is not empty")
    messages = given.get("messages", [{"role": "user", "content": given.get("prompt")}])
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise ValueError(
            '"messages" must be a list of objects whose "role" and "content" are strings'
        )
    for role in (x["role"] for x in messages if x["role"] not in _ROLES):
        raise ValueError(f"a role is {role!r}, but must be one of: {', '.join(_ROLES)}")
    if messages[-1]["role"] == "assistant":
        raise ValueError('its last message is an answer: give that as "expected"')
    expected = [] if given.get("expected") is None else given["expected"]
    expected = expected if isinstance(expected, list) else [expected]
    expected = [str(x).removesuffix(".0") if type(x) in (int, float) else x for x in expected]
    if not all(map(_is_text, expected)):
        raise ValueError('"expected" must be a string or a number, or a list of them')
    return Prompt(name, [{key: x[key] for key in ("role", "content")} for x in messages], expected)


def _is_text(x: object) -> bool:
    return isinstance(x, str) and bool(x.strip())


def _is_message(x: object) -> bool:
    return isinstance(x, dict) and _is_text(x.get("role")) and isinstance(x.get("content"), str)
