"""Dense attention over a prompt, on torch's SDPA, in memory linear in its length."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

# Where a mask is needed, it is built for this many queries at a time.
_QUERY_CHUNK = 512


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    grouped = q.is_cpu
    if not grouped:  # there, grouped heads can send SDPA to its quadratic fallback
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
    )


def causal(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """Each query sees the keys up to its own. All are [batch, heads, n, head_dim]."""
    return _sdpa(q, k, v, None, scale)


def staircase(q: Tensor, k: Tensor, v: Tensor, seen: list[int], scale: float | None) -> Tensor:
    """Query i sees the first `seen[i]` keys, a count that never falls; none gives zeros."""
    blind = seen.count(0)
    parts = [torch.zeros_like(q[:, :, :blind])]
    if seen[blind:] == list(range(1, k.shape[2] + 1)) and blind < len(seen):
        return torch.cat([*parts, causal(q[:, :, blind:], k, v, scale)], 2)
    for start in range(blind, len(seen), _QUERY_CHUNK):
        counts = seen[start : start + _QUERY_CHUNK]
        width = counts[-1]
        mask = torch.arange(width, device=q.device) < torch.tensor(counts, device=q.device)[:, None]
        queries = q[:, :, start : start + _QUERY_CHUNK]
        parts.append(_sdpa(queries, k[:, :, :width], v[:, :, :width], mask, scale))
    return torch.cat(parts, 2)
