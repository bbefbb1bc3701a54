"""The schedule and the Selector."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_cuda.config import Config
from sfi_cuda.ops import Plan
from sfi_cuda.reference._cache import row_tokens

__all__ = ["schedule_step", "select_tokens", "selector_scores", "topk_blocks"]


def schedule_step(
    seq_lens: Tensor,
    fast_left: Tensor,
    config: Config,
    *,
    tokens: Tensor | None = None,
    boundaries: Tensor | None = None,
    counts: Tensor | None = None,
) -> Plan:
    c, live = config, True if counts is None else counts > 0
    long = seq_lens > c.sink + c.selected + c.scouted + c.recent
    slow = long & live
    if tokens is not None and boundaries is not None:
        at_boundary = torch.isin(tokens, boundaries.nonzero())
        slow &= (fast_left == 0) | at_boundary & (c.max_fast_steps - fast_left >= c.min_fast_steps)
    fast = long & live & ~slow
    start = (seq_lens - c.recent) * (long & ~slow)
    return Plan(slow, fast, start, (fast_left - fast.int()).masked_fill(slow, c.max_fast_steps))


def selector_scores(f: Tensor, norms: Tensor, c: Config) -> Tensor:
    """Steps 2 to 5: the evidence and the key norms, both [kv_heads, |J|], give z''."""
    n = f.shape[1]
    u = torch.arange(n, dtype=f.dtype, device=f.device) / (n - 1 + c.eps)
    r = (norms + c.eps) ** -c.gamma * torch.exp(-c.beta * u**c.power) * (1 - u + c.eps) ** c.eta
    r = r / r.sum(1, keepdim=True)

    weight = (f * (f - r)).sum(1, keepdim=True) / (f - r).square().sum(1, keepdim=True)
    weight = weight.nan_to_num(0).clamp(0, c.lambda_clip)
    z = torch.log((1 - weight) * f + weight * r + c.eps)

    radius = min(c.radius, n)
    peak: Tensor = F.max_pool1d(z, 2 * radius + 1, 1, radius)
    z = z - c.alpha_soft * (peak - z)

    share = (z / c.temperature).softmax(0)
    return torch.add(z, share.clamp(min=c.eps).log(), alpha=c.alpha_cross)


def _top_blocks(scores: Tensor, k: int, block_size: int) -> Tensor:
    """[heads, n] gives the best min(k, blocks) blocks of each head, ascending."""
    blocks = F.pad(scores, (0, -scores.shape[1] % block_size)).unflatten(1, (-1, block_size))
    sums = blocks.double().sum(2).to(scores.dtype)
    order: Tensor = (-sums).argsort(dim=1, stable=True)  # NaN sorts last
    return order[:, :k].sort().values


def topk_blocks(scores: Tensor, seq_lens: Tensor, k: int, block_size: int = 1) -> Tensor:
    out = scores.new_full((*scores.shape[:2], k), -1, dtype=torch.int32)
    for b, length in enumerate(seq_lens.tolist()):
        best = _top_blocks(scores[b, :, :length], k, block_size)
        out[b, :, : best.shape[1]] = best
    return out


def select_tokens(
    scores: Tensor, key_norms: Tensor, block_table: Tensor, seq_lens: Tensor, config: Config
) -> Tensor:
    sink, size = config.sink, config.block_size
    out = scores.new_full((*scores.shape[:2], sink + config.selected), -1, dtype=torch.int32)
    for b, length in enumerate(seq_lens.tolist()):
        out[b, :, : min(sink, length)] = torch.arange(min(sink, length))
        end = length - config.recent
        if end <= sink:
            continue
        norms = row_tokens(key_norms, block_table[b], end)[:, sink:]
        z = selector_scores(scores[b, :, sink:end], norms, config)
        best = _top_blocks(F.pad(z.exp(), (sink % size, 0)), config.selected // size, size)
        j = torch.arange(sink, end, device=scores.device)
        for h, blocks in enumerate(best + sink // size):
            chosen = j[torch.isin(j // size, blocks)]
            out[b, h, sink : sink + len(chosen)] = chosen
    return out
