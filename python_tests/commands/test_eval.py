import copy
import hashlib
import json
import random
import re
import sys
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from tiny import SCOUTING, Tokenizer, build, feed, patch, prompt
from tolerances import assert_logits
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import sfi_cuda
from sfi_cuda._core import sparse
from sfi_cuda._tools.cli import main
from sfi_cuda._tools.documents import read_document
from sfi_cuda._tools.driver import Models
from sfi_cuda._tools.eval import intervals, measure
from sfi_cuda._tools.eval.hard import HARD_TASKS, make_hard_documents
from sfi_cuda._tools.eval.runner import Runner
from sfi_cuda._tools.eval.tasks import TASKS, make_documents
from sfi_cuda._tools.eval.verdict import dense_fails, verdict

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_intervals_have_the_textbook_values():
    assert intervals.share([True] * 8 + [False] * 2) == pytest.approx(
        (0.8, 0.4902, 0.9433), abs=1e-4
    )
    assert intervals.mean([2.0] * 100) == (2, 2, 2)
    assert intervals.mean_run([True, True, True, False] * 25).value == 3
    assert intervals.mean_run([True] * 40).value == 40


@pytest.mark.parametrize(
    ("scores", "weights", "size", "truth"),
    [
        ([(1, 1), (0, 0), (1, 0), (0, 1)], [70, 22, 2, 6], 200, -0.04),
        ([(1, 1), (0.5, 0.25), (0.25, 0.75), (0, 1)], [60, 20, 10, 10], 100, -0.1),
    ],
)
def test_the_paired_interval_covers_the_truth(scores, weights, size, truth):
    rng, covered = random.Random(0), 0
    for _ in range(1000):
        pairs = rng.choices(scores, weights, k=size)
        _, low, high = intervals.paired_difference(*zip(*pairs, strict=True))
        covered += low <= truth <= high
    assert 930 <= covered <= 975


@pytest.mark.parametrize(
    ("small", "large", "questions", "sentence"),
    [
        ((-0.03, 0.02), (-0.02, 0.02), 200, "within the noise is 512 (-3.0 to +2.0 points"),
        ((-0.18, -0.07), (-0.04, 0.02), 200, "within the noise is 2048"),
        ((-0.15, 0.01), (-0.04, 0.02), 50, "within the noise is 2048"),
        ((-0.03, 0.02), (-0.09, -0.01), 200, "largest budget tried, 2048, loses"),
        ((-0.4, 0.3), (-0.3, 0.3), 5, "too small to say"),
        ((0, 0), (0, 0), 0, "fails every task"),
    ],
)
def test_the_verdict(small, large, questions, sentence):
    changes = {2048: intervals.Estimate(0, *large), 512: intervals.Estimate(0, *small)}
    assert sentence in verdict(changes, questions)


@pytest.mark.parametrize(("task", "enough"), [("commonest", 7), ("count", 5), ("quote", 2)])
def test_a_dense_model_must_beat_guessing(task, enough):
    for right in range(11):
        share = intervals.share([i < right for i in range(10)])
        assert dense_fails(task, share) == (right < enough)


@pytest.mark.parametrize(
    "family", ["llama", "gemma3_text", "deepseek_v2", "granitemoehybrid with mamba"]
)
def test_forced_tokens_take_the_steps_of_a_plain_loop(family):
    model, text, more = build(family), prompt(200), prompt(140)
    runner = Runner(Models(copy.deepcopy(model), Tokenizer()))
    patch(model, SCOUTING, scout=0)
    cache = DynamicCache(config=model.config)
    expected = torch.cat([feed(model, cache, [part]) for part in (text, *([t] for t in more))])
    stats = sfi_cuda.stats(model)
    runner.read(text)
    for config in (measure.DENSE, sfi_cuda.Config(**vars(SCOUTING) | {"scout": 0})):
        ours = torch.cat([runner.start(config), *runner.force(more)])
    assert_logits(ours, expected.log_softmax(1))
    assert runner.stats() == stats


