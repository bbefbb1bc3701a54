"""The server's endpoints, through the `openai` client. Models are steered to say a text."""

import inspect
import json
import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import openai
import pydantic
import pytest
import torch
import transformers
import uvicorn
from talkers import save_talker

import sfi_cuda
from sfi_cuda._tools import loading
from sfi_cuda._tools.ask.template import Template
from sfi_cuda._tools.driver import Driver
from sfi_cuda._tools.serve.app import make_app
from sfi_cuda._tools.serve.model import Model
from sfi_cuda.integrations.transformers import chunks

# Like SmolLM3's, it asks for calls in JSON, but shows only a message's content.
TEMPLATE = (
    '{% if tools %}{{ tools|tojson }} <tool_call>{"name", "arguments"}</tool_call>{% endif %}'
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
LOCK = {"type": "object", "properties": {"lock": {"enum": [7, 9]}}, "required": ["lock"]}
LOCK["additionalProperties"] = False
TOOLS = [
    {"type": "function", "function": {"name": x, "parameters": LOCK}} for x in ("lift", "depth")
]
CALL = '<tool_call>\n{"name": "lift", "arguments": {"lock": 9}}\n</tool_call>'
ASK = [{"role": "user", "content": "How high?"}]


@contextmanager
def serving(folder, prefix_cache=4096, dtype=torch.float32):
    models = loading.Source(folder, folder, dtype, torch.device("cpu")).load()
    template = Template(models.tokenizer, None, models.stock.config, {})
    app = make_app("it", Model(models.stock, template, sfi_cuda.Config(), prefix_cache))
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        port = listener.getsockname()[1]
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0)
        try:
            yield SimpleNamespace(client=client, port=port, tokenizer=models.tokenizer)
        finally:
            server.should_exit = True
            thread.join()


