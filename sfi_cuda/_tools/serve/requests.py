"""The requests of OpenAI's API. Each field is obeyed, harmless, at its default, or refused."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

_HARMLESS = ("model", "user", "metadata", "safety_identifier", "prompt_cache_key")
_ITEM_FIELDS = {"type", "role", "content", "id", "status"}
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]


class Refusal(ValueError):
    def __init__(self, param: str, cause: str) -> None:
        super().__init__(f"{param}: {cause}")
        self.param = param


class _Fields(BaseModel):
    """It refuses every field that it does not declare."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    harmless: ClassVar[tuple[str, ...]] = ()
    only: ClassVar[dict[str, list[Any]]] = {}
    """Fields that are not implemented, with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {n: x for n, x in given.items() if x is not None and n not in cls.harmless}
        return {n: x for n, x in kept.items() if x not in cls.only.get(n, ())}


class Function(_Fields):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(_Fields):
    type: Literal["function"]
    function: Function


class _Named(_Fields):
    name: str


class NamedTool(_Fields):
    type: Literal["function"]
    function: _Named


class _Schema(_Fields):
    harmless = ("name", "description", "strict")  # A schema is always followed strictly.
    schema_: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class Format(_Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise Refusal("response_format", "json_schema and its type must be given together")
        return None if self.type == "text" else (self.json_schema or _Schema()).schema_


class _StreamOptions(_Fields):
    harmless = ("include_obfuscation",)
    include_usage: bool = False


class Sampling(_Fields):
    harmless: ClassVar[tuple[str, ...]] = _HARMLESS
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class Completion(Sampling):
    only: ClassVar = {"n": [1], "best_of": [1], "suffix": [""]}
    prompt: str | list[int] | Annotated[list[str] | list[list[int]], Field(max_length=1)]
    echo: bool = False


class Chat(Sampling):
    only: ClassVar = {
        "n": [1],
        "logprobs": [False],
        "top_logprobs": [0],
        "store": [False],
        "modalities": [["text"]],
        "service_tier": ["auto", "default"],
        "verbosity": ["medium"],
        "prompt_cache_retention": ["in_memory"],
        "prompt_cache_options": [{}],
        "functions": [[]],
        "function_call": ["none"],
    }
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    response_format: Format = Format(type="text")
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


class _Reasoning(_Fields):
    effort: str | None = None


class _Text(_Fields):
    only: ClassVar = {"verbosity": ["medium"]}
    format: dict[str, Any] = {"type": "text"}


class Responses(Sampling):
    """Nothing is stored, and whatever would refer to a stored response is refused."""

    harmless = (*_HARMLESS, "store")
    only: ClassVar = {
        "background": [False],
        "include": [[]],
        "top_logprobs": [0],
        "truncation": ["disabled"],
        "service_tier": ["auto", "default"],
        "prompt_cache_retention": ["in_memory"],
        "prompt_cache_options": [{}],
    }
    input: str | Annotated[list[dict[str, Any]], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: _Count | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    chat_template_kwargs: dict[str, Any] = {}

    def as_chat(self) -> Chat:
        shared = self.model_dump(include=Chat.model_fields.keys() & type(self).model_fields.keys())
        choice, style = self.tool_choice, self.text.format
        own = {"messages": self._messages(), "max_completion_tokens": self.max_output_tokens}
        own |= {"tools": [_nested(x, "function") for x in self.tools]}
        return Chat.model_validate(
            shared
            | own
            | {"tool_choice": choice if isinstance(choice, str) else _nested(choice, "function")}
            | {"response_format": _nested(style, "json_schema")}
            | {"reasoning_effort": self.reasoning.effort}
        )

    def _messages(self) -> list[dict[str, Any]]:
        items = self.input if isinstance(self.input, list) else [_turn("user", self.input)]
        messages = [_turn("system", self.instructions)] if self.instructions else []
        for item in items:
            kind, call = item.get("type", "message"), item.get("call_id")
            if kind == "message":
                for name in {n for n, x in item.items() if x is not None} - _ITEM_FIELDS:
                    raise Refusal("input", f"a message's {name!r} is not supported")
                messages.append(_turn(item.get("role"), item.get("content")))
            elif kind == "function_call_output":
                messages.append(_turn("tool", item.get("output")) | {"tool_call_id": call})
            elif kind == "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append(_turn("assistant", ""))
                function = {name: item.get(name) for name in ("name", "arguments")}
                own = {"id": call, "type": "function", "function": function}
                messages[-1].setdefault("tool_calls", []).append(own)
            elif kind != "reasoning":  # Chat templates leave out earlier reasoning too.
                raise Refusal("input", f"an item of the type {kind!r} is not supported")
        return messages


def _turn(role: object, content: object) -> dict[str, Any]:
    return {"role": role, "content": content}


def _nested(flat: dict[str, Any], kind: str) -> dict[str, Any]:
    """A chat request has these fields one level further down."""
    rest = {name: x for name, x in flat.items() if name != "type"}
    return {"type": kind, kind: rest} if flat.get("type") == kind else flat
