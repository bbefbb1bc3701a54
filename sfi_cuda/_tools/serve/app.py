"""The endpoints. One thread runs the model, so requests are answered in the order of arrival."""

from __future__ import annotations

import asyncio
import json
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import Response, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from sfi_cuda._tools.ask.template import TooLongError
from sfi_cuda._tools.serve.model import Job, Model
from sfi_cuda._tools.serve.replies import ChatReply, CompletionReply, Json, ResponsesReply
from sfi_cuda._tools.serve.requests import Chat, Completion, Refusal, Responses
from sfi_cuda._tools.terminal import note

_BYTES_PER_TOKEN, _SPARE_BYTES = 128, 1 << 20  # A request's body may be this long.

Reply = CompletionReply | ResponsesReply


class _ClientLeft(Exception):
    pass


def make_app(name: str, model: Model) -> FastAPI:
    app, worker = FastAPI(openapi_url=None), ThreadPoolExecutor(1)
    listed = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "sfi_cuda"}
    for kind in (ValueError, MemoryError, HTTPException, Exception):
        app.add_exception_handler(kind, lambda _, error: _json(*_error(error)))

    async def body_of(http: Request) -> Json:
        return await _read(http, _BYTES_PER_TOKEN * model.context + _SPARE_BYTES)

    async def answered(
        http: Request, request: Chat | Completion, reply_to: Callable[[Job], Reply]
    ) -> Response:
        exchange = _Exchange(http)
        worker.submit(exchange.run, model, request, reply_to)
        if isinstance(first := await exchange.next(), BaseException):
            exchange.close()
            return _json(*_error(first))
        if request.stream:
            return StreamingResponse(exchange.events(first), media_type="text/event-stream")
        exchange.close()
        return _json(first)

    @app.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        request = Chat.model_validate(await body_of(http))
        return await answered(http, request, lambda job: ChatReply(name, request, job))

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        request = Completion.model_validate(await body_of(http))
        return await answered(http, request, lambda job: CompletionReply(name, request, job))

    @app.post("/v1/responses")
    async def responses(http: Request) -> Response:
        request = Responses.model_validate(await body_of(http))
        return await answered(http, request.as_chat(), lambda x: ResponsesReply(name, request, x))

    @app.post("/v1/systemone")
    async def decisions(http: Request) -> Response:
        decided = await asyncio.wrap_future(worker.submit(model.decide, await body_of(http)))
        return _json({"model": name} | decided)

    @app.post("/v1/audio/transcriptions")
    async def transcriptions() -> Response:
        raise ValueError("/v1/audio/transcriptions is not supported: this server takes only text")

    @app.api_route("/v1/models", methods=["GET", "OPTIONS"])
    async def models() -> Response:
        return _json({"object": "list", "data": [listed]})

    @app.get("/v1/models/{any_name:path}")
    async def one_model() -> Response:
        return _json(listed)

    @app.post("/load_model")
    async def load_model() -> Response:
        """Every name stands for the one model, which is loaded."""
        ready = _event({"status": "ready", "model": name, "cached": True})
        return Response(ready, media_type="text/event-stream")

    @app.post("/reset")
    async def reset() -> Response:
        await asyncio.wrap_future(worker.submit(model.reset))
        return _json({"status": "ok"})

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok"})

    return app


class _Exchange:
    """Carries one request's results from the model's thread, and stops it if the client leaves."""

    def __init__(self, http: Request) -> None:
        self._loop, self._is_closed = asyncio.get_running_loop(), False
        self._results: asyncio.Queue[Any] = asyncio.Queue()
        self._watcher = asyncio.ensure_future(http.receive())  # Only a hang-up can still arrive.
        self._watcher.add_done_callback(lambda _: self.close())

    def close(self) -> None:
        self._is_closed = True
        self._watcher.cancel()

    def run(
        self, model: Model, request: Chat | Completion, reply_to: Callable[[Job], Reply]
    ) -> None:
        """In the model's thread. It sends JSON, and then None or an error."""
        try:
            self._check()
            reply = reply_to(job := model.prepare(request))
            if request.stream:
                self._send(reply.opening())
                answer = model.answer(job, lambda *x: self._send(reply.piece(*x)), self._check)
                self._send([*reply.closing(answer), None])
            else:
                self._send([reply.whole(model.answer(job, None, self._check))])
        except Exception as error:
            if not isinstance(error, ValueError | MemoryError | RecursionError | _ClientLeft):
                note(traceback.format_exc())
            self._send([error.with_traceback(None)])  # Its frames would keep a KV cache alive.

    async def next(self) -> Any:
        return await self._results.get()

    async def events(self, result: Any) -> AsyncIterator[str]:
        try:
            while isinstance(result, dict):
                yield _event(last := result)
                result = await self.next()
            if result is not None:
                yield _event(_error(result)[0])
            elif "type" not in last:  # The Responses API ends with an event of its own.
                yield "data: [DONE]\n\n"
        finally:
            self.close()

    def _check(self) -> None:
        if self._is_closed:
            raise _ClientLeft

    def _send(self, results: Iterable[Any]) -> None:
        for result in results:
            self._loop.call_soon_threadsafe(self._results.put_nowait, result)


async def _read(http: Request, most: int) -> Json:
    # A web page can send other types to this machine without the browser asking first.
    if not http.headers.get("content-type", "").lower().startswith("application/json"):
        raise ValueError("the Content-Type must be application/json")
    data = bytearray()
    async for part in http.stream():
        data += part
        if len(data) > most:
            raise TooLongError(f"the request has more than {most} bytes, too many for the context")
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the request is not JSON: {error}") from error
    if not isinstance(body, dict):
        raise ValueError("the request must be a JSON object")
    return body


def _error(error: BaseException) -> tuple[Json, int]:
    """In OpenAI's form, with its status."""
    if isinstance(error, ValidationError):
        error = next(_refusals(error))
    if isinstance(error, RecursionError):
        error = ValueError("the request is nested too deeply")
    status, message = 500, f"the server failed with {type(error).__name__}: see its log"
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, ValueError | MemoryError):
        status, message = 400 if isinstance(error, ValueError) else 503, str(error)
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "context_length_exceeded" if isinstance(error, TooLongError) else None
    param = error.param if isinstance(error, Refusal) else None
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}, status


def _refusals(error: ValidationError) -> Iterator[Refusal]:
    """The deepest comes first: of a field's several forms, it is the one that was meant."""
    for own in sorted(error.errors(), key=lambda x: -len(x["loc"])):
        # pydantic also names the forms, as in `list[int]` and `NamedTool`.
        first, *rest = map(str, own["loc"])
        path = [x for x in rest if x.replace("_", "").isalnum() and x == x.lower() and x != "str"]
        cause = "it is not supported" if own["type"] == "extra_forbidden" else own["msg"]
        yield Refusal(".".join([first, *path]), cause)


def _json(body: Json, status: int = 200) -> Response:
    """In ASCII, since an error may quote text that is not valid Unicode."""
    return Response(json.dumps(body), status, media_type="application/json")


def _event(body: Json) -> str:
    name = f"event: {body['type']}\n" if "type" in body else ""
    return f"{name}data: {json.dumps(body)}\n\n"
