"""Counts steps and bytes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sfi_cuda._native.device import mark_static


@dataclass(frozen=True)
class Stats:
    """The decode steps of one generation, counted over all rows. Prefill is not among them."""

    slow_steps: int = 0
    fast_steps: int = 0
    dense_steps: int = 0
    """Steps of rows that are too short to select from, and all steps of dense mode."""
    kv_read_fraction: float = 1.0
    """Cache bytes read, packing, Selector and scout included, over what dense decoding reads."""
    replayed_steps: int = field(default=0, compare=False)
    """Steps of any kind that replayed a recording, and so ran none of the decoder's Python."""
    eager_steps: dict[str, int] = field(default_factory=dict, compare=False)
    """The others, by the reason why. Compiled steps are in neither count."""
    reused_tokens: int = field(default=0, compare=False)
    """The prompt's tokens that came from the caller's cache or from the prefix cache."""
    whole_prefill: str | None = field(default=None, compare=False)
    """Why the prompt had to be prefilled in one pass, if chunks or reuse were due."""


def new_counters(like: Tensor) -> Tensor:
    """The kernels add to these, in the order of sfi_counter."""
    return like.new_zeros(5, dtype=torch.int64)


class Tally:
    """Adds up the kernels' counters on the device, so that counting never makes a step wait."""

    def __init__(self, device: torch.device, layers: int) -> None:
        self.layers, self.reused = layers, 0
        self.runs: Counter[str | None] = Counter()
        """Steps by the reason why they were eager. Replayed ones have none."""
        self.whole_prefill: str | None = None
        with torch.inference_mode(False):
            self.sums = mark_static(new_counters(torch.empty(0, device=device)))

    def add(self, counters: Tensor) -> None:
        self.sums.add_(counters if counters.device == self.sums.device else counters.to(self.sums))

    def merge(self, other: Tally) -> None:
        self.add(other.sums)
        self.runs += other.runs
        self.reused += other.reused
        self.whole_prefill = other.whole_prefill or self.whole_prefill

    def reset(self) -> None:
        self.reused, self.whole_prefill = 0, None
        self.runs.clear()
        self.sums.zero_()

    def bytes_read(self) -> int:
        *_, bytes_read, _ = self.sums.tolist()
        return int(bytes_read)

    def stats(self) -> Stats:
        *rows, bytes_read, dense_bytes = self.sums.tolist()
        slow, fast, dense = (count // self.layers for count in rows)  # each layer counts its rows
        eager = {reason: count for reason, count in self.runs.items() if reason is not None}
        share = bytes_read / dense_bytes if dense_bytes else 1.0
        return Stats(
            slow, fast, dense, share, self.runs[None], eager, self.reused, self.whole_prefill
        )