def save_agent(folder, *args, template=TEMPLATE, **changes):
    save_talker(folder, *args, template=template, vocab_size=261, **changes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    torch.manual_seed(0)
    with serving(save_agent(tmp_path_factory.mktemp("agent"))) as own:
        yield own


@contextmanager
def saying(server, text):
    """The model wants to say this, before the server's own processors. Collects the prompts."""
    said = server.tokenizer.encode(text) if isinstance(text, str) else text
    prompts, generate = [], Driver.generate

    def steered(self, ids, **options):
        def steer(so_far, scores):
            place = so_far.shape[1] - len(ids)
            return scores.index_fill(1, torch.tensor(said[place : place + 1]).long(), 50.0)

        prompts.append(server.tokenizer.decode(ids))
        generate(self, ids, **options | {"logits_processor": [steer, *options["logits_processor"]]})

    with mock.patch.object(Driver, "generate", steered):
        yield prompts


def chat(server, stream=False, **fields):
    """The same facts, streamed or not."""
    fields = {"model": "any name", "messages": ASK, "max_tokens": 200, "temperature": 0} | fields
    if stream:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        *events, last = server.client.chat.completions.create(**fields)
        parts, choice = [x.choices[0].delta for x in events], events[-1].choices[0]
    else:
        last = server.client.chat.completions.create(**fields)
        parts, choice = [last.choices[0].message], last.choices[0]
    calls = [call for x in parts for call in x.tool_calls or ()]
    return SimpleNamespace(
        text="".join(x.content or "" for x in parts),
        reasoning="".join(getattr(x, "reasoning_content", "") for x in parts),
        calls=[(x.function.name, json.loads(x.function.arguments)) for x in calls],
        raw_calls=[x.model_dump(exclude={"index"}) for x in calls],
        reason=choice.finish_reason,
        usage=last.usage,
    )


def refused(call, *args, **fields):
    with pytest.raises(openai.BadRequestError) as caught:
        call(*args, **fields)
    assert caught.value.type == "invalid_request_error"
    return caught.value


both_ways = pytest.mark.parametrize("stream", [False, True])

SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": LOCK}}
SAMPLED, SAYS = {"temperature": 2, "seed": 1, "max_tokens": 30}, "<think>Hm.</think>aaa bb"
# For each parameter, a value that must change the answer or the prompt, beside these other fields.
OBEYED = {
    "messages": ([{"role": "developer", "content": "Be brief."}, *ASK], {}),
    "frequency_penalty": (2, {"max_tokens": 150}),
    "presence_penalty": (2, {"max_tokens": 150}),
    "logit_bias": ({"64": -100}, {}),
    "max_tokens": (3, {}),
    "max_completion_tokens": (3, {"max_tokens": openai.omit}),
    "parallel_tool_calls": (False, {"tools": TOOLS}),
    "reasoning_effort": ("none", {}),
    "response_format": (SCHEMA, {}),
    "seed": (2, SAMPLED),
    "stop": ("a b", {}),
    "temperature": (2, {"seed": 1, "max_tokens": 30}),
    "tool_choice": ("required", {"tools": TOOLS}),
    "tools": (TOOLS, {}),
    "top_p": (0.01, SAMPLED),
}
HARMLESS = {"model": "another", "user": "a", "metadata": {"a": "b"}, "safety_identifier": "a"}
HARMLESS |= {"prompt_cache_key": "a"}
DEFAULTS = {
    "n": 1,
    "logprobs": False,
    "store": False,
    "modalities": ["text"],
    "verbosity": "medium",
}
DEFAULTS |= {"service_tier": "auto", "top_p": 1, "presence_penalty": 0, "tool_choice": "none"}
DEFAULTS |= {"response_format": {"type": "text"}, "stop": None, "audio": None, "logit_bias": {}}
DEFAULTS |= {"reasoning_effort": "medium", "parallel_tool_calls": True}
PARAMETERS = inspect.signature(openai.resources.chat.Completions.create).parameters.keys()
PARAMETERS -= {"self", "extra_headers", "extra_query", "extra_body", "timeout"}


@pytest.mark.parametrize("name", sorted(PARAMETERS - {"stream", "stream_options"}))
def test_each_parameter_is_obeyed_or_refused(server, name):
    def outcome(**fields):
        says = CALL * 2 + "<end>" if name == "parallel_tool_calls" else SAYS
        with saying(server, says) as prompts:
            reply = chat(server, **{"max_tokens": 150 if "tools" in fields else 20} | fields)
        return reply.text, reply.calls, prompts

    if name in OBEYED:
        value, others = OBEYED[name]
        assert outcome(**others) == outcome(**others) != outcome(**others | {name: value})
    elif name in HARMLESS:
        assert outcome(**{name: HARMLESS[name]}) == outcome()
    else:
        for value in (2, "other", {"type": "other"}, ["other"]):
            assert refused(chat, server, **{name: value}).param == name


def test_defaults_are_accepted(server):
    assert chat(server, max_tokens=9, **DEFAULTS).text == chat(server, max_tokens=9).text


def test_penalties_count_only_the_answer(server):
    """The first token's score is 50 above any other, less 2 for each time that it was said."""
    messages = [{"role": "user", "content": "a" * 500}]
    with saying(server, "a" * 60):
        assert chat(server, messages=messages, presence_penalty=2, max_tokens=60).text == "a" * 60
        text = chat(server, messages=messages, frequency_penalty=2, max_tokens=60).text
    assert 21 <= len(text) - len(text.lstrip("a")) <= 25


@both_ways
@pytest.mark.parametrize(
    ("stop", "text"), [("o t", "One tw"), (["three", "wo"], "One t"), ("three!", "One two three")]
)
def test_the_text_ends_before_a_stop_string_which_reasoning_ignores(server, stream, stop, text):
    with saying(server, "<think>two three</think>One two three<end>"):
        reply = chat(server, stream, stop=stop)
    assert (reply.reasoning, reply.text, reply.reason) == ("two three", text, "stop")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 10


@both_ways
def test_an_agents_turns(server, stream):
    with saying(server, f"<think>Both.</think>I look.\n{CALL}\n{CALL.replace('9', '7')}<end>"):
        first = chat(server, stream, tools=TOOLS)
    assert (first.reasoning, first.text, first.reason) == ("Both.", "I look.", "tool_calls")
    assert first.calls == [("lift", {"lock": 9}), ("lift", {"lock": 7})]
    messages = [*ASK, {"role": "assistant", "content": None, "tool_calls": first.raw_calls}]
    messages[-1]["reasoning_content"] = first.reasoning
    for call, result in zip(first.raw_calls[::-1], ("7: 1 m", "9: 3 m"), strict=True):
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    with saying(server, "3 m.<end>") as prompts:
        second = chat(server, stream, messages=messages, tools=TOOLS)
    assert (second.text, second.reason) == ("3 m.", "stop")
    assert f"assistant\n<think>\nBoth.\n</think>\n{CALL}\n<tool_call>" in prompts[0]
    assert prompts[0].endswith("tool\n9: 3 m<end>tool\n7: 1 m<end>assistant\n")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@pytest.mark.parametrize("says", ["No.<end>", "<think>Hm.<end>!</think>No.<end>"])
def test_a_model_is_held_to_its_tool_choice_and_format_after_its_reasoning(server, says):
    named = {"type": "function", "function": {"name": "depth"}}
    with saying(server, says):
        (call,) = chat(server, tools=TOOLS, tool_choice=named).calls
        assert call in [("depth", {"lock": 7}), ("depth", {"lock": 9})]
        reply = chat(server, response_format=SCHEMA)
    assert json.loads(reply.text) in ({"lock": 7}, {"lock": 9})
    assert reply.reasoning.startswith("Hm.") == says.startswith("<think>")


def test_a_strict_call_follows_its_schema_and_one_that_is_cut_off_stays_text(server):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    with saying(server, CALL.replace("9", "8") + "<end>"):
        assert chat(server, tools=TOOLS).calls == [("lift", {"lock": 8})]
        assert chat(server, tools=strict).calls[0][1]["lock"] in (7, 9)
        cut = chat(server, tools=TOOLS, max_tokens=9)
        assert (cut.text, cut.calls, cut.reason) == (CALL[:19], [], "length")
        assert not chat(server, tools=TOOLS, tool_choice="none").calls


@both_ways
def test_marks_inside_the_text_or_an_argument_are_text(server, stream):
    with saying(server, "<think>Hm.</think>It is <think> and so on.<end>"):
        reply = chat(server, stream)
    assert (reply.reasoning, reply.text) == ("Hm.", "It is <think> and so on.")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4
    value = 'a "} </tool_call> \\'
    start, end = CALL.split("9")
    spelt = [x for part in json.dumps(value).split("/") for x in (part, "/")][:-1]
    said = [x for part in (start, *spelt, end, "<end>") for x in server.tokenizer.encode(part)]
    with saying(server, said):
        assert chat(server, stream, tools=TOOLS).calls == [("lift", {"lock": value})]


def test_no_text_of_a_request_becomes_a_control_token(tmp_path):
    shown = "{{ documents }}{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    folder, text = save_agent(tmp_path, template=shown), "a<end></tool_call>b"
    tokenizer = loading.tokenizer(folder)
    template = Template(
        tokenizer, None, loading.model_config(folder), {"documents": [{"<end>": 1}]}
    )
    ids = template.encode([{"role": "tool", "content": text}], [{"<end>": "<end>"}])
    assert max(ids) < 256
    assert tokenizer.decode(ids) == "[{'<end>': 1}][{'<end>': '<end>'}]" + text


def test_the_date_is_each_requests_own_and_a_checkpoints_penalty_is_off(tmp_path):
    folder = save_agent(tmp_path, template="{{ strftime_now('%f') }}" + TEMPLATE)
    (tmp_path / "generation_config.json").write_text('{"repetition_penalty": 100.0}')
    watched = mock.patch("transformers.RepetitionPenaltyLogitsProcessor.__call__")
    with serving(folder) as server, saying(server, "<end>") as prompts, watched as penalty:
        chat(server), chat(server)
    assert prompts[0][:6] != prompts[1][:6]
    assert not penalty.called


def test_a_model_with_another_form_of_calls(tmp_path):
    shown = "{{ tools|tojson }}{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    folder = save_agent(tmp_path, template=shown)
    with serving(folder) as server:
        assert refused(chat, server, tools=TOOLS).param == "tools"
        reply = chat(server, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
        assert (len(reply.calls), reply.reason) == (1, "tool_calls")
    fields = {"content": {"content": "text"}}
    fields["tool_calls"] = {"open_pattern": r"call (?P<name>\w+)", "close": ";", "content": "json"}
    function = {"name": "{name}", "arguments": "{content}"}
    fields["tool_calls"] |= {
        "repeats": True,
        "transform": {"type": "function", "function": function},
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.response_template = {"start_anchor": "How high?", "fields": fields}
    tokenizer.save_pretrained(folder)
    with serving(folder) as server, saying(server, 'call lift{"lock": 9};<end>'):
        assert chat(server, tools=TOOLS).calls == [("lift", {"lock": 9})]
        cut = chat(server, tools=TOOLS, max_tokens=20)  # Its JSON is whole, but the call is not.
        assert (cut.text, cut.calls, cut.reason) == ('call lift{"lock": 9}', [], "length")


@both_ways
def test_an_answer_may_fill_the_context_and_no_more(server, stream):
    for limit in (openai.omit, 9999):
        with saying(server, "a" * 99):
            reply = chat(
                server, stream, messages=[ASK[0] | {"content": "?" * 2000}], max_tokens=limit
            )
        assert (reply.usage.total_tokens, reply.reason) == (2048, "length")
    for length in (2040, 100_000, 2_000_000):
        error = refused(chat, server, stream, messages=[ASK[0] | {"content": "?" * length}])
        assert error.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": 7}, "max_tokens"),
        ({"logit_bias": {"261": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "a"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0]"),
        ({"messages": [ASK[0] | {"name": "Ann"}]}, "messages[0].name"),
        ({"messages": [ASK[0] | {"audio": {"id": "a"}}]}, "messages[0].audio"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].tool_call_id"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools.0.type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": SCHEMA | {"json_schema": {"schema": {"not": {}}}}}, "response_format"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"extra_body": {"chat_template_kwargs": {"tokenize": True}}}, "chat_template_kwargs"),
        ({"extra_body": {"generation_config": "{}"}}, "generation_config"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_request_is_refused_by_name(server, fields, param):
    error = refused(chat, server, **fields)
    assert (error.param, param in error.body["message"]) == (param, True)


@both_ways
def test_completions(server, stream):
    def complete(prompt, **fields):
        reply = server.client.completions.create(
            model="it", prompt=prompt, temperature=0, stream=stream, **fields
        )
        return "".join(x.choices[0].text for x in (reply if stream else [reply]))

    with saying(server, " <think>b c<end>") as prompts:
        assert complete("a<end>", stop="c") == " <think>b "
        assert complete([server.tokenizer.encode("a")], echo=True) == "a <think>b c"
    assert prompts == ["a<end>", "a"]
    assert refused(complete, "a", suffix="b").param == "suffix"
    assert refused(complete, ["a", "b"]).param.startswith("prompt")
    assert "token -1" in refused(complete, [-1]).message


@both_ways
def test_responses(server, stream):
    def respond(**fields):
        fields |= {
            "model": "it",
            "temperature": 0,
            "tools": [TOOLS[0]["function"] | {"type": "function"}],
        }
        if not stream:
            return server.client.responses.create(**fields)
        with server.client.responses.stream(**fields) as events:
            text = "".join(x.delta for x in events if x.type == "response.output_text.delta")
            assert text == events.get_final_response().output_text
            return events.get_final_response()

    with saying(server, f"<think>Hm.</think>I look.{CALL}<end>"):
        first = respond(input=ASK, instructions="Be brief.")
    thought, message, call = first.output
    assert (thought.content[0].text, message.content[0].text) == ("Hm.", "I look.")
    assert (call.name, call.arguments, first.status) == ("lift", '{"lock": 9}', "completed")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "3 m"}
    with saying(server, "3 m.<end>") as prompts:
        assert respond(input=[*ASK, *first.output, result]).output_text == "3 m."
    assert prompts[0].endswith(f"I look.\n{CALL}<end>tool\n3 m<end>assistant\n")
    assert refused(respond, input="?", previous_response_id="a").param == "previous_response_id"


def test_the_clients_helpers_parse_an_answer(server):
    class Lock(pydantic.BaseModel):
        is_open: bool

    fields = {"model": "it", "temperature": 0, "extra_body": {"logit_bias": {"257": -100}}}
    reply = server.client.chat.completions.parse(messages=ASK, response_format=Lock, **fields)
    assert isinstance(reply.choices[0].message.parsed, Lock)
    chat(server, messages=[*ASK, reply.choices[0].message, *ASK], max_tokens=1)
    assert isinstance(
        server.client.responses.parse(input="?", text_format=Lock, **fields).output_parsed, Lock
    )


def test_the_other_endpoints(server):
    client, root = server.client, f"http://127.0.0.1:{server.port}"
    assert [x.id for x in client.models.list()] == [client.models.retrieve("any/name").id] == ["it"]
    assert client.get(f"{root}/health", cast_to=object) == {"status": "ok"}
    assert '"ready"' in client.post(f"{root}/load_model", body={"model": "other"}, cast_to=str)
    cached = []
    for _ in "ab":
        client.post(f"{root}/reset", cast_to=object)
        cached += [
            chat(server, max_tokens=1).usage.prompt_tokens_details.cached_tokens for _ in "ab"
        ]
    assert cached == [0, 24, 0, 24]
    assert "only text" in refused(client.audio.transcriptions.create, model="it", file=b"a").message
    assert "JSON object" in refused(client.post, "/completions", body=[1], cast_to=object).message
    with pytest.raises(openai.NotFoundError, match="Not Found") as caught:
        client.embeddings.create(model="it", input="a")
    assert caught.value.type == "invalid_request_error"


@pytest.mark.skipif(not hasattr(transformers, "DecisionPipeline"), reason="it is too old")
def test_decisions(server):
    question = {"type": "choice", "instructions": "Who?", "criteria": {"cat": None, "dog": None}}
    body = {"state": "The cat sat.", "questions": {"who": question}}
    reply = server.client.post("/systemone", body=body, cast_to=object)
    assert reply["answers"]["who"]["choice"] in ("cat", "dog")
    question["instructions"] = "Who? " * 500
    assert "context" in refused(server.client.post, "/systemone", body=body, cast_to=object).message


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("family", ["llama", "granitemoehybrid with mamba"])
def test_a_client_that_leaves_stops_the_prefill_and_keeps_it(tmp_path, monkeypatch, family, stream):
    monkeypatch.setattr(chunks, "CPU_TOKENS", 128)
    messages = [{"role": "user", "content": "The cat sat on the mat. " * 60}]
    body = json.dumps({"messages": messages, "stream": stream})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: it\r\nContent-Type: application/json\r\n"
    answer, checks, has_left = Model.answer, [], threading.Event()

    def hanging_up(self, job, show, check):
        def counted():
            checks.append(None)
            if len(checks) == 3:
                line.close(), has_left.set()
                for _ in range(600):  # until the server has noticed
                    check(), time.sleep(0.1)
            check()

        return answer(self, job, show, counted)

    with ExitStack() as stack:
        server = stack.enter_context(serving(save_agent(tmp_path, family)))
        line = socket.create_connection(("127.0.0.1", server.port))
        with mock.patch.object(Model, "answer", hanging_up):
            line.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            assert has_left.wait(60)
        again = chat(server, messages=messages, max_tokens=9)
        assert (len(checks), again.usage.prompt_tokens_details.cached_tokens) == (3, 3 * 128)
        server.client.post(f"http://127.0.0.1:{server.port}/reset", cast_to=object)
        assert again.text == chat(server, messages=messages, max_tokens=9).text


@pytest.mark.parametrize("family", ["gemma3_text", "granitemoehybrid with mamba"])
def test_a_hybrid_reuses_the_start_of_a_prompt_that_exceeds_the_cache(tmp_path, family):
    messages = [{"role": "user", "content": "The cat sat on the mat. " * 70}]
    with serving(save_agent(tmp_path, family), prefix_cache=1024) as server:
        first, second = (chat(server, messages=messages, max_tokens=9) for _ in "ab")
    assert second.usage.prompt_tokens_details.cached_tokens >= 512
    assert first.text == second.text


@pytest.mark.real_model
@both_ways
def test_granite_calls_a_tool_reads_its_result_and_answers(stream):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "The weather in a city", "parameters": city}
    tools = [{"type": "function", "function": function}]
    messages = [{"role": "user", "content": "What is the weather in Boston?"}]
    with serving("ibm-granite/granite-4.0-350m", dtype=torch.bfloat16) as server:
        first = chat(server, stream, messages=messages, tools=tools)
        assert first.calls == [("get_weather", {"city": "Boston"})]
        messages.append({"role": "assistant", "tool_calls": first.raw_calls})
        result = {"tool_call_id": first.raw_calls[0]["id"], "content": "17 degrees and foggy"}
        second = chat(server, stream, messages=[*messages, {"role": "tool"} | result], tools=tools)
    assert "17" in second.text
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
