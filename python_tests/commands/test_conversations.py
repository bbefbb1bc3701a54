"""Reasoning, limits, and checkpoints as publishers ship them. Models are steered to say a text."""

import io
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from talkers import TEMPLATE
from tiny import build
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from sfi_cuda._tools import loading
from sfi_cuda._tools.ask import answer, template
from sfi_cuda._tools.cli import main
from sfi_cuda._tools.driver import Driver


@pytest.fixture
def run(capsys, monkeypatch):
    def command(name, folder, *words, says=None, asks="", status=0):
        tokenizer, prompts, generate = loading.tokenizer(folder), [], Driver.generate

        def steered(self, ids, **options):
            prompts.append(tokenizer.decode(ids))
            if says is not None:
                said = tokenizer.encode(says)

                def steer(so_far, scores):
                    token = said[(so_far.shape[1] - len(ids)) % len(said)]
                    return scores.index_fill(1, torch.tensor([token]), 1e4)

                options["logits_processor"] = [*options.get("logits_processor", ()), steer]
            generate(self, ids, **options)

        monkeypatch.setattr(sys, "stdin", io.StringIO(asks))
        with mock.patch.object(Driver, "generate", steered):
            assert main([name, folder, *map(str, words)]) == status, capsys.readouterr().err
        out, err = capsys.readouterr()
        first = json.loads(out)["answers"][0] if "--json" in words else None
        return SimpleNamespace(out=out, err=err, prompts=prompts, answer=first)

    return command


def with_tokens(folder, *marks, **attributes):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(marks), special_tokens=True)
    vars(tokenizer).update(attributes)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(params=["in the answer", "in the prompt"])
def reasoner(make_talker, request):
    """A folder, and what its model says. The thought is opened by the model or by the template."""
    is_opened = request.param == "in the prompt"
    chat = TEMPLATE + "{% if add_generation_prompt %}<mull>{% endif %}" * is_opened
    fields = {"reasoning_content": {"open": "<mull>", "close": "</mull>", "content": "text"}}
    fields["content"] = {"close": "<end>", "content": "text"}
    parts = {"start_anchor": "assistant\n", "fields": fields}
    folder = make_talker("reasoner", template=chat, vocab_size=260)
    with_tokens(folder, "<mull>", "</mull>", response_template=parts)
    return folder, "<mull>" * (not is_opened) + "A dog?</mull>\nA cat.<end>"


def test_reasoning_is_shown_apart_and_is_neither_kept_nor_scored(run, reasoner, document, tmp_path):
    folder, says = reasoner
    chat = run("chat", folder, document, says=says, asks="Who?\nSure?\n")
    assert chat.out == "A cat.\n" * 2
    assert "Reasoning:\nA dog?" in chat.err
    assert "assistant\nA cat.<end>" in chat.prompts[1]
    own = run("generate", folder, document, "Who?", "--json", says=says).answer
    assert (own["reasoning"], own["text"], own["finish_reason"]) == ("A dog?", "A cat.", "stop")
    run("compare", folder, document, "Who?", "--expected=dog", "--out", tmp_path / "o", says=says)
    assert json.loads((tmp_path / "o").read_text())["prompts"][0]["modes"]["sfi"]["right"] is False
    cut = run("generate", folder, document, "Who?", "--max-new-tokens=4", says=says, status=1)
    assert "The reasoning is cut off" in cut.err


@pytest.mark.parametrize(
    ("sign", "opening", "says"),
    [
        ("</think>", "", "<think>A dog?</think> A cat."),
        ("</think>", "<think>\n", "A dog?</think> A cat."),
        ("</think>", "<think></think>", "A cat."),
        (
            "<|channel|>final",
            "",
            "<|channel|>analysis<|message|>A dog?<|end|><|start|>assistant"
            "<|channel|>final<|message|>A cat.",
        ),
    ],
)
def test_reasoning_without_a_response_template(run, make_talker, document, sign, opening, says):
    chat = f"{{# {sign} <think> #}}{TEMPLATE}{{{{ {json.dumps(opening)} }}}}"
    words = [document, "<think>Who?", "--json"]
    own = run("generate", make_talker("t", template=chat), *words, says=says + "<end>").answer
    assert (own["reasoning"], own["text"]) == ("A dog?" * ("dog" in says), "A cat.")


