"""benchmarks/outside.py, on files in the forms of L-Eval and RULER."""

import json
import runpy
from pathlib import Path
from unittest import mock

import pytest

from sfi_cuda._tools.ask.answer import Asker

SCRIPT = str(Path(__file__).parents[2] / "benchmarks/outside.py")
TEXT = "The cat sat on the mat. A dog ran by. " * 8


@pytest.fixture
def run(talker, tmp_path, capsys):
    files = {
        "gsm100.jsonl": {"input": TEXT, "instructions": ["1+1?", "2+2?"], "outputs": ["2", "4"]},
        "fwe/validation.jsonl": {"input": TEXT, "answer_prefix": " So", "outputs": ["cat", "dog"]},
    }
    (tmp_path / "fwe").mkdir()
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
    # Dense and sparse answers alternate.
    texts = ["It is 2.", "2, or rather 3", "4", "So 4.0", "dog cat", "a cat"]
    stored = map(json.loads, out.read_text().splitlines())
    lines = [json.dumps(x | {"text": text}) for x, text in zip(stored, texts, strict=True)]
    out.write_text("\n".join(lines))
    with mock.patch.object(Asker, "ask", side_effect=AssertionError):
        rows, _ = run(*options)
    assert [(x[0], x[2], x[3], x[4].split()[0]) for x in rows if x[1] == options[-1]] == [
        ("gsm100", "2", "50.0", "-50.0"),
        ("fwe", "1", "50.0", "-50.0"),
        ("all", "3", "50.0", "-50.0"),
    ]


def test_a_sparse_run_without_a_fast_step_is_refused(run):
    with pytest.raises(SystemExit, match="default took no fast step on fwe"):
        run("--tasks", "fwe")
