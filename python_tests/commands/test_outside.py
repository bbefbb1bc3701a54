"""benchmarks/outside.py, on files in the forms of L-Eval, RULER and MATH-500, and throughput.py."""

import importlib
import json
import runpy
from pathlib import Path
from unittest import mock

import pytest

from sfi_cuda._tools.driver import Driver

SCRIPT = str(Path(__file__).parents[2] / "benchmarks/outside.py")
TEXT = "The cat sat on the mat. A dog ran by. " * 8


@pytest.fixture
def outside_tasks(monkeypatch):
    monkeypatch.syspath_prepend(Path(SCRIPT).parent)
    return importlib.import_module("outside_tasks")


@pytest.fixture
def run(outside_tasks, talker, tmp_path, capsys):
    files = {
        "gsm100.jsonl": {"input": TEXT, "instructions": ["1+1?", "2+2?"], "outputs": ["2", "4"]},
        "fwe/validation.jsonl": {"input": TEXT, "answer_prefix": " So", "outputs": ["cat", "dog"]},
    }
    (tmp_path / "fwe").mkdir()
    problems = [{"problem": TEXT[:n], "answer": "\\frac{1}{2}"} for n in (40, 70)]
    problems.append({"question": TEXT[:55], "answer": "So it is 3.The answer is: 3"})
    (tmp_path / "math500.jsonl").write_text("\n".join(map(json.dumps, problems)))
    for name, row in files.items():
        (tmp_path / name).write_text(json.dumps(row))

    def run(*options):
        out = tmp_path / "out.jsonl"
        arguments = [talker, tmp_path, "--dtype=float32", "--out", out, *options]
        with mock.patch("sys.argv", [SCRIPT, *map(str, arguments)]):
            runpy.run_path(SCRIPT, run_name="__main__")
        rows = [x.split("|")[1:-1] for x in capsys.readouterr().out.splitlines() if "|" in x]
        return [[cell.strip() for cell in row] for row in rows], out

    return run


def test_it_resumes_and_scores_the_stored_answers(run):
    options = ("--tasks", "gsm100", "fwe", "--settings", "budget=16,recent=8")
    _, out = run(*options)
    # For each task, the dense answers come first.
    texts = ["It is 2.", "4", "2, or rather 3", "So 4.0", "dog cat", "a cat"]
    stored = list(map(json.loads, out.read_text().splitlines()))
    stored.sort(key=lambda x: (x["task"] == "fwe", x["settings"] != "budget=null", x["number"]))
    lines = [json.dumps(x | {"text": text}) for x, text in zip(stored, texts, strict=True)]
    out.write_text("\n".join(lines))
    with mock.patch("outside_batches.decode", side_effect=AssertionError):
        rows, _ = run(*options)
    assert [(x[0], x[2], x[3], x[4].split()[0]) for x in rows if x[1] == options[-1]] == [
        ("gsm100", "2", "50.0", "-50.0"),
        ("fwe", "1", "50.0", "-50.0"),
        ("all", "3", "50.0", "-50.0"),
    ]


def test_a_sparse_run_without_a_fast_step_is_refused(run):
    with pytest.raises(SystemExit, match="default took no fast step on fwe"):
        run("--tasks", "fwe")


def test_a_batch_whose_rows_end_in_turn_gives_what_each_row_would_alone(run, talker, outside_tasks):
    Path(talker, "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(12)]}))
    options = ["--tasks", "math500", "--kl=2", "--max-new-tokens=40"]
    options += ["--settings", "budget=16,recent=8", "paper,budget=16,recent=8"]
    results = []
    for size in (1, 3):
        with mock.patch.object(outside_tasks, "stored_text", lambda task, text: text):
            rows, out = run(*options, f"--batch={size}")
        results.append({x["key"]: x for x in map(json.loads, out.read_text().splitlines())})
        out.unlink()
    alone, batched = results
    assert len(alone) == 3 * 3 + 2 * 2
    assert len({x["tokens"] for x in alone.values()}) > 2
    for key, own in alone.items():
        assert (batched[key].get("text"), batched[key]["tokens"]) == (
            own.get("text"),
            own["tokens"],
        )
        assert batched[key].get("kl", []) == pytest.approx(own.get("kl", []), rel=1e-3)
    assert "n=2" in rows[-1][2]


def test_only_a_solutions_result_is_stored_and_any_form_of_it_is_right(outside_tasks):
    stored = outside_tasks.stored_text("math500", r"We halve 1, which gives $\boxed{0.5}$.")
    assert "halve" not in stored
    scores = [outside_tasks.score("math500", x, [r"\frac{1}{2}"]) for x in (stored, "2", "")]
    assert scores == [1, 0, 0]


def test_throughput_pairs_its_rounds_and_reads_the_text_once(
    outside_tasks, talker, tmp_path, capsys
):
    (tmp_path / "text").write_text(TEXT * 20)
    arguments = [talker, tmp_path / "text", "--dtype=float32", "--context", 300, 200, "--batch=2"]
    arguments += ["--rounds=2", "--steps=4", "--settings", "budget=16,recent=8"]
    script = str(Path(SCRIPT).with_name("throughput.py"))

    def made_up_time(step, device):
        driver = step.func.__self__
        before = driver.stats().replayed_steps
        step()
        if driver.config.budget:
            return 0.1
        return 0.3 if driver.stats().replayed_steps > before else 9  # It must be warmed up.

    with (
        mock.patch("sys.argv", [script, *map(str, arguments)]),
        mock.patch.object(Driver, "feed", autospec=True, side_effect=Driver.feed) as feed,
        mock.patch("sfi_cuda._tools.bench.decode.wall_time", made_up_time),
    ):
        runpy.run_path(script, run_name="__main__")
    rows = [x.split("|")[1:6] for x in capsys.readouterr().out.splitlines() if "|" in x][2:]
    dense, sparse = ["budget=null", "300", "6.7", ""], ["budget=16,recent=8", "100", "20.0"]
    assert [[cell.strip() for cell in row] for row in rows] == [
        [context, *row]
        for context in ("200", "300")
        for row in (dense, [*sparse, "3.00 (3.00 to 3.00)"])
    ]
    assert [n for x in feed.call_args_list if (n := x.args[1].shape[1]) > 16] == [160, 100]


@pytest.mark.parametrize(
    "bad", ["--settings=budget", "--settings=bugdet=1", "--dtype=int4", "--batch=0"]
)
def test_a_bad_option_is_named_before_the_model_loads(run, capsys, bad):
    with pytest.raises(SystemExit, match="2"):
        run("--tasks", "math500", bad)
    assert bad.split("=")[0] in capsys.readouterr().err.splitlines()[-1]
