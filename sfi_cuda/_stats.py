"""Counts steps and bytes."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from sfi_cuda._schedule import Plan


@dataclass(frozen=True)
class Stats:
    """The decode steps of one generation, counted over all rows. Prefill is not among them."""

    slow_steps: int = 0
    fast_steps: int = 0
    dense_steps: int = 0
    """Steps of rows so short that the budget covers them, and all steps of dense mode."""
    kv_read_fraction: float = 1.0
    """Cache bytes read, by packing and the Selector too, over what dense decoding reads."""


class Tally:
    """Adds up on the device, so that counting never makes a step wait."""

    def __init__(self) -> None:
        # Rows, slow rows, fast rows, bytes read, bytes that dense decoding reads.
        self._sums: Tensor | None = None

    def add_dense(self, full: Tensor) -> None:
        """`full` holds the bytes in each row's cache."""
        none = torch.zeros_like(full)
        self._add(none + 1, none, none, full, full)

    def add(self, plan: Plan, read: Tensor, full: Tensor) -> None:
        self._add(torch.ones_like(full), plan.slow, plan.fast, read, full)

    def _add(self, *columns: Tensor) -> None:
        sums = torch.stack(columns).sum(1)
        self._sums = sums if self._sums is None else self._sums + sums

    def stats(self) -> Stats:
        if self._sums is None:
            return Stats()
        steps, slow, fast, read, full = self._sums.tolist()
        return Stats(slow, fast, steps - slow - fast, read / full if full else 1.0)
