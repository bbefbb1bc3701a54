"""The served model. It turns a request into a prompt and its rules, and answers it."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import transformers
from torch import Tensor

import sfi_cuda
from sfi_cuda._tools.ask.answer import Answer, Asker, Rules, Show
from sfi_cuda._tools.ask.prompts import message_of
from sfi_cuda._tools.ask.template import Message, Template
from sfi_cuda._tools.driver import Driver
from sfi_cuda._tools.serve.grammar import Constraint, Grammars
from sfi_cuda._tools.serve.requests import Chat, Completion, Function, NamedTool, Refusal, Sampling
from sfi_cuda._tools.serve.sampling import Penalties, sampling_options
from sfi_cuda._tools.terminal import note

_MESSAGE_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content"}
_MESSAGE_FIELDS |= {"parsed"}  # The `openai` client adds it to an answer, as a copy of the content.


@dataclass
class Job:
    ids: list[int]
    asker: Asker
    seed: int
    processors: list[Callable[[Tensor, Tensor], Tensor]] = field(default_factory=list)
    echo: str = ""


class Model:
    """Only one thread may use it at a time."""

    def __init__(
        self, model: Any, template: Template, config: sfi_cuda.Config, prefix_cache: int
    ) -> None:
        self._model, self._template, self._config = model, template, config
        self._prefix_cache, self.context = prefix_cache, template.context
        self._vocabulary = len(model.get_input_embeddings().weight)
        ends = template.end_tokens(model.generation_config)
        self._grammars = Grammars(template.tokenizer, self._vocabulary, ends)
        self.reset()

    def reset(self) -> None:
        """Forgets all earlier requests."""
        tokenizer = self._template.tokenizer
        sfi_cuda.patch(self._model, tokenizer, self._config, prefix_cache=self._prefix_cache)

    def prepare(self, request: Chat | Completion) -> Job:
        return self._chat(request) if isinstance(request, Chat) else self._completion(request)

    def answer(self, job: Job, show: Show | None, check: Callable[[], None]) -> Answer:
        """It calls `check`, which may raise, after each chunk of the prompt and for each token.

        The log has a request's figures, and none of its text.
        """

        def checked(input_ids: Tensor, scores: Tensor) -> Tensor:
            check()
            return scores

        driver, outcome = Driver(self._model, self._config), "cancelled or failed"
        driver.after_chunk = check
        if self._prefix_cache:
            driver.cache = None
        processors, timing = [checked, *job.processors], ""
        try:
            answer = job.asker.ask(driver, job.ids, job.seed, show, logits_processor=processors)
            outcome, timing = "done", f"{len(answer.tokens)} tokens, the first after "
            timing += (
                f"{answer.first_token_s:.2f} s, then {answer.tokens_per_s or 0:.1f} a second; "
            )
            return answer
        finally:
            stats = sfi_cuda.stats(self._model)
            whole = f" (prefilled whole: {stats.whole_prefill})" if stats.whole_prefill else ""
            note(
                f"sfi_cuda: request {outcome}: {len(job.ids)} prompt tokens, {stats.reused_tokens} "
                f"reused{whole}; {timing}{stats.fast_steps} fast, {stats.slow_steps} slow, "
                f"{stats.dense_steps} dense steps; "
                f"read {stats.kv_read_fraction:.0%} of the KV cache"
            )

    def decide(self, request: dict[str, Any]) -> dict[str, Any]:
        """transformers' typed decisions, which decode nothing."""
        if not hasattr(transformers, "DecisionPipeline"):
            raise ValueError("/v1/systemone needs a version of transformers with DecisionPipeline")
        for name in request.keys() - {"model", "state", "questions"}:
            raise Refusal(name, "it is not supported")
        for name in {"state", "questions"} - request.keys():
            raise Refusal(name, "it is required")
        pipeline = transformers.DecisionPipeline(
            model=self._model, tokenizer=self._template.tokenizer, device=self._model.device
        )
        inputs = pipeline.preprocess({name: request[name] for name in ("state", "questions")})
        prompts = (x["input_ids"].flatten().tolist() for x, _ in inputs["prompts"])
        tokens = sum(len(self._template.fitting(ids)) for ids in prompts)
        answers = pipeline.postprocess(pipeline.forward(inputs))
        return {"answers": answers, "usage": {"input_tokens": tokens, "output_tokens": 0}}

    def _job(self, request: Sampling, ids: list[int], limit: int | None, **rules: Any) -> Job:
        sampling = sampling_options(request, self._model.generation_config)
        # A checkpoint's own penalty would count the prompt's tokens, and no field turns it off.
        sampling |= {"max_new_tokens": limit or self.context, "repetition_penalty": 1.0}
        stop = [request.stop] if isinstance(request.stop, str) else request.stop
        asker = Asker(self._template, sampling, Rules(stop=stop, **rules))
        seed = secrets.randbits(63) if request.seed is None else request.seed % 2**63
        return Job(ids, asker, seed, [Penalties(request, len(ids), self._vocabulary)])

    def _completion(self, request: Completion) -> Job:
        prompt: Any = request.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            (prompt,) = prompt
        is_text = isinstance(prompt, str)
        ids = self._template.encode_text(prompt) if is_text else self._template.fitting(prompt)
        job = self._job(request, ids, request.max_tokens, is_raw=True)
        if request.echo:
            job.echo = prompt if is_text else self._template.tokenizer.decode(ids)
        return job

    def _chat(self, request: Chat) -> Job:
        limits = {request.max_tokens, request.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise Refusal("max_tokens", "it differs from max_completion_tokens: give only one")
        template, choice = self._template_for(request), request.tool_choice
        offered = [] if choice == "none" else request.tools
        tools = [x.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for x in offered]
        functions = [x.function for x in offered]
        is_forced, has_one_call = choice not in ("none", "auto"), not request.parallel_tool_calls
        if isinstance(choice, NamedTool):
            functions, has_one_call = [x for x in functions if x.name == choice.function.name], True
        if is_forced and not functions:
            raise Refusal("tool_choice", "it asks for a function that is not among the tools")
        ids = template.encode(_messages(request.messages, template), tools)

        schema, response = request.response_format.as_schema(), template.response
        constraint = None
        if is_forced or schema is not None:
            matcher = self._grammars.whole_answer(
                None if is_forced else schema, functions, has_one_call
            )
            constraint = Constraint(matcher, response, ids, self._grammars.ends)
        elif functions:
            constraint = self._chosen_calls(functions, ids)
        rules = {"is_call_forced": is_forced or schema is not None, "has_one_call": has_one_call}
        job = self._job(request, ids, next(iter(limits), None), tools=tools, **rules)
        job.processors += [constraint] if constraint else []
        return job

    def _chosen_calls(self, functions: list[Function], ids: list[int]) -> Constraint | None:
        """For a model that decides by itself whether to call a tool."""
        grammars, response = self._grammars, self._template.response
        if response.has_json_calls and grammars.call_token is not None:
            matcher = grammars.rest_of_call(functions)
            return Constraint(matcher, response, ids, grammars.ends, grammars.call_token)
        if not response.shows_calls:
            raise Refusal("tools", "this model's calls are in an unknown form: set tool_choice")
        if any(x.strict for x in functions):
            raise Refusal("tools", "with this model, strict needs a tool_choice that forces a call")
        return None

    def _template_for(self, request: Chat) -> Template:
        template, effort = self._template.of_today(), request.reasoning_effort
        if effort is not None and template.reads("reasoning_effort"):
            template = template.with_variables({"reasoning_effort": effort})
        elif effort in ("none", "medium") and template.reads("enable_thinking"):
            template = template.with_variables({"enable_thinking": effort != "none"})
        elif effort not in (None, "medium") and (effort != "none" or template.response.reasoning):
            raise Refusal("reasoning_effort", f"this model has no level {effort[:20]!r}")
        try:
            return template.with_variables(request.chat_template_kwargs)
        except ValueError as error:
            raise Refusal("chat_template_kwargs", str(error)) from error


def _messages(given: list[dict[str, Any]], template: Template) -> list[Message]:
    """Tools' results take the order of their calls, since most templates show no ids."""
    messages, calls = list[Message](), list[object]()
    for number, own in enumerate(given):
        try:
            messages.append(message := message_of(own))
        except ValueError as error:
            raise Refusal(f"messages[{number}]", str(error)) from error
        for name in message.keys() - _MESSAGE_FIELDS:
            raise Refusal(f"messages[{number}].{name}", "it is not supported")
        if message["role"] == "user" and "name" in message and not template.shows_names():
            raise Refusal(f"messages[{number}].name", "the model's chat template would drop it")
        if message["role"] != "tool":
            calls, first = [x.get("id") for x in message.get("tool_calls", ())], number + 1
        elif message.get("tool_call_id") not in calls:
            raise Refusal(f"messages[{number}].tool_call_id", "it answers no call just before it")
        else:
            results = {
                n: calls.index(messages[n].get("tool_call_id")) for n in range(first, number + 1)
            }
            messages[first:] = [messages[n] for n in sorted(results, key=results.__getitem__)]
    return messages