def test_a_token_that_ends_both_reasoning_and_turns_is_no_end(run, make_talker, document):
    chat = "{% for m in messages %}{{ m.reasoning + '<stop>' if m.reasoning }}{{ m.content }}<stop>"
    folder = with_tokens(make_talker("t", template=chat + "{% endfor %}", vocab_size=258), "<stop>")
    assert run("generate", folder, document, "Who?", says="Hm.<stop>Me.<end>").out == "Hm.Me.\n"


def test_instructions_under_any_name_are_kept_or_refused(run, make_talker, tmp_path, capsys):
    chat = "{% for m in messages %}{% if m.role == 'user' or m.role == 'system' and loop.first %}"
    folder = make_talker("t", template=chat + "[{{ m.content }}]{% endif %}{% endfor %}")
    turns = [{"role": x, "content": x} for x in ("developer", "system", "user")]
    (path := tmp_path / "log").write_text(json.dumps(turns))
    assert run("compare", folder, path, says="<end>").prompts[0] == "[developer\n\nsystem][user]"
    path.write_text(json.dumps(turns * 2))
    assert main(["compare", folder, str(path)]) == 2
    assert "leaves out a system message" in capsys.readouterr().err


@pytest.mark.parametrize(("says", "reason"), [("abc<end>", "stop"), ("abcd", "length")])
def test_an_answer_at_the_limit(run, talker, document, says, reason):
    result = run("generate", talker, document, "Who?", "--json", "--max-new-tokens=4", says=says)
    assert result.answer["finish_reason"] == reason
    assert ("--max-new-tokens" in result.err) == (reason == "length")


def test_variables_and_flags_reach_the_template(run, make_talker, document):
    chat = "{{ 'terse' if terse or '/terse' in messages[0].content }}"
    folder = make_talker(
        "t", template=chat + TEMPLATE.replace("m.content", "m.content|replace('/terse','')")
    )
    options = [[], ['--chat-template-kwargs={"terse": true}'], ["--system=/terse"]]
    prompts = [
        run("generate", folder, document, "Who?", *x, says="<end>").prompts[0] for x in options
    ]
    assert [x.startswith("terse") for x in prompts] == [False, True, True]


def test_old_turns_give_way_and_the_limit_shrinks(run, make_talker, document):
    folder = make_talker("short", max_position_embeddings=500)
    asks = "".join(f"Question {n}?\n" for n in range(6))
    chat = run("chat", folder, document, says="It was the cat.<end>", asks=asks)
    assert chat.out == "It was the cat.\n" * 6
    assert "oldest turns are left out" in chat.err
    last = chat.prompts[-1]
    assert ("A dog ran by" in last, "Question 4" in last, "Question 0" in last) == (
        True,
        True,
        False,
    )
    endless = run("generate", folder, document, "Who?", "--json", "--max-new-tokens=999", says="a")
    assert endless.answer["prompt_tokens"] + endless.answer["tokens"] == 500


def test_a_chat_keeps_its_date(run, make_talker, document):
    folder = make_talker("dated", template="{{ strftime_now('%f') }}" + TEMPLATE)
    first, second = run("chat", folder, document, says="a<end>", asks="Who?\nWhy?\n").prompts
    assert second.startswith(first)
    assert first[:6].isdecimal()


