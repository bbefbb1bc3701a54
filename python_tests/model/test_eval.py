import json
import random
import sys
from pydoc_data.topics import topics

import pytest
import torch
from tiny import SCOUTING, Tokenizer, build, feed, patch, prompt
from tolerances import assert_logits
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import sfi_cuda
from sfi_cuda._tools.cli import main
from sfi_cuda._tools.eval import intervals, measure
from sfi_cuda._tools.eval.runner import Runner
from sfi_cuda._tools.eval.tasks import TASKS, make_documents

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_intervals_have_the_textbook_values():
    assert intervals.share([True] * 8 + [False] * 2) == pytest.approx(
        (0.8, 0.4902, 0.9433), abs=1e-4
    )
    assert intervals.mean([2.0] * 100) == (2, 2, 2)
    assert intervals.mean_run([True, True, True, False] * 25).value == 3
    assert intervals.mean_run([True] * 40).value == 40


def test_the_paired_interval_covers_the_truth():
    rng, covered = random.Random(0), 0
    for _ in range(1000):
        pairs = rng.choices([(1, 1), (0, 0), (1, 0), (0, 1)], [70, 22, 2, 6], k=200)
        _, low, high = intervals.paired_difference(*zip(*pairs, strict=True))
        covered += low <= -0.04 <= high
    assert 930 <= covered <= 975


@pytest.mark.parametrize(
    "family", ["llama", "gemma3_text", "deepseek_v2", "granitemoehybrid with mamba"]
)
def test_forced_tokens_take_the_steps_of_a_plain_loop(family):
    model, text, more = build(family), prompt(200), prompt(140)
    patch(model, SCOUTING, scout=0)
    cache = DynamicCache(config=model.config)
    expected = torch.cat([feed(model, cache, [part]) for part in (text, *([t] for t in more))])
    stats = sfi_cuda.stats(model)
    runner = Runner(model, Tokenizer())
    runner.read(text)
    for config in (measure.DENSE, sfi_cuda.Config(**vars(SCOUTING) | {"scout": 0})):
        ours = torch.cat([runner.start(config), *runner.force(more)])
    assert_logits(ours, expected.log_softmax(1))
    assert runner.stats() == stats


@pytest.mark.real_model
class TestWithARealTokenizer:
    @pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
    @pytest.mark.parametrize("text", [topics["types"], "no end " * 5000], ids=["prose", "endless"])
    def test_every_answer_stands_in_its_document_out_of_the_window(self, name, text):
        tokenizer = AutoTokenizer.from_pretrained(name)
        documents = make_documents(text, tokenizer, 2000, 2, 15, 0)
        assert documents == make_documents(text, tokenizer, 2000, 2, 15, 0)
        assert documents != make_documents(text, tokenizer, 2000, 2, 15, 1)
        for d in documents:
            assert len(d.context) + max(len(d.quiz), len(d.prose)) == 2000
            assert sorted(q.task for q in d.questions) == sorted(TASKS * 3)
            far = tokenizer.decode(d.context[:-256])
            for q in d.questions:
                words = tokenizer.decode([d.quiz[j] for j in q.answer]).split()
                assert words
                assert all(word in far for word in words)

    @pytest.fixture
    def command(self, tmp_path):
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
        build(vocab_size=len(tokenizer), max_position_embeddings=1024).save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        (tmp_path / "text").write_text(topics["types"], encoding="utf-8")
        places = [str(tmp_path), str(tmp_path / "text"), "--out", str(tmp_path / "out.json")]
        sizes = "--budget 64 --set recent=32 --questions 5 --reasoning-tokens 80 --set sink=30"
        return ["eval", *places, *sizes.split()]

    def test_an_interrupted_run_resumes(self, command, tmp_path, monkeypatch, capsys):
        examine, done = measure.Examiner.examine, []

        def interrupted(self, config):
            done.append(config)
            if len(done) == 3:
                raise KeyboardInterrupt
            return examine(self, config)

        monkeypatch.setattr(measure.Examiner, "examine", interrupted)
        assert main(command) == 130
        assert main(command) == 0
        assert len(done) == 4 + 1
        rows = json.loads((tmp_path / "out.json").read_text())["rows"]
        assert [row["setting"] for row in rows] == ["dense", "given", "paper", "window"]
        dense, given, _, window = rows
        assert 0 < given["kl"]["low"] < given["kl"]["value"] < given["kl"]["high"]
        assert window["slow"] == 0
        assert window["read"] < given["read"] < dense["read"]
        early, *_, late = (part["value"] for part in given["reasoning"])
        assert early < 1e-6 < late
        assert "| given 64 |" in capsys.readouterr().out
        assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")

        assert main([*command, "--seed", "1"]) == 2
        assert "seed is 0, not 1" in capsys.readouterr().err

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ("--length 1025", "--length is 1025, but the model's context is 1024"),
            ("--documents 99", "tokens, but --documents 99 of --length 1024 need 101376"),
            ("--length 500", "--length is 500, but 5 questions need at least"),
            ("--reasoning-tokens 1000", "is 1000 after a prompt of"),
            ("--questions 0", "--questions is 0"),
            ("--questions 51", "--questions is 51"),
            ("--set scout=65", "more than budget"),
            ("--set scout=half", "--set scout is 'half'"),
            ("--set pack=2", "pack is 2"),
            ("--set budget=1", "--set names 'budget'"),
            ("--out results", "must end in .json"),
        ],
    )
    def test_impossible_options(self, command, tmp_path, capsys, options, message):
        assert main(command + options.split()) == 2
        assert message in capsys.readouterr().err
        assert not (tmp_path / "out.json").exists()

    @pytest.mark.parametrize("content", [b"", b"[]", b'{"format": 1}', b"\xff\xfe\0"])
    def test_another_file_is_not_overwritten(self, command, tmp_path, capsys, content):
        (tmp_path / "out.json").write_bytes(content)
        assert main(command) == 2
        assert "is no result of eval" in capsys.readouterr().err
        assert (tmp_path / "out.json").read_bytes() == content

    def test_a_missing_plotting_library_names_its_extra(self, command, monkeypatch, capsys):
        monkeypatch.setitem(sys.modules, "matplotlib", None)
        assert main(command) == 2
        assert "[eval]" in capsys.readouterr().err


@pytest.mark.real_model
def test_lm_evaluation_harness_runs_a_generation_task_with_fast_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")  # or loading a local file is reported online
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    text = (
        f"The code of the vault is 48213.\n{topics['execmodel'][:3000]}\nThe code of the vault is"
    )
    (tmp_path / "data.jsonl").write_text(json.dumps({"text": text, "code": " 48213"}))
    task = {
        "task": "vault",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "data.jsonl"), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "code",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    (tmp_path / "vault.yaml").write_text(json.dumps(task))
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    sfi_cuda.patch(model, budget=128, recent=64)
    tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
    results = simple_evaluate(HFLM(model), tasks=["vault"], task_manager=tasks)["results"]
    assert results["vault"]["exact_match,none"] == 1
    assert sfi_cuda.stats(model).fast_steps >= 5
