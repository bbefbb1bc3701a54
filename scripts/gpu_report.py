"""Runs the steps of scripts/gpu, and keeps their verdicts and figures in one Markdown file."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
_GRACE = 20  # seconds in which an interrupted step can still say where it was
_LOG_LINES = 150

Figures = Iterable[tuple[str, float]]


class Step(NamedTuple):
    name: str
    seconds: float
    """What is kept for it. It may also use what earlier steps have left."""
    command: list[str]
    figures: Callable[[dict[str, Any]], Figures] | None = None
    """From each row of a benchmark's JSON."""
    objection: Callable[[str, list[dict[str, Any]]], str | None] | None = None
    """From its log and those rows: why the figures are not the ones that were asked for."""
    lacks: str | None = None
    """Why it cannot run here."""
    is_vital: bool = False
    """If it fails, the later steps would mean nothing."""


class Report:
    """The file is written again after each step, so a lost machine leaves what was known."""

    def __init__(self, path: Path, title: str, facts: dict[str, str], seconds: float) -> None:
        self._path, self._title, self._facts = path, title, facts
        self._deadline = time.monotonic() + seconds
        self._projection = json.loads((ROOT / "benchmarks/qwen3-4b/projection.json").read_bytes())
        self._verdicts: dict[str, tuple[str, str]] = {}
        self._figures: list[tuple[str, float]] = []
        self._logs: dict[str, str] = {}

    def run(self, steps: list[Step]) -> int:
        """Returns the exit status."""
        self._verdicts = {step.name: ("not run", "") for step in steps}
        for number, step in enumerate(steps, 1):
            self._write()
            print(f"\n== {step.name}", flush=True)
            with TemporaryDirectory() as folder:
                kept = sum(x.seconds for x in steps[number:] if not x.lacks)
                outcome = self._take(step, kept, Path(folder, "results"))
            verdict, _ = self._verdicts[step.name] = outcome
            print("   {}: {}".format(*self._verdicts[step.name]), flush=True)
            if step.is_vital and verdict != "passed":
                break
        self._write()
        counts = Counter(verdict for verdict, _ in self._verdicts.values())
        print(f"\nSteps: {', '.join(f'{n} {x}' for x, n in counts.items())}. See {self._path}.")
        return 0 if counts.keys() <= {"passed", "skipped"} else 1

    def _take(self, step: Step, kept: float, results: Path) -> tuple[str, str]:
        """`kept` seconds belong to the later steps."""
        start = time.monotonic()
        left = self._deadline - start - _GRACE
        limit = left if step.is_vital else min(max(step.seconds, left - kept), left)
        if step.lacks:
            return "skipped", step.lacks
        if limit < 1:
            return "not run", "no time was left"
        # After an interrupt pytest prints its failures. After an abort Python prints its stack,
        # even while it waits for the GPU.
        is_pytest = "pytest" in step.command
        command = ["env", "PYTHONFAULTHANDLER=1", "timeout", "-k", str(_GRACE)]
        command += ["-s", "INT" if is_pytest else "ABRT"]
        command += [f"{limit:.0f}", *step.command]
        command += [f"--junitxml={results}", "-o", "faulthandler_timeout=60"] * is_pytest
        with results.open("w") as file:
            status = self._stream(step.name, command, file if step.figures else None)

        took = f"{time.monotonic() - start:.0f} s"
        if status in (124, 137, -9) and time.monotonic() - start >= limit - 1:
            return "timed out", took
        if is_pytest and results.stat().st_size:
            passed, counts = _test_counts(results)
            took += f"; {counts}"
            if status in (0, 5) and not passed:
                return "skipped", took
        if status:
            return "failed", f"{took}; exit status {status}"
        if step.figures:
            rows = json.loads(results.read_bytes())["rows"]
            self._figures += [figure for row in rows for figure in step.figures(row)]
            if step.objection and (cause := step.objection(self._logs[step.name], rows)):
                return "failed", f"{took}; {cause}"
        return "passed", took

    def _stream(self, name: str, command: list[str], output: Any) -> int:
        """Shows the log as it comes. With `output`, the log is only standard error."""
        errors = subprocess.PIPE if output else subprocess.STDOUT
        lines = []
        with subprocess.Popen(
            command, stdout=output or subprocess.PIPE, stderr=errors, text=True, errors="replace"
        ) as process:
            for line in process.stderr or process.stdout or ():
                sys.stdout.write(line)
                sys.stdout.flush()
                lines.append(line)
        self._logs[name] = "".join(lines[-_LOG_LINES:])
        return process.returncode

    def _write(self) -> None:
        projected, chip = self._projection["figures"], self._projection["chip"].upper()
        parts = [f"# {self._title}", _table(("", ""), self._facts.items())]
        parts += [_table(("Step", "Verdict", ""), ((x, *y) for x, y in self._verdicts.items()))]
        figures = ((x, f"{y:.2f}", str(projected.get(x, "none"))) for x, y in self._figures)
        parts += [_table(("Figure", "Measured", f"Projected for an {chip}"), figures)]
        parts += [f"## {name}\n\n````\n{log.strip()}\n````" for name, log in self._logs.items()]
        text = "\n\n".join(parts).replace(str(ROOT), ".")
        text = re.sub(re.escape(str(Path.home())) + r"(?=/)", "~", text)  # It is meant to be sent.
        self._path.write_text(text + "\n", encoding="utf-8")


def _test_counts(results: Path) -> tuple[int, str]:
    suite = next(ElementTree.parse(results).iter("testsuite")).attrib
    failed, skipped = int(suite["failures"]) + int(suite["errors"]), int(suite["skipped"])
    passed = int(suite["tests"]) - failed - skipped
    return passed, f"{passed} tests passed, {failed} failed, {skipped} skipped"


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows))
