"""`generate` and `chat`, on small random models."""

import io
import json
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import utils as hub
from talkers import TEMPLATE
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import sfi_cuda
from sfi_cuda._tools import driver
from sfi_cuda._tools.ask import answer, template
from sfi_cuda._tools.ask.template import Template
from sfi_cuda._tools.bench import decode
from sfi_cuda._tools.cli import main
from sfi_cuda._tools.cli.generate import _agreement
from sfi_cuda._tools.terminal import printable
from sfi_cuda.integrations.transformers import chunks

SMALL = ["--budget=32", "--recent=32", "--max-new-tokens=8"]


def answers(capsys, *arguments):
    assert main(["generate", *map(str, arguments), *SMALL, "--json"]) == 0
    out, err = capsys.readouterr()
    return json.loads(out)["answers"], err


def refusal(capsys, *arguments):
    assert main(list(map(str, arguments))) == 2
    *_, line = capsys.readouterr().err.splitlines()
    assert line.startswith("sfi-cuda: error: ")
    return line


def from_scratch(folder, messages, budget=32):
    model, tokenizer = (x.from_pretrained(folder) for x in (AutoModelForCausalLM, AutoTokenizer))
    sfi_cuda.patch(model, budget=budget, recent=32)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=8, do_sample=False)
    return tokenizer.decode(output[0, -8:], skip_special_tokens=True)


def test_a_rotary_embedding_that_follows_the_length(make_talker, document, capsys, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    talker = make_talker("long", rope_parameters=rope | {"original_max_position_embeddings": 340})
    question = "Who sat on the mat, and who ran by, and what did the two of them say?"
    (own,), err = answers(capsys, talker, document, question, f"--prompt-cache={tmp_path}/cache")
    assert "prefilled whole, without --prompt-cache, because the rotary embedding" in err
    assert own["text"] == from_scratch(talker, [asking(document, question)])


def asking(document, question):
    return {
        "role": "user",
        "content": f"{Path(document).read_text().strip()}\n\nQuestion: {question}",
    }


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granitemoehybrid with mamba"])
def test_several_questions_read_the_document_once(capsys, make_talker, document, family):
    talker, questions = make_talker("talker", family), ["Who sat?", "Who ran?"]
    results, report = answers(capsys, talker, document, *questions, "--system=Be brief.")
    system = {"role": "system", "content": "Be brief."}
    expected = [from_scratch(talker, [system, asking(document, x)]) for x in questions]
    assert [x["text"] for x in results] == expected
    assert results[1]["stats"]["fast_steps"] > 0
    assert len(re.findall(r"Reading \d+ tokens +0%", report)) == 1


@pytest.mark.parametrize("family", ["llama", "granitemoehybrid with mamba"])
def test_a_prompt_cache_follows_its_document(capsys, make_talker, document, family):
    talker, option = make_talker("talker", family), f"--prompt-cache={document}.cache"
    text = Path(document).read_text() * 2

    def tokens_read(text, *options):
        Path(document).write_text(text)
        with mock.patch.object(driver, "_SHOWN_TOKENS", 0):
            (cached,), report = answers(capsys, talker, document, "Who sat?", option, *options)
        assert (
            cached["text"] == answers(capsys, talker, document, "Who sat?", *options)[0][0]["text"]
        )
        return sum(map(int, set(re.findall(r"Reading (\d+)", report))))

    assert tokens_read(text) > len(text)
    assert tokens_read(text) == tokens_read(text, "--sink=9") == 0
    assert 0 < tokens_read(text + "A bird flew.") < 40
    assert tokens_read(text + "A bird flew.") == 0
    assert tokens_read(text.replace("cat", "rat", 1)) > 500
    assert tokens_read(text, "--system=Hi") > 500


def reading(capsys, *arguments):
    """The tokens that `generate` reads before its question, and its report."""
    with mock.patch.object(driver, "_SHOWN_TOKENS", 0):
        _, report = answers(capsys, *arguments)
    return sum(map(int, set(re.findall(r"Reading (\d+)", report)))), report


def test_a_prompt_cache_outlasts_midnight_a_further_file_and_another_spelling(
    capsys, make_talker, document, tmp_path, monkeypatch
):
    talker = make_talker("dated", template="{{ strftime_now('%d %B') }}" + TEMPLATE)
    (other := tmp_path / "other.txt").write_text("The weir is shut.")
    rest = ["Who?", f"--prompt-cache={tmp_path}/cache"]
    with mock.patch.object(template, "datetime", mock.Mock(now=lambda: datetime(2001, 3, 4))):
        assert reading(capsys, talker, document, *rest)[0] > 300
    count, report = reading(capsys, talker, document, *rest)
    assert (count, "today is 2001-03-04" in report) == (0, True)
    assert 0 < reading(capsys, talker, document, other, *rest)[0] < 130
    monkeypatch.chdir(tmp_path)
    assert reading(capsys, talker, "document.txt", "./other.txt", *rest)[0] == 0


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granitemoehybrid with mamba"])
def test_a_prompt_cache_keeps_what_was_read_before_ctrl_c(
    capsys, make_talker, document, monkeypatch, family
):
    talker, option = make_talker("talker", family), f"--prompt-cache={document}.cache"
    monkeypatch.setattr(chunks, "CPU_TOKENS", 64)
    whole, _ = reading(capsys, talker, document, "Who?")
    updates = [None] * 7 + [KeyboardInterrupt]  # in the last layer of the fourth chunk
    with mock.patch.object(driver.tqdm, "update", side_effect=updates):
        assert main(["generate", talker, document, "Who?", option]) == 130
    assert "Saved 192 tokens" in capsys.readouterr().err
    assert reading(capsys, talker, document, "Who?", option)[0] == whole - 3 * 64
    (cached,), _ = answers(capsys, talker, document, "Who?", option)
    assert cached["text"] == from_scratch(talker, [asking(document, "Who?")])


def test_paper_chooses_the_published_method(capsys, talker, document):
    assert main(["generate", talker, document, "Who?", *SMALL, "--paper", "--json"]) == 0
    settings = json.loads(capsys.readouterr().out)["settings"]
    assert settings == vars(sfi_cuda.Config.paper(budget=32, recent=32))


def test_a_download_shows_its_progress(capsys, talker, document):
    hub.enable_progress_bars()
    answers(capsys, talker, document, "Who?")
    assert not hub.are_progress_bars_disabled()


def test_a_model_that_stays_quantized_can_be_compared(capsys, make_talker, document):
    talker = make_talker("talker", hidden_size=128, num_attention_heads=4)
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "dtype": "bfloat16"}
    AutoModelForCausalLM.from_pretrained(talker, **options).save_pretrained(talker)
    assert main(["compare", talker, document, "Who?", *SMALL]) == 0
    assert "Verdict" in capsys.readouterr().out


