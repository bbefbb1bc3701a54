"""An answer in the forms of OpenAI's three endpoints, whole or as events."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator
from typing import Any

from sfi_cuda._tools.ask.answer import Answer
from sfi_cuda._tools.serve.model import Job
from sfi_cuda._tools.serve.requests import Responses, Sampling

Json = dict[str, Any]


def _id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def _usage(job: Job, answer: Answer, read: str, written: str) -> Json:
    cached = answer.stats.reused_tokens if answer.stats else 0
    return {
        f"{read}_tokens": len(job.ids),
        f"{written}_tokens": len(answer.tokens),
        "total_tokens": len(job.ids) + len(answer.tokens),
        f"{read}_tokens_details": {"cached_tokens": cached},
        f"{written}_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
    }


class CompletionReply:
    """A stream is `opening`, then `piece` for each piece of text, then `closing`."""

    _prefix, _kinds = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, model: str, request: Sampling, job: Job) -> None:
        self._request, self._job = request, job
        self._head = {"id": _id(self._prefix), "created": int(time.time()), "model": model}

    def whole(self, answer: Answer) -> Json:
        choice = self._choice(self._content(answer), _finish_reason(answer))
        usage = _usage(self._job, answer, "prompt", "completion")
        return self._head | {"object": self._kinds[0], "choices": [choice], "usage": usage}

    def opening(self) -> Iterator[Json]:
        yield from self.piece(self._job.echo, False)

    def piece(self, text: str, is_reasoning: bool) -> Iterator[Json]:
        yield self._chunk({"text": text})

    def closing(self, answer: Answer) -> Iterator[Json]:
        yield self._chunk(self._last(), _finish_reason(answer))
        if self._request.stream_options.include_usage:
            usage = _usage(self._job, answer, "prompt", "completion")
            yield self._head | {"object": self._kinds[1], "choices": [], "usage": usage}

    def _content(self, answer: Answer) -> Json:
        return {"text": self._job.echo + answer.text}

    def _last(self) -> Json:
        return {"text": ""}

    def _choice(self, content: Json, reason: str | None) -> Json:
        return {"index": 0, "logprobs": None, "finish_reason": reason} | content

    def _chunk(self, content: Json, reason: str | None = None) -> Json:
        return self._head | {"object": self._kinds[1], "choices": [self._choice(content, reason)]}


class ChatReply(CompletionReply):
    _prefix, _kinds = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def opening(self) -> Iterator[Json]:
        yield self._chunk({"delta": {"role": "assistant", "content": ""}})

    def piece(self, text: str, is_reasoning: bool) -> Iterator[Json]:
        yield self._chunk({"delta": {"reasoning_content" if is_reasoning else "content": text}})

    def closing(self, answer: Answer) -> Iterator[Json]:
        for index, call in enumerate(_calls(answer)):
            yield self._chunk({"delta": {"tool_calls": [call | {"index": index}]}})
        yield from super().closing(answer)

    def _content(self, answer: Answer) -> Json:
        text = None if answer.calls and not answer.text.strip() else answer.text
        parts = {"reasoning_content": answer.reasoning, "tool_calls": _calls(answer)}
        message = {"role": "assistant", "content": text} | {n: x for n, x in parts.items() if x}
        return {"message": message}

    def _last(self) -> Json:
        return {"delta": {}}


def _finish_reason(answer: Answer) -> str:
    return "tool_calls" if answer.calls and answer.finish_reason == "stop" else answer.finish_reason


def _calls(answer: Answer) -> list[Json]:
    return [{"id": _id("call_"), "type": "function", "function": x._asdict()} for x in answer.calls]


class ResponsesReply:
    """Its output is a list of items: reasoning, a message and function calls."""

    def __init__(self, model: str, request: Responses, job: Job) -> None:
        self._job, self._output, self._count = job, list[Json](), 0
        self._head = {"id": _id("resp_"), "object": "response", "created_at": int(time.time())}
        self._head |= {"model": model, "store": False, "error": None}
        shown = {"tools", "tool_choice", "parallel_tool_calls", "instructions", "max_output_tokens"}
        self._head |= request.model_dump(include=shown)
        self._pieces: list[str] = []

    def whole(self, answer: Answer) -> Json:
        for text, is_reasoning in ((answer.reasoning, True), (answer.text, False)):
            list(self.piece(text, is_reasoning) if text else ())
        *_, last = self.closing(answer)
        return dict(last["response"])

    def opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._head | {"status": "in_progress", "output": []})

    def piece(self, text: str, is_reasoning: bool) -> Iterator[Json]:
        kind = "reasoning" if is_reasoning else "message"
        if not self._output or self._output[-1]["type"] != kind:
            yield from self._close_text()
            own: Json = {"summary": []} if is_reasoning else {"role": "assistant"}
            yield self._open({"type": kind, "content": []} | own, "rs_" if is_reasoning else "msg_")
            yield self._part_event("content_part.added", part=self._part())
        self._pieces.append(text)
        yield self._part_event(f"{self._part_kind()}.delta", delta=text, logprobs=[])

    def closing(self, answer: Answer) -> Iterator[Json]:
        yield from self._close_text()
        for name, arguments in answer.calls:
            call = {"type": "function_call", "call_id": _id("call_"), "name": name}
            yield self._open(call | {"arguments": ""}, "fc_")
            yield self._item_event("function_call_arguments.delta", delta=arguments)
            yield self._item_event("function_call_arguments.done", name=name, arguments=arguments)
            yield self._close(arguments=arguments)
        is_cut = answer.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        usage = _usage(self._job, answer, "input", "output")
        facts: Json = {"status": status, "output": self._output, "usage": usage}
        facts["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        yield self._event(status, response=self._head | facts)

    def _close_text(self) -> Iterator[Json]:
        if self._pieces:
            part, self._pieces = self._part(), []
            yield self._part_event(f"{self._part_kind()}.done", text=part["text"], logprobs=[])
            yield self._part_event("content_part.done", part=part)
            yield self._close(content=[part])

    def _part_kind(self) -> str:
        return "reasoning_text" if self._output[-1]["type"] == "reasoning" else "output_text"

    def _part(self) -> Json:
        part: Json = {"type": self._part_kind(), "text": "".join(self._pieces)}
        return part | ({"annotations": []} if part["type"] == "output_text" else {})

    def _open(self, item: Json, prefix: str) -> Json:
        self._output.append(item | {"id": _id(prefix), "status": "in_progress"})
        return self._item_event("output_item.added", item=self._output[-1])

    def _close(self, **fields: object) -> Json:
        self._output[-1] = self._output[-1] | fields | {"status": "completed"}
        return self._item_event("output_item.done", item=self._output[-1])

    def _part_event(self, name: str, /, **fields: object) -> Json:
        return self._item_event(name, content_index=0, **fields)

    def _item_event(self, name: str, /, **fields: object) -> Json:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return self._event(name, **place, **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        self._count += 1
        return {"type": f"response.{name}", "sequence_number": self._count - 1} | fields