def test_a_sparse_prompt_is_read_apart_from_the_dense_one(monkeypatch):
    for name in ("SINK", "WINDOW", "DENSE_END", "BLOCK"):
        monkeypatch.setattr(sparse, name, 4)
    runner = Runner(Models(build(), Tokenizer()))
    runner.read(prompt(200))
    dense, lossy, again = (
        runner.start(sfi_cuda.Config(budget=None, prompt_budget=x)) for x in (None, 8, None)
    )
    assert torch.equal(dense, again)
    assert (lossy - dense).abs().max() > 1e-2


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

    @pytest.mark.parametrize("text", [topics["types"], "no end " * 5000], ids=["prose", "endless"])
    def test_the_hard_answers_follow_from_the_document(self, text):
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
        for d in make_hard_documents(text, tokenizer, 2000, 2, 15, 0):
            assert len(d.context) + sum(len(q.tokens) + q.limit for q in d.questions) == 2000
            assert sorted(q.task for q in d.questions) == sorted(HARD_TASKS * 3)
            far = tokenizer.decode(d.context[:-256])
            for q in d.questions:
                asked = tokenizer.decode(q.tokens)
                if q.task == "commonest":
                    cue = re.search(r"\w+ of the day is", asked)[0]
                    right, wrong, _ = dict(Counter(re.findall(rf"{cue} (\w+)", far)).most_common())
                elif q.task == "count":
                    right = far.count(re.search(r"letter came from \w+", asked)[0])
                    wrong = right + 1
                else:
                    right = re.search(re.search(r"code of the \w+", asked)[0] + r" is (\d+)", far)[
                        1
                    ]
                    wrong = right + "0"
                assert q.judge(f" It is {right}, not {wrong}.")
                assert not q.judge(f" It is {wrong}, not {right}.")
                assert not q.judge("")

    def test_a_short_document_gets_fewer_hard_questions(self):
        sizes = (topics["types"], AutoTokenizer.from_pretrained(SMOL))
        assert 3 <= len(make_hard_documents(*sizes, 1000, 1, 50, 0)[0].questions) < 30
        assert make_hard_documents(*sizes, 400, 1, 50, 0) == []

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
        assert given["answer_kl"]["value"] > 0 == dense["answer_kl"]["value"]
        assert tuple(given["hard"]["tasks"]) == HARD_TASKS
        printed = capsys.readouterr().out
        assert "| given 64 " in printed
        assert "so they prove nothing: one needle," in printed
        assert printed.endswith("so this run cannot say which budget is enough.\n")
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
        assert "was not written by eval" in capsys.readouterr().err
        assert (tmp_path / "out.json").read_bytes() == content

    def test_a_short_run_without_matplotlib_notices_other_weights(
        self, command, tmp_path, monkeypatch
    ):
        def run():
            assert main([*command, "--skip", "paper", "window", "hard"]) == 0
            return json.loads((tmp_path / "out.json").read_text())

        monkeypatch.setitem(sys.modules, "matplotlib", None)
        first = run()
        assert [(row["setting"], row["hard"]) for row in first["rows"]] == [
            ("dense", None),
            ("given", None),
        ]
        assert not (tmp_path / "out.png").exists()
        assert run() == first
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
        model.model.layers[0].self_attn.q_proj.weight.data.neg_()
        model.save_pretrained(tmp_path)
        second = run()
        assert second["results"][:3] == [x | {"outdated": True} for x in first["results"]]
        assert len(second["results"]) == 6
        assert second["rows"][1]["kl"] != first["rows"][1]["kl"]

    def test_a_run_is_resumed_in_its_dtype(self, command, tmp_path):
        command += ["--skip", "paper", "window", "hard"]
        assert main([*command, "--dtype", "bfloat16"]) == 0
        first = json.loads((tmp_path / "out.json").read_text())
        assert main(command) == 0
        assert json.loads((tmp_path / "out.json").read_text()) == first
        assert first["run"]["dtype"] == "bfloat16"

    def test_results_without_a_fingerprint_are_kept_as_outdated(self, command, tmp_path):
        old = json.loads(Path(__file__).with_name("eval_format_1.json").read_text())
        text = read_document(str(tmp_path / "text")).encode()
        old["run"] |= {"model": str(tmp_path), "text_sha256": hashlib.sha256(text).hexdigest()}
        (tmp_path / "out.json").write_text(json.dumps(old))
        assert main(command) == 0
        results = json.loads((tmp_path / "out.json").read_text())["results"]
        for before, now in zip(old["results"], results, strict=False):
            assert now == before | {"outdated": True}
        current = Counter(x["part"] for x in results if not x.get("outdated"))
        assert current == {"document 1": 4, "hard document 1": 4, "reasoning": 2}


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