def test_gguf_leads_to_llama_cpp(capsys, document, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "q4.gguf").write_bytes(b"GGUF")
    for name in (folder, folder / "q4.gguf"):
        assert "docs/llama-cpp.md" in refusal(capsys, "generate", name, document, "Why?")


def test_a_prompt_cache_of_anything_else_is_refused_and_kept(capsys, make_talker, talker, document):
    path = Path(f"{document}.cache")
    command = [document, "Why?", f"--prompt-cache={path}", "--system=" + "Be brief. " * 60]
    answers(capsys, talker, *command)
    stored, remedy = path.read_bytes(), "Name another --prompt-cache"
    other = make_talker("other", rms_norm_eps=0.1)
    assert re.search(f"another model.*{remedy}", refusal(capsys, "generate", other, *command))
    Path(document).write_text("Nine barges wait below the weir for the tide to turn.")
    assert re.search(f"another document.*{remedy}", refusal(capsys, "generate", talker, *command))
    assert path.read_bytes() == stored
    path.write_text("notes")
    assert remedy in refusal(capsys, "generate", talker, *command)
    assert path.read_text() == "notes"


@pytest.mark.parametrize("settings", [[], ["--set=cache_dtype=fp8"]])
def test_compare_gives_stock_and_dense_mode_an_exact_cache(capsys, talker, document, settings):
    (own,), report = answers(capsys, talker, document, "Who?", "--compare", *settings)
    assert main(["generate", talker, document, "Who?", "--budget=none", "--max-new-tokens=8"]) == 0
    assert capsys.readouterr().out == printable(own["stock"]["text"]) + "\n"
    assert own["dense"]["text"] == own["stock"]["text"]
    assert ("are the same" in report) == (own["text"] == own["stock"]["text"])
    assert "from sparse decoding" in report


