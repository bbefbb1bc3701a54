"""Counts steps and bytes."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from sfi_cuda._memory import lasting


@dataclass(frozen=True)
class Stats:
    """The decode steps of one generation, counted over all rows. Prefill is not among them."""

    slow_steps: int = 0
    fast_steps: int = 0
    dense_steps: int = 0
    """Steps of rows so short that the budget covers them, and all steps of dense mode."""
    kv_read_fraction: float = 1.0
    """Cache bytes read, packing, Selector and scout included, over what dense decoding reads."""


class Tally:
    """Adds up on the device, so that counting never makes a step wait."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._sums = lasting(torch.zeros(5, dtype=torch.int64, device=device))

    def add(self, steps: Tensor, slow: Tensor, fast: Tensor, read: Tensor, full: Tensor) -> None:
        """Each has a count for each row. `full` is the bytes that dense decoding reads."""
        self._sums.add_(torch.stack([steps, slow, fast, read, full]).sum(1))

    def reset(self) -> None:
        self._sums.zero_()

    def stats(self) -> Stats:
        steps, slow, fast, read, full = self._sums.tolist()
        return Stats(slow, fast, steps - slow - fast, read / full if full else 1.0)
