"""The tables of outside.py. Brackets hold 95% confidence intervals over the questions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from scipy import stats

from sfi_cuda._tools.eval.intervals import paired_difference
from sfi_cuda._tools.tables import print_table

KL_BIN = 128
"""The tokens of one stored mean."""
_SPAN = 1024  # the tokens of one column

Results = dict[tuple[str, str], list[Any]]
"""By task and settings, for each question."""


def print_scores(answers: Results, dense: str) -> None:
    header = ("Task", "Settings", "Answers", "Right %", "Against dense", "Same text")
    header_rest = ("Length, where both end", "Cut off", "With fast steps", "Cache read")
    rows = ([*key, *_scores(own, answers[key[0], dense])] for key, own in answers.items())
    print_table((*header, *header_rest), rows)


def print_kl(series: Results) -> None:
    """Growth is paired: it compares the second half of each answer with its first."""
    longest = max(x["tokens"] for own in series.values() for x in own)
    spans = [(n, n + _SPAN) for n in range(0, longest, _SPAN)]
    rows = []
    for key, own in series.items():
        texts = [[x["kl"][n // KL_BIN] for n in range(x["tokens"])] for x in own]
        parts = [[fmean(x[a:b]) for x in texts if len(x) > a] for a, b in [(0, longest), *spans]]
        halves = [(x[: len(x) // 2], x[len(x) // 2 :]) for x in texts if len(x) > 1]
        growth = [fmean(second) - fmean(first) for first, second in halves]
        rows.append(
            [*key, *(f"{_mean(x, '.4f')}, n={len(x)}" for x in parts), _mean(growth, "+.4f")]
        )
    names = (f"Tokens {a + 1} to {b}" for a, b in spans)
    print_table(("Task", "Settings", "KL", *names, "Growth"), rows)


def ratio_cell(ratios: Sequence[float]) -> str:
    """Their geometric mean, with its interval."""
    return _cell([math.exp(x) for x in _interval([math.log(x) for x in ratios])], ".2f")


def _scores(ours: list[Any], dense: list[Any]) -> list[str]:
    right, exact = ([x["score"] for x in run] for run in (ours, dense))
    pairs = list(zip(ours, dense, strict=True))
    ratios = [a["tokens"] / b["tokens"] for a, b in pairs if not (a["is_cut"] or b["is_cut"])]
    return [
        str(len(ours)),
        f"{100 * fmean(right):.1f}",
        "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * x for x in paired_difference(right, exact))),
        f"{fmean(a['text'] == b['text'] for a, b in pairs):.0%}",
        f"{ratio_cell(ratios)}, n={len(ratios)}",
        str(sum(x["is_cut"] for x in ours)),
        str(sum(x["is_sparse"] for x in ours)),
        f"{fmean(x['read'] for x in ours):.0%}",
    ]


def _interval(values: Sequence[float]) -> list[float]:
    """The mean, and Student's interval if there are enough values for one."""
    if len(values) < 2:
        return list(values)
    spread = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
    return [fmean(values) + x for x in (0, -spread, spread)]


def _mean(values: Sequence[float], style: str) -> str:
    return _cell(_interval(values), style)


def _cell(estimate: Sequence[float], style: str) -> str:
    texts = [format(x, style) for x in estimate]
    return "{} ({} to {})".format(*texts) if len(texts) == 3 else "".join(texts) or "none"