def test_one_stalled_round_widens_the_range_but_leaves_the_speed_up(capsys, talker, document):
    rounds = [{"sfi": 30, "dense": dense, "stock": 10} for dense in (20, 5, 24)]
    speeds, timed = iter(rounds), decode.compare_drivers

    def with_known_speeds(*args):
        known = next(speeds)
        return {mode: row | {"tokens_s": known[mode]} for mode, row in timed(*args).items()}

    with mock.patch.object(decode, "compare_drivers", with_known_speeds):
        assert main(["generate", talker, document, "Who?", "--compare", "--json", *SMALL]) == 0
    out, report = capsys.readouterr()
    assert "2.00x (0.50 to 2.40) from faster kernels" in report
    assert "1.50x (1.25 to 6.00) from sparse decoding" in report
    assert json.loads(out)["rounds"] == rounds


@pytest.mark.parametrize(
    ("dense", "is_rounding"), [([1, 2, 9], True), ([1, 5, 6], False), ([7, 2, 3], False)]
)
def test_rounding_is_blamed_only_where_dense_mode_chooses_as_sfi_does(dense, is_rounding):
    text = _agreement(*(answer.Answer(tokens=x) for x in ([1, 2, 3], dense, [1, 5, 6])))
    assert ("after 1 tokens" in text, "rounding" in text) == (True, is_rounding)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granitemoehybrid with mamba"])
def test_a_16_bit_stock_model_is_timed_in_both_dtypes(capsys, make_talker, document, family):
    options = ["Who?", "--compare", "--dtype=bfloat16"]
    (own,), report = answers(capsys, make_talker("talker", family), document, *options)
    assert f"Stock transformers, in {own['stock']['dtype']} (its fastest" in report


