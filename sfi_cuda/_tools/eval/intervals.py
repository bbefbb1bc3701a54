"""Estimates with their 95% intervals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

_Z = float(stats.norm.ppf(0.975))
_BLOCK = 32  # neighbouring tokens are alike, so they are resampled together


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def share(hits: Sequence[bool]) -> Estimate:
    """Wilson's interval."""
    interval = stats.binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
    return Estimate(sum(hits) / len(hits), *map(float, interval))


def paired_difference(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """Of scores from 0 to 1. Agresti and Min's interval keeps a width when the two never differ.

    It adds two made-up pairs: half a win, half a loss and a draw.
    """
    changes = [a - b for a, b in zip(ours, theirs, strict=True)]
    n, squares = len(changes) + 2, sum(x * x for x in changes) + 1
    centre, spread = sum(changes) / n, _Z * math.sqrt(squares - sum(changes) ** 2 / n) / n
    return Estimate(sum(changes) / len(changes), max(centre - spread, -1), min(centre + spread, 1))


def mean(values: Sequence[float]) -> Estimate:
    """Of a figure for each token of a text, by a block bootstrap."""
    blocks = np.array_split(np.array(values, dtype=float), -(-len(values) // _BLOCK))
    means = np.array([block.mean() for block in blocks])
    interval = [means[0]] * 2
    if len(means) > 1:
        options = {"n_resamples": 2000, "method": "percentile", "random_state": 0}
        interval = stats.bootstrap([means], np.mean, **options).confidence_interval
    return Estimate(sum(values) / len(values), *map(float, interval))


def mean_run(agrees: Sequence[bool]) -> Estimate:
    """Agreements for each disagreement. No figure exceeds the number of tokens."""
    return Estimate(*(min(p / max(1 - p, 1e-9), len(agrees)) for p in share(agrees)))
