"""Estimates with their 95% intervals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_Z = 1.959964
_BLOCK = 32  # neighbouring tokens are alike, so they are resampled together


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def share(hits: Sequence[bool]) -> Estimate:
    """Wilson's interval."""
    n, p = len(hits), sum(hits) / len(hits)
    centre, spread = p + _Z**2 / (2 * n), _Z * math.sqrt(p * (1 - p) / n + _Z**2 / (4 * n * n))
    low, high = ((centre + side * spread) / (1 + _Z**2 / n) for side in (-1, 1))
    return Estimate(p, max(min(low, p), 0), min(max(high, p), 1))


def paired_difference(ours: Sequence[bool], theirs: Sequence[bool]) -> Estimate:
    """Agresti and Min's interval, which keeps a width when the two never differ."""
    changes = [int(a) - int(b) for a, b in zip(ours, theirs, strict=True)]
    won, lost, n = changes.count(1) + 0.5, changes.count(-1) + 0.5, len(changes) + 2
    centre, spread = (won - lost) / n, _Z * math.sqrt(won + lost - (won - lost) ** 2 / n) / n
    return Estimate(sum(changes) / len(changes), max(centre - spread, -1), min(centre + spread, 1))


def mean(values: Sequence[float]) -> Estimate:
    """Of a figure for each token of a text, by a block bootstrap."""
    blocks = np.array_split(np.array(values, dtype=float), -(-len(values) // _BLOCK))
    means = np.array([block.mean() for block in blocks])
    draws = np.random.default_rng(0).choice(means, (2000, len(means))).mean(1)
    low, high = np.quantile(draws, [0.025, 0.975]).tolist()
    return Estimate(sum(values) / len(values), low, high)


def mean_run(agrees: Sequence[bool]) -> Estimate:
    """Agreements for each disagreement. No figure exceeds the number of tokens."""
    return Estimate(*(min(p / max(1 - p, 1e-9), len(agrees)) for p in share(agrees)))
