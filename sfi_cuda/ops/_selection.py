"""The ops that choose a step's kind and the tokens that it reads."""

from __future__ import annotations

import torch
from torch import Tensor

from sfi_cuda._native import kernels
from sfi_cuda._native.faults import fault_flag
from sfi_cuda.config import Config
from sfi_cuda.ops._arguments import refuse_gradients, selector_settings, shape_of
from sfi_cuda.ops._types import Plan, Sketch

__all__ = ["schedule_step", "scout_tokens", "select_tokens", "topk_blocks"]


def schedule_step(
    seq_lens: Tensor,
    fast_left: Tensor,
    config: Config,
    *,
    tokens: Tensor | None = None,
    boundaries: Tensor | None = None,
    counts: Tensor | None = None,
) -> Plan:
    """Which rows are slow when they consume `tokens`; without those, as after a prompt, all are.

    `boundaries` has a bool for each token id. A row whose `counts` is 0 takes no step.
    """
    if config.budget is None:
        raise ValueError("config.budget is None, so there is nothing to schedule")
    covered = max(config.sink + config.budget + config.recent, config.dense_until or 0)
    plan = empty_plan(seq_lens)
    fill_plan(plan, covered, seq_lens, fast_left, config, tokens, boundaries, counts)
    return plan


def empty_plan(seq_lens: Tensor) -> Plan:
    shape = shape_of("seq_lens", seq_lens, 1)
    dtypes = (torch.bool, torch.bool, torch.int32, torch.int32)
    return Plan(*(seq_lens.new_empty(shape, dtype=dtype) for dtype in dtypes))


def fill_plan(
    plan: Plan,
    limit: int,
    seq_lens: Tensor,
    fast_left: Tensor,
    config: Config,
    tokens: Tensor | None,
    boundaries: Tensor | None,
    counts: Tensor | None,
) -> None:
    """Rows of up to `limit` tokens are dense. The kernel uses its budget for nothing else."""
    c = config
    sizes = (c.sink, c.recent, limit - c.sink - c.recent, c.min_fast_steps, c.max_fast_steps)
    kernels.schedule_step(seq_lens, fast_left, tokens, boundaries, counts, *plan, *sizes)


def select_tokens(
    scores: Tensor,
    key_norms: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    config: Config,
    *,
    rows: Tensor | None = None,
    out: Tensor | None = None,
    counts: Tensor | None = None,
) -> Tensor:
    """The Selector: from evidence to `indices`, the sink and at most `config.selected` of J.

    With `rows`, the other rows of `out` stay as they are. `counts` receives each list's length.
    """
    if config.budget is None:
        raise ValueError("config.budget is None, so there is nothing to select")
    if out is None:
        batch, kv_heads, _ = shape_of("scores", scores, 3)
        out = scores.new_full(
            (batch, kv_heads, config.sink + config.selected), -1, dtype=torch.int32
        )
    settings = (config.sink, config.recent, config.selected, *selector_settings(config))
    kernels.select_tokens(
        scores, key_norms, block_table, seq_lens, rows, out, counts, *settings, fault_flag(scores)
    )
    return out


def topk_blocks(
    scores: Tensor, seq_lens: Tensor, k: int, block_size: int = 1, *, out: Tensor | None = None
) -> Tensor:
    """The `k` blocks with the largest summed score, ascending and padded with -1.

    Ties go to the lower block, and NaN ranks lowest.
    """
    if k < 0:
        raise ValueError(f"k is {k}, but must not be negative")
    if out is None:
        out = scores.new_empty((*shape_of("scores", scores, 3)[:2], k), dtype=torch.int32)
    elif shape_of("out", out, 3)[2] != k:
        raise ValueError(f"out has shape {list(out.shape)}, but k is {k}")
    kernels.topk_blocks(scores, seq_lens, out, block_size, fault_flag(scores))
    return out


def scout_tokens(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    sketch: Sketch,
    recent_start: Tensor,
    k: int,
    scale: float | None = None,
    *,
    selected: Tensor | None = None,
    keep_selected: bool = False,
    rows: Tensor | None = None,
    sink_logits: Tensor | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    """The `k` tokens below `recent_start`, and not `selected`, that the sketch finds best for `q`.

    Returns `indices` for the decode ops. With `keep_selected` they hold the selected tokens too.
    With `rows`, the other rows get empty lists.
    """
    refuse_gradients(q=q, k_cache=k_cache, sink_logits=sink_logits)
    if k < 0:
        raise ValueError(f"k is {k}, but must not be negative")
    batch, _, _, head_dim = shape_of("q", q, 4)
    kept = shape_of("selected", selected, 3)[2] if keep_selected and selected is not None else 0
    out = q.new_empty((batch, shape_of("k_cache", k_cache, 4)[2], k + kept), dtype=torch.int32)
    scale = max(head_dim, 1) ** -0.5 if scale is None else scale
    own = (recent_start, scale, sink_logits, rows, selected, keep_selected, out)
    kernels.scout_tokens(q, k_cache, block_table, seq_lens, *sketch, *own, fault_flag(q), scales)
    return out
