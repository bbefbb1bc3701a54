"""A file of prompts, as JSON Lines or one JSON array. Each may be a logged OpenAI request."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from sfi_cuda._tools.ask.template import Message
from sfi_cuda._tools.terminal import note

_ROLES = ("system", "developer", "user", "assistant", "tool")
_KEYS = ("prompt", "messages", "tools", "expected")
_PARTS_OF_A_PROMPT = ("system", "instructions", "functions", "context", "documents")


class Prompt(NamedTuple):
    name: str
    messages: list[Message]
    expected: list[str]
    """A right answer holds one of these."""
    tools: list[dict[str, Any]] | None = None


def parse_prompts(text: str, path: str) -> list[Prompt]:
    prompts, ignored = [], set[str]()
    for name, given in _entries(text, path):
        if not isinstance(given, dict):
            given = {"messages" if isinstance(given, list) else "prompt": given}
        if isinstance(given.get("body"), dict):  # OpenAI's batch files
            given = {key: x for key, x in given.items() if key != "body"} | given["body"]
        try:
            prompts.append(_prompt(name, given))
        except ValueError as error:
            raise ValueError(f"{path}, {name}: {error}") from error
        ignored |= given.keys() - _KEYS
    if not prompts:
        raise ValueError(f"{path} holds no prompt")
    if ignored:
        names = ", ".join(map(json.dumps, sorted(ignored)))
        note(f'These keys of {path} are ignored: {names}. A right answer goes under "expected".')
    return prompts


def _entries(text: str, path: str) -> Iterator[tuple[str, Any]]:
    """Only a newline ends a line: JSON's strings may hold Unicode's other line breaks."""
    with suppress(ValueError, RecursionError):
        whole = json.loads(text)
        is_array = isinstance(whole, list) and not any(map(_has_role, whole))
        if is_array or "\n" in text.strip():
            yield from ((f"prompt {n}", x) for n, x in enumerate(whole if is_array else [whole], 1))
            return
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line := line.strip().lstrip("\ufeff"):
                yield f"line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{path}, line {number}: it is not JSON ({getattr(error, 'msg', error)}). Give one "
                "prompt on each line or one JSON array, or for a document, add questions."
            ) from error


def _prompt(name: str, given: dict[str, Any]) -> Prompt:
    if ("prompt" in given) == ("messages" in given):
        raise ValueError(f'it must have either "prompt" or "messages", but has {list(given)}')
    for key in given:
        if key.lower() in _PARTS_OF_A_PROMPT or (key != key.lower() and key.lower() in _KEYS):
            raise ValueError(f'"{key}" would be ignored: use {", ".join(_KEYS)}, or --system')
    if "prompt" in given and not _is_text(given["prompt"]):
        raise ValueError("the prompt must be a string that is not empty")
    messages = given.get("messages", [{"role": "user", "content": given.get("prompt")}])
    if not (isinstance(messages, list) and messages and all(map(_has_role, messages))):
        raise ValueError('"messages" must be a list of objects with a "role" and a "content"')
    messages = list(map(message_of, messages))
    if messages[-1]["role"] == "assistant":
        raise ValueError('its last message is an answer: give that as "expected"')
    tools = given.get("tools") or []
    if not (isinstance(tools, list) and all(map(_is_function, tools))):
        raise ValueError('"tools" must be a list of functions, each with a "name"')
    expected = [] if given.get("expected") is None else given["expected"]
    expected = expected if isinstance(expected, list) else [expected]
    expected = [str(x).removesuffix(".0") if type(x) in (int, float) else x for x in expected]
    if not all(map(_is_text, expected)):
        raise ValueError('"expected" must be a string or a number, or a list of them')
    return Prompt(name, messages, expected, tools)


def message_of(given: dict[str, Any]) -> Message:
    """As chat templates expect it: the content is a string, and a call's arguments are parsed."""
    message = {key: x for key, x in given.items() if x is not None and x != []}
    if (role := message.get("role")) not in _ROLES:
        raise ValueError(f"a role is {role!r}, but must be one of: {', '.join(_ROLES)}")
    content = message.get("content", "" if role == "assistant" else None)
    if isinstance(content, list):
        for part in content:
            if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
                raise ValueError(f"a message has a part that is no text: {json.dumps(part)[:40]}")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str) or "function_call" in message:
        raise ValueError('"messages" must be objects with a text as "content", or "tool_calls"')
    calls = message.get("tool_calls", [])
    if not (isinstance(calls, list) and all(_is_function(x) and "function" in x for x in calls)):
        raise ValueError('"tool_calls" must be a list of objects with a "function" and its "name"')
    for function in (call["function"] for call in calls):
        with suppress(KeyError, TypeError, ValueError):  # A model's broken JSON stays as it was.
            function["arguments"] = json.loads(function["arguments"])
    return message | {"content": content}


def _is_text(x: object) -> bool:
    return isinstance(x, str) and bool(x.strip())


def _has_role(x: object) -> bool:
    return isinstance(x, dict) and _is_text(x.get("role"))


def _is_function(x: object) -> bool:
    function = x.get("function", x) if isinstance(x, dict) else None
    return isinstance(function, dict) and _is_text(function.get("name"))
