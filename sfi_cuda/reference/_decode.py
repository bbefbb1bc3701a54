"""Attention over a paged cache, and the evidence that a slow step takes from it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sfi_cuda.ops import Packed
from sfi_cuda.reference._cache import row_tokens

__all__ = [
    "dense_decode",
    "evidence",
    "mixed_decode",
    "mla_dense_decode",
    "mla_scored_decode",
    "mla_sparse_decode",
    "scored_decode",
    "sparse_decode",
]


def _logits(q: Tensor, k: Tensor, scale: float | None, softcap: float | None) -> Tensor:
    """[q_len, q_heads, d] and [kv_heads, n, d] give [kv_heads, group, q_len, n]."""
    logits = torch.einsum("thgd,hnd->hgtn", q.unflatten(1, (len(k), -1)), k)
    logits = logits * (q.shape[-1] ** -0.5 if scale is None else scale)
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def _attend(logits: Tensor, v: Tensor, sink_logits: Tensor | None) -> tuple[Tensor, Tensor]:
    extra = logits.new_full((*logits.shape[:3], 1), -torch.inf)
    if sink_logits is not None:
        extra[:] = sink_logits.view(len(v), -1, 1, 1)
    logits = torch.cat([logits, extra], -1)
    lse = logits.logsumexp(-1)
    weights = logits.softmax(-1).masked_fill(lse.isneginf()[..., None], 0)[..., :-1]
    return torch.einsum("hgtn,hnd->thgd", weights, v).flatten(1, 2), lse.flatten(0, 1)


def sparse_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | int,
    block_table: Tensor,
    seq_lens: Tensor,
    indices: Tensor | None,
    recent_start: Tensor,
    scale: float | None = None,
    *,
    packed: Packed | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    results = []
    values = v_cache if isinstance(v_cache, Tensor) else k_cache[..., :v_cache]
    for b, length in enumerate(seq_lens.tolist()):
        k, v = (row_tokens(cache, block_table[b], length) for cache in (k_cache, values))
        j = torch.arange(length, device=q.device)
        read = (j >= recent_start[b]).expand(len(k), -1)
        if indices is not None:
            read = read | torch.stack([torch.isin(j, head) for head in indices[b]])
        own = torch.arange(length - q.shape[1], length, device=q.device)
        visible = read[:, None] & (j <= own[:, None])  # [kv_heads, q_len, length]
        if packed is not None and recent_start[b] > 0:
            held = torch.arange(packed.k.shape[1], device=q.device) < packed.lens[b, :, None]
            k = torch.cat([k, packed.k[b].transpose(0, 1)], 1)
            more = packed.k[..., : v.shape[2]] if packed.v is None else packed.v
            v = torch.cat([v, more[b].transpose(0, 1)], 1)
            visible = torch.cat([visible, held[:, None].expand(-1, len(own), -1)], 2)
        logits = _logits(q[b], k, scale, softcap).masked_fill(~visible[:, None], -torch.inf)
        results.append(_attend(logits, v.where(visible.any(1)[..., None], 0), sink_logits))
    out, lse = zip(*results, strict=True)
    return torch.stack(out), torch.stack(lse)


def dense_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | int,
    block_table: Tensor,
    seq_lens: Tensor,
    scale: float | None = None,
    *,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    row = (q, k_cache, v_cache, block_table, seq_lens)
    start = torch.zeros_like(seq_lens)
    return sparse_decode(*row, None, start, scale, softcap=softcap, sink_logits=sink_logits)


def evidence(logits: Tensor, alpha: float) -> Tensor:
    """Step 1: logits over J, [kv_heads, group, queries, |J|], give f, [kv_heads, |J|]."""

    def pool(p: Tensor) -> Tensor:
        mean = p.pow(alpha).mean(-2).pow(1 / alpha)
        return mean / mean.sum(-1, keepdim=True)

    return pool(pool(logits.softmax(-1)))


def scored_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | int,
    block_table: Tensor,
    seq_lens: Tensor,
    sink: int = 4,
    recent: int = 256,
    scale: float | None = None,
    *,
    alpha: float = 0.5,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    scores = q.new_zeros(len(q), k_cache.shape[2], block_table.shape[1] * k_cache.shape[1])
    for b, length in enumerate(seq_lens.tolist()):
        if length - recent > sink:
            k = row_tokens(k_cache, block_table[b], length - recent)[:, sink:]
            scores[b, :, sink : length - recent] = evidence(_logits(q[b], k, scale, softcap), alpha)
    row = (q, k_cache, v_cache, block_table, seq_lens)
    return *dense_decode(*row, scale, softcap=softcap, sink_logits=sink_logits), scores


def mixed_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | int,
    block_table: Tensor,
    seq_lens: Tensor,
    indices: Tensor | None,
    recent_start: Tensor,
    slow: Tensor,
    scores: Tensor,
    sink: int = 4,
    recent: int = 256,
    scale: float | None = None,
    *,
    packed: Packed | None = None,
    alpha: float = 0.5,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    row = (q, k_cache, v_cache, block_table, seq_lens)
    out, lse = sparse_decode(
        *row, indices, recent_start, scale, packed=packed, softcap=softcap, sink_logits=sink_logits
    )
    full = scored_decode(
        *row, sink, recent, scale, alpha=alpha, softcap=softcap, sink_logits=sink_logits
    )
    for mixed, dense in zip((out, lse, scores), full, strict=True):
        mixed[slow] = dense[slow].to(mixed.dtype)
    return out, lse


def mla_dense_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    v_dim: int,
    scale: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    cache = (kv_cache[:, :, None], v_dim, block_table, seq_lens)
    return dense_decode(q, *cache, scale, **options)


def mla_scored_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    v_dim: int,
    sink: int = 4,
    recent: int = 256,
    scale: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    cache = (kv_cache[:, :, None], v_dim, block_table, seq_lens)
    return scored_decode(q, *cache, sink, recent, scale, **options)


def mla_sparse_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    v_dim: int,
    indices: Tensor | None,
    recent_start: Tensor,
    scale: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    cache = (kv_cache[:, :, None], v_dim, block_table, seq_lens)
    return sparse_decode(q, *cache, indices, recent_start, scale, **options)
