"""Attention over a paged cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sfi_cuda._native import kernels
from sfi_cuda._native.faults import fault_flag
from sfi_cuda.ops._arguments import refuse_gradients, shape_of, value_width, values_of
from sfi_cuda.ops._types import Packed

__all__ = [
    "dense_decode",
    "mixed_decode",
    "mla_dense_decode",
    "mla_scored_decode",
    "mla_sparse_decode",
    "scored_decode",
    "sparse_decode",
]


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
    out: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends to every token. Returns `out` and `lse`."""
    out, lse, values, options = _prepare(q, k_cache, v_cache, scale, softcap, sink_logits, out)
    kernels.dense_decode(
        q, k_cache, values, block_table, seq_lens, out, lse, *options, fault_flag(q), scales
    )
    return out, lse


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
    out: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attends to every token, and scores them in the same pass. Returns `out`, `lse`, `scores`."""
    out, lse, values, options = _prepare(q, k_cache, v_cache, scale, softcap, sink_logits, out)
    _, page_size, kv_heads, _ = shape_of("k_cache", k_cache, 4)
    batch, max_pages = shape_of("block_table", block_table, 2)
    scores = lse.new_empty(batch, kv_heads, max_pages * page_size)
    kernels.scored_decode(
        q,
        k_cache,
        values,
        block_table,
        seq_lens,
        out,
        lse,
        *options,
        scores,
        sink,
        recent,
        alpha,
        fault_flag(q),
        scales,
    )
    return out, lse, scores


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
    out: Tensor | None = None,
    scales: Tensor | None = None,
    packed_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends to `packed`, `indices` and `[recent_start, seq_len)`. Returns `out` and `lse`.

    Indices from `recent_start` on are ignored. Packed tokens have no position, so the caller keeps
    them out of the other two lists. A row whose `recent_start` is 0 reads only its window.
    """
    out, lse, values, options = _prepare(q, k_cache, v_cache, scale, softcap, sink_logits, out)
    lists = (recent_start, indices, *_unpack(packed), fault_flag(q), scales, packed_scales)
    kernels.sparse_decode(q, k_cache, values, block_table, seq_lens, out, lse, *options, *lists)
    return out, lse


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
    out: Tensor | None = None,
    scales: Tensor | None = None,
    packed_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`scored_decode` for the `slow` rows and `sparse_decode` for the others, in one call.

    Writes the slow rows of `scores`, and returns `out` and `lse`.
    """
    out, lse, values, options = _prepare(q, k_cache, v_cache, scale, softcap, sink_logits, out)
    own = (slow, recent_start, indices, *_unpack(packed), scores, sink, recent, alpha)
    last = (fault_flag(q), scales, packed_scales)
    kernels.mixed_decode(q, k_cache, values, block_table, seq_lens, out, lse, *options, *own, *last)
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
    """`dense_decode` over one `kv_cache` of [pages, page_size, latent + rope]."""
    return dense_decode(q, _one_head(kv_cache), v_dim, block_table, seq_lens, scale, **options)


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
    """`scored_decode` over one `kv_cache` of [pages, page_size, latent + rope]."""
    return scored_decode(
        q, _one_head(kv_cache), v_dim, block_table, seq_lens, sink, recent, scale, **options
    )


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
    """`sparse_decode` over one `kv_cache` of [pages, page_size, latent + rope]."""
    return sparse_decode(
        q,
        _one_head(kv_cache),
        v_dim,
        block_table,
        seq_lens,
        indices,
        recent_start,
        scale,
        **options,
    )


def _prepare(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | int,
    scale: float | None,
    softcap: float | None,
    sink_logits: Tensor | None,
    out: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None, tuple[float, float, Tensor | None]]:
    refuse_gradients(q=q, k_cache=k_cache, v_cache=v_cache, sink_logits=sink_logits)
    batch, q_len, q_heads, head_dim = shape_of("q", q, 4)
    values = values_of(v_cache)
    v_dim = value_width(v_cache)
    if out is None:
        out = q.new_empty(batch, q_len, q_heads, v_dim)
    elif values is None and shape_of("out", out, 4)[3] != v_dim:
        raise ValueError(f"out has shape {list(out.shape)}, but v_dim is {v_dim}")
    lse = q.new_empty((batch, q_heads, q_len), dtype=torch.float32)
    if scale is None:
        scale = max(head_dim, 1) ** -0.5
    return out, lse, values, (scale, softcap or 0.0, sink_logits)


def _one_head(kv_cache: Tensor) -> Tensor:
    shape_of("kv_cache", kv_cache, 3)
    return kv_cache[:, :, None]


def _unpack(packed: Packed | None) -> tuple[Tensor | None, ...]:
    return (None, None, None) if packed is None else packed
