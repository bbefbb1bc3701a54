"""What `sfi_cuda.trace` records."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from sfi_cuda._core.plan import DecodePlan, LayerRead


@dataclass(frozen=True)
class TracedLayer:
    """What one layer read in one decode step. Each list has an entry for each row."""

    queries: Tensor
    """[batch, heads, dim]"""
    positions: list[Tensor]
    """[kv_heads, tokens] bool: the row's tokens that each KV head attended to. Padding is left out,
    and the last token is the step's own."""
    scouted: list[Tensor]
    """The same for just those that the scout chose."""


@dataclass(frozen=True)
class TracedStep:
    """One decode step. Its tensors are on the CPU."""

    kinds: list[str]
    """For each row: "slow", "fast", "dense", or "idle" if its token was masked."""
    layers: dict[int, TracedLayer]
    """By the layer's index in the model."""


class Trace:
    def __init__(self, layers: Collection[int]) -> None:
        self.layers, self.steps = layers, list[TracedStep]()

    def add(self, plan: DecodePlan, reads: dict[int, LayerRead]) -> None:
        lengths, counts = plan.rows.seq_lens.tolist(), plan.rows.counts.tolist()
        kinds, starts = ["dense" if n else "idle" for n in counts], [0] * len(counts)
        if (schedule := plan.schedule) is not None:
            flags = zip(kinds, schedule.slow.tolist(), schedule.fast.tolist(), strict=True)
            kinds = ["slow" if slow else "fast" if fast else kind for kind, slow, fast in flags]
            starts = schedule.recent_start.tolist()
        layers = {
            index: _layer(reads[index], kinds, lengths, starts)
            for index in self.layers
            if index in reads
        }
        self.steps.append(TracedStep(kinds, layers))


def _layer(read: LayerRead, kinds: list[str], lengths: list[int], starts: list[int]) -> TracedLayer:
    traced = TracedLayer(read.queries.cpu(), [], [])
    for b, (kind, length, start) in enumerate(zip(kinds, lengths, starts, strict=True)):
        selected, scouted = (
            _marked(x[b] if x is not None and kind == "fast" else None, read.kv_heads, length)
            for x in (read.selection, read.picks)
        )
        window = (torch.arange(length, device="cpu") >= start) & (kind != "idle")
        traced.positions.append(selected | scouted | window)
        traced.scouted.append(scouted & ~selected)
    return traced


def _marked(indices: Tensor | None, heads: int, length: int) -> Tensor:
    marks = torch.zeros(heads, length + 1, dtype=torch.bool, device="cpu")
    if indices is not None:  # -1 ends a list, and marks the spare column.
        marks[torch.arange(heads, device="cpu")[:, None], indices.cpu()] = True
    return marks[:, :length]