def test_sampling_follows_the_seed(capsys, make_talker, document):
    talker, options = make_talker("base", template=None), ["--temperature=2", "--top-k=0"]
    texts = [
        answers(capsys, talker, document, "Who?", *options, f"--seed={n}")[0][0]["text"]
        for n in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


def test_a_model_cannot_drive_the_terminal(capsys, talker, document):
    said = "\x1b]0;title\x07\x9b2J\r\u202e"
    with mock.patch("transformers.PreTrainedTokenizerBase.decode", return_value=said + "\n"):
        assert (
            main(["generate", talker, document, said, "--budget=none", "--max-new-tokens=2"]) == 0
        )
        out, err = capsys.readouterr()
        assert answers(capsys, talker, document, "Who?")[0][0]["text"] == said + "\n"
    assert r"\x1b]0;title\x07\x9b2J\r\u202e" in out
    assert not re.search("[\x1b\x07\x9b\u202e]", out + err)


def test_a_document_that_spells_a_special_token_stays_text(talker):
    tokenizer = AutoTokenizer.from_pretrained(talker)
    template = Template(tokenizer, None, AutoConfig.from_pretrained(talker), {})
    ids = template.encode([template.question("Why?", "It says <end> here.")])
    assert ids.count(tokenizer.eos_token_id) == 1
    assert "It says <end> here." in tokenizer.decode(ids, skip_special_tokens=True)


def test_a_chat_goes_on_after_ctrl_c_and_after_a_question_that_is_too_long(
    capsys, monkeypatch, talker, document
):
    put, said = answer._Stream.put, []

    def interrupted(self, value):
        if len(self.arrivals) == 3 and not said:
            said.append(self._tokenizer.decode(self._answer.tokens))
            raise KeyboardInterrupt
        put(self, value)

    monkeypatch.setattr(answer._Stream, "put", interrupted)
    monkeypatch.setattr(
        sys, "stdin", io.StringIO(f"Who sat?\r\n\n{'x' * 3000}\nAnd then, who ran?\n")
    )
    assert main(["chat", talker, document, *SMALL, "--budget=none"]) == 0
    out, err = capsys.readouterr()
    turns = [
        {"role": "assistant", "content": said[0]},
        {"role": "user", "content": "And then, who ran?"},
    ]
    expected = from_scratch(talker, [asking(document, "Who sat?"), *turns], None)
    assert out == printable(f"{said[0]}\n{expected}\n")
    assert "Stopped." in err
    assert "That question is left out" in err


def test_what_a_model_would_silently_get_wrong_is_refused(capsys, make_talker, document):
    small = make_talker("small", vocab_size=200)
    assert "the model has only 200" in refusal(capsys, "generate", small, document, "Why?")


def test_a_checkpoints_own_generation_settings_do_not_get_in_the_way(capsys, talker, document):
    own = {"stop_strings": ["never said"], "num_return_sequences": 2, "num_beams": 2}
    plain = answers(capsys, talker, document, "Who?")[0][0]["text"]
    Path(talker, "generation_config.json").write_text(
        json.dumps(own | {"prompt_lookup_num_tokens": 3})
    )
    assert answers(capsys, talker, document, "Who?")[0][0]["text"] == plain


def test_totals_add_up_generations(talker):
    model, ids = AutoModelForCausalLM.from_pretrained(talker), torch.arange(1, 201)[None]
    sfi_cuda.patch(model, budget=32, recent=32)
    assert sfi_cuda.stats(model, total=True) == sfi_cuda.Stats()
    model.generate(ids, max_new_tokens=6, do_sample=False)
    long = sfi_cuda.stats(model)
    model.generate(ids[:, :9], max_new_tokens=4, do_sample=False)
    total = sfi_cuda.stats(model, total=True)
    assert sfi_cuda.stats(model) == sfi_cuda.Stats(dense_steps=3)
    assert (total.fast_steps, total.dense_steps) == (long.fast_steps, 3) == (4, 3)
    weight, short = sum(range(201, 206)), sum(range(10, 13))
    mean = (long.kv_read_fraction * weight + short) / (weight + short)
    assert total.kv_read_fraction == pytest.approx(mean)


def test_a_huge_document_is_refused_without_tokenizing_it(capsys, talker, document):
    Path(document).write_text("word " * 2_000_000)
    kind, lengths = type(AutoTokenizer.from_pretrained(talker)), []
    encode = kind.encode

    def noted(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    with mock.patch.object(kind, "encode", noted):
        assert "context, 2048 tokens" in refusal(capsys, "generate", talker, document, "Why?")
    assert 0 < sum(lengths) < 50_000


@pytest.mark.parametrize("command", ["generate", "compare", "chat", "eval", "bench"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x.rename(x.with_name("moved")), "there is no folder"),
        (lambda x: (x / "config.json").unlink(), "has no config.json"),
        (lambda x: (x / "config.json").write_text("{"), "the config of"),
        (lambda x: [f.unlink() for f in x.glob("tokenizer*")], "no tokenizer"),
        (
            lambda x: (f := x / "model.safetensors").write_bytes(f.read_bytes()[:-99]),
            "the weights of",
        ),
    ],
)
def test_a_broken_model(capsys, talker, document, command, damage, message):
    damage(Path(talker))
    Path(document).write_text("The cat sat on the mat. " * 70)
    rest = {
        "chat": [talker, document, "--max-new-tokens=1"],
        "eval": [
            talker,
            document,
            "--length=1500",
            "--questions=1",
            "--reasoning-tokens=0",
            f"--out={document}.json",
        ],
        "bench": ["decode", talker, "--context=99", "--steps=1"],
    }.get(command, [talker, document, "Why?", "--max-new-tokens=1"])
    assert message in refusal(capsys, command, *rest)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("kernels --shape 7,3,64", "Q must be a multiple of KV"),
        ("kernels --shape 8,2,70", "--shape is 8,2,70"),
        ("kernels --batch 9000000", "memory"),
        ("kernels --context 99999999999999999999", "--context is"),
        ("kernels --page-size 16000000", "memory"),
        ("decode MODEL --synthetic --context 16000000 --batch 9000 --steps 1", "memory"),
        ("kernels --set scout=0 --ops dense_decode", "--set would be ignored"),
        ("linear MODEL --budget 8", "--budget would be ignored"),
        ("request MODEL --paper --modes stock dense", "--paper would be ignored"),
        ("decode MODEL --budget 0", "budget is 0"),
        ("decode MODEL --budget 8 --set budget=9", "--set names 'budget'"),
    ],
)
def test_bad_benchmarks(capsys, talker, arguments, message):
    assert message in refusal(capsys, "bench", *arguments.replace("MODEL", talker).split())


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--temperature=nan", "--temperature is nan"),
        ('--chat-template-kwargs={"think": false}', "takes no variable 'think'"),
        ("--top-p=0.5", "need a --temperature"),
        ("--prompt-cache=/no/such/file", "there is no folder /no/such"),
        ("--system=\udcff", "not valid Unicode"),
    ],
)
def test_bad_options(capsys, talker, document, option, message):
    assert message in refusal(capsys, "generate", talker, document, "Why?", option)


@pytest.mark.parametrize("option", ["--version", "--help"])
def test_help_does_not_wait_for_torch(option):
    command = [sys.executable, Path(sys.executable).with_name("sfi-cuda"), option]
    done = subprocess.run(
        [command[0], "-Ximporttime", *command[1:]], capture_output=True, text=True
    )
    assert "sfi-cuda" in done.stdout
    assert "argparse" in done.stderr
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
