"""The groups of tensors that the single ops share."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

__all__ = ["SKETCH_TOKENS", "Packed", "Plan", "Sketch", "sketch_words"]

SKETCH_TOKENS = 128
FINE_CHANNELS = 16


class Packed(NamedTuple):
    """Each row's selected tokens, side by side."""

    k: Tensor
    """[batch, n, kv_heads, head_dim]"""
    v: Tensor | None
    """None for MLA"""
    lens: Tensor
    """[batch, kv_heads] int32: how many of the n slots hold a token"""


class Sketch(NamedTuple):
    """The keys at about a bit a channel: a record for each SKETCH_TOKENS tokens and KV head."""

    records: Tensor
    """[records, kv_heads, sketch_words(head_dim, fine)] int32"""
    table: Tensor
    """[batch, max_groups] int32. With pages of SKETCH_TOKENS tokens, the block table serves."""


class Plan(NamedTuple):
    """One step; each has an entry for each row. A row that is neither slow nor fast is dense."""

    slow: Tensor
    fast: Tensor
    recent_start: Tensor
    fast_left: Tensor
    """The fast steps that the row's selection can serve after this step; 0 without one."""


def sketch_words(head_dim: int, fine: bool = False) -> int:
    """A fine record gives its widest channels a second bit. The ops tell it by its size."""
    return 5 * (head_dim + FINE_CHANNELS * fine) + 32