def test_logged_requests_reach_the_model_whole(run, make_talker, tmp_path):
    chat = "{{ tools|tojson }}{% for m in messages %}{{ m.content }}"
    chat += "{% for x in m.tool_calls %}{{ x.function.name }}:{{ x.function.arguments.lock }}"
    folder = make_talker("tools", template=chat + "{% endfor %}{% endfor %}")
    call = {"type": "function", "function": {"name": "gauge", "arguments": '{"lock": 9}'}}
    parts = [{"type": "text", "text": "How deep"}, {"type": "text", "text": "is it?"}]
    messages = [{"role": "user", "content": parts}]
    messages += [{"role": "assistant", "content": None, "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "a", "content": "3 m"}]
    tools = [{"type": "function", "function": {"name": "gauge", "description": "no <end>"}}]
    request = {"custom_id": 1, "answer": "3", "body": {"messages": messages, "tools": tools}}
    (tmp_path / "log").write_text(json.dumps(request))
    result = run("compare", folder, tmp_path / "log", says="<end>")
    assert result.prompts[0] == json.dumps(tools) + "How deep\nis it?gauge:93 m"
    assert 'ignored: "answer", "custom_id"' in result.err


@pytest.mark.parametrize("command", ["generate", "compare", "chat"])
def test_several_files_are_documents(run, talker, tmp_path, command):
    for name in "ab":
        (tmp_path / name).write_text(f"All about {name}.")
    words = [tmp_path / "a", tmp_path / "b", *["Which?"] * (command != "chat")]
    (prompt,) = set(run(command, talker, *words, says="<end>", asks="Which?\n").prompts)
    assert (
        "[Start of the file b]\n\nAll about b.\n\n[End of the file b]\n\nQuestion: Which?" in prompt
    )


class TestCheckpointsAsTheyAreShipped:
    def test_a_vision_language_model_with_its_template_in_the_processors_file(
        self, run, make_talker, document
    ):
        folder = make_talker("seer", template=None)
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
        text = build(vocab_size=258, max_position_embeddings=2048).config
        config = transformers.LlavaConfig(
            vision_config=vision, text_config=text, image_token_index=257
        )
        transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
        Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
        result = run("generate", folder, document, "Who?", "--compare", says="A cat.<end>")
        assert result.out == "A cat.\n" * 2
        assert result.prompts[0].endswith("Who?<end>assistant\n")

    @pytest.mark.parametrize("rule", ["{{ raise_exception('no') }}", ""])
    def test_no_system_role(self, run, make_talker, document, rule):
        chat = "{% for m in messages %}{% if m.role == 'system' %}" + rule + "{% else %}"
        folder = make_talker("t", template=chat + "[{{ m.content }}]{% endif %}{% endfor %}")
        (prompt,) = run(
            "generate", folder, document, "Who?", "--system=Hush.", says="<end>"
        ).prompts
        assert prompt.startswith("[Hush.\n\nThe cat")

    @pytest.mark.parametrize("end", ["<end>", "<turn>"])
    def test_an_end_that_the_generation_config_lacks(self, run, make_talker, document, end):
        folder = make_talker("t", template=TEMPLATE.replace("<end>", "<turn>"), vocab_size=258)
        with_tokens(folder, "<turn>")
        assert run("generate", folder, document, "Who?", says=f"Me.{end}user\nAnd?").out == "Me.\n"

    @pytest.mark.parametrize("kind", ["yarn", "linear", "dynamic"])
    def test_a_stretched_context(self, run, make_talker, document, kind):
        rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
        folder = make_talker("t", max_position_embeddings=128, rope_parameters=rope)
        assert run("generate", folder, document, "Who?", "--json", says="a").answer["tokens"] == 128

    def test_its_repetition_penalty(self, run, talker, document):
        def text(*options):
            words = [document, "Who?", "--json", "--max-new-tokens=24", *options]
            return run("generate", talker, *words).answer["text"]

        plain, given = text(), text("--repetition-penalty=3")
        Path(talker, "generation_config.json").write_text('{"repetition_penalty": 3.0}')
        assert given == text() != plain == text("--repetition-penalty=1")


def test_the_stream_is_the_decoded_answer_where_a_decoder_strips_a_first_space():
    words = ["▁One", "\n", "▁two", "<0xE8>", "<0x8C>", "<0xB6>", "▁."]
    pieces = Tokenizer(models.BPE({x: n for n, x in enumerate(words)}, [], byte_fallback=True))
    pieces.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(left=1),
    )
    pieces.decoder = decoders.Sequence(list(steps))
    tokenizer, shown = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces), []
    own = template.Template(tokenizer, None, build().config, {})
    stream = answer._Stream(
        own, [0], [], answer.Answer(), lambda text, _: shown.append(text), answer.Rules()
    )
    for token in range(7):
        stream.put(token)
    stream.end()
    assert shown == ["One", "\n", " two", "茶", " ."]


def test_by_default_reasoning_does_not_count_against_the_answer(run, reasoner, document):
    folder, says = reasoner
    long = says.replace("A dog?", "hm " * 100)
    assert run("generate", folder, document, "Who?", says=long).out == "A cat.\n"
    endless = long.replace("<end>", "a" * 300)
    cut = run("generate", folder, document, "Who?", "--json", says=endless).answer
    assert (cut["finish_reason"], 120 < len(cut["text"]) <= 128) == ("length", True)
    silent = says.replace("A cat.", "")
    assert "gave no answer" in run("chat", folder, document, says=silent, asks="?\n", status=1).err


def test_a_system_prompt_joins_a_logged_one(run, talker, tmp_path):
    turns = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Who?"}]
    (tmp_path / "log").write_text(json.dumps({"messages": turns}))
    (prompt, *_) = run(
        "compare", talker, tmp_path / "log", "--system=Be brief.", says="<end>"
    ).prompts
    assert prompt.startswith("system\nBe brief.\n\nBe kind.<end>")
