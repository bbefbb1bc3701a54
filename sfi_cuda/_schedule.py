"""Which rows take a slow step. Everything is a tensor of [batch] on the model's device."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sfi_cuda.config import Config


class Plan(NamedTuple):
    """One step. A row that is neither slow nor fast is dense: its budget covers it."""

    slow: Tensor
    fast: Tensor
    recent_start: Tensor
    fast_left: Tensor
    """The fast steps that each row's selection can serve after this step; 0 without one."""


def dense_limit(config: Config) -> int | None:
    """The longest sequence that needs no selection."""
    return None if config.budget is None else config.sink + config.budget + config.recent


def plan_step(
    config: Config, seq_lens: Tensor, fast_left: Tensor, boundary: Tensor | None, live: Tensor
) -> Plan:
    """`seq_lens` counts the step's tokens. A prefill has no `boundary`, and is always slow.

    A row that is not `live` has only padding in this step, and keeps its place in the schedule.
    """
    limit = dense_limit(config)
    assert limit is not None
    long = seq_lens > limit
    slow = long & live
    if boundary is not None:
        slow = slow & (
            fast_left <= boundary * max(config.max_fast_steps - config.min_fast_steps, 0)
        )
    sparse = long ^ slow
    fast = sparse & live
    recent_start = (seq_lens - config.recent) * sparse
    fast_left = torch.where(slow, config.max_fast_steps, fast_left - fast.int())
    return Plan(slow, fast, recent_start, fast_left)
