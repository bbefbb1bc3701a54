"""Dense attention over a prompt, in memory linear in its length.

Tensors are [batch, heads, n, dim].
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_cuda._core.layer import AttentionOptions
from sfi_cuda._native import device as _device

# Where a mask is needed, it is built for this many queries at a time.
QUERY_CHUNK = 512


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, seen: list[int], options: AttentionOptions
) -> Tensor:
    """Query i sees the first `seen[i]` keys, a count that never falls; none gives zeros."""
    blind = seen.count(0)
    parts = [q.new_zeros(*q.shape[:2], blind, v.shape[3])] if blind else []
    attend = _sdpa if not options.softcap and options.sink_logits is None else _unfused
    if attend is _sdpa and blind < len(seen) and seen[blind:] == list(range(1, k.shape[2] + 1)):
        parts.append(_sdpa(q[:, :, blind:], k, v, None, options))
    else:
        for start in range(blind, len(seen), QUERY_CHUNK):
            some = seen[start : start + QUERY_CHUNK]
            counts, width = _device.ints(some, q), some[-1]
            mask = torch.arange(width, device=q.device) < counts[:, None]
            queries = q[:, :, start : start + QUERY_CHUNK]
            parts.append(attend(queries, k[:, :, :width], v[:, :, :width], mask, options))
    return parts[0] if len(parts) == 1 else torch.cat(parts, 2)


def _sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions
) -> Tensor:
    # Unequal head sizes, and on CUDA grouped heads, can send SDPA to its quadratic fallback.
    v_dim, scale = v.shape[3], options.scale
    if v_dim != q.shape[3]:
        q, k, v = (F.pad(x, (0, max(v_dim, q.shape[3]) - x.shape[3])) for x in (q, k, v))
    if not q.is_cpu:
        k, v = (
            x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2)
            for x in (k, v)
        )
    out = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=q.is_cpu
    )
    return out[..., :v_dim]


def _unfused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions
) -> Tensor:
    """SDPA has neither a softcap nor sink logits."""
    assert mask is not None
    scale, softcap, sink_logits, _ = options
    folded = q.reshape(*k.shape[:2], -1, q.shape[3])
    logits = (folded @ k.mT).view(*q.shape[:3], -1).float() * scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits.masked_fill(~mask, -torch.inf)
    lse = logits.logsumexp(3, keepdim=True)
    if sink_logits is not None:
        lse = torch.logaddexp(lse, sink_logits[:, None, None].float())
    weights = (logits - lse).exp().to(v.dtype)
    return (weights.view(*folded.shape[:3], -1) @ v).view(*q.shape[:3], -1)
