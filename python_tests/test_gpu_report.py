"""scripts/gpu's verdicts, on steps that stand in for the real ones."""

import sys

import gpu_runs
import pytest
from gpu_report import Report, Step


def python(code):
    return [sys.executable, "-c", code]


def report_of(tmp_path, *steps, seconds=600):
    status = Report(tmp_path / "report.md", "A run", {"GPU": "none"}, seconds).run(list(steps))
    return status, (tmp_path / "report.md").read_text()


def test_a_figure_stands_beside_its_projection(tmp_path):
    def figures(row):
        return [("1 x 131072: fast layer, µs", row["us"]), ("another", 1)]

    step = Step("layers", 60, python("""print('{"rows": [{"us": 12.5}]}')"""), figures)
    status, text = report_of(tmp_path, step)
    cells = next(x for x in text.splitlines() if "fast layer" in x).split(" | ")
    assert (status, cells[1]) == (0, "12.50")
    assert 20 < float(cells[2].strip(" |")) < 200
    assert "| another | 1.00 | none |" in text


def test_a_timeout_keeps_its_evidence_and_later_steps_run(tmp_path):
    stuck = python(
        "import time\ndef stuck():\n print('so far', flush=True)\n time.sleep(99)\nstuck()"
    )
    status, text = report_of(tmp_path, Step("slow", 3, stuck), Step("next", 580, python("")))
    assert status == 1
    assert all(
        x in text for x in ("| slow | timed out |", "so far", "in stuck", "| next | passed |")
    )


@pytest.mark.parametrize(
    ("body", "verdict"), [("pytest.skip()", "skipped"), ("assert 0", "failed"), ("pass", "passed")]
)
def test_tests_that_were_skipped_have_not_passed(tmp_path, monkeypatch, body, verdict):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (file := tmp_path / "test_it.py").write_text(f"import pytest\ndef test_it(): {body}")
    step = Step("tests", 60, [sys.executable, "-m", "pytest", str(file)])
    status, text = report_of(tmp_path, step, Step("tool", 60, ["missing"], lacks="it is missing"))
    assert status == (verdict == "failed")
    assert f"| tests | {verdict} |" in text
    assert "| tool | skipped | it is missing |" in text


@pytest.mark.parametrize("seconds", [600, 0])
def test_steps_after_a_failed_build_or_the_deadline_are_not_run(tmp_path, seconds):
    build = Step("build", 60, python("raise SystemExit(3)"), is_vital=True)
    status, text = report_of(tmp_path, build, Step("check", 60, python("")), seconds=seconds)
    assert status == 1
    assert "| check | not run |" in text
    assert "passed" not in text


def test_a_step_may_use_the_time_that_earlier_ones_left(tmp_path):
    assert report_of(tmp_path, Step("long", 1, python("import time; time.sleep(2)")))[0] == 0


@pytest.mark.parametrize("run", [x for x in vars(gpu_runs.Runs) if not x.startswith("_")])
def test_the_steps_of_a_run_fit_its_deadline(run):
    assert sum(x.seconds for x in gpu_runs.steps_of(run, False)) <= gpu_runs.SECONDS - 20


@pytest.mark.parametrize(
    ("warning", "eager", "verdict"),
    [("", {}, "passed"), ("", {"why": 3}, "failed"), ("sfi_cuda decodes X without", {}, "failed")],
)
def test_a_whole_step_that_was_not_replayed_fails_and_keeps_its_figure(
    tmp_path, warning, eager, verdict
):
    row = {"batch": 1, "context": 9, "mode": "sfi", "ms": 2, "eager_steps": eager}
    code = f"import json, sys; print({warning!r}, file=sys.stderr)\n"
    code += f"print(json.dumps({{'rows': [{row}]}}))"
    step = next(x for x in gpu_runs.steps_of("first", False) if x.name == "whole step")
    _, text = report_of(tmp_path, step._replace(command=python(code)))
    assert f"| whole step | {verdict} |" in text
    assert "| 1 x 9: sfi step, ms | 2.00 |" in text
