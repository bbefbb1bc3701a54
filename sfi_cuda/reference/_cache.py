"""Reading and writing a paged cache."""

from __future__ import annotations

import torch
from torch import Tensor

from sfi_cuda.ops import Packed
from sfi_cuda.reference._fp8 import quantize

__all__ = ["append_tokens", "pack_tokens"]


def row_tokens(cache: Tensor, pages: Tensor, length: int) -> Tensor:
    """One row of a paged tensor, as [kv_heads, length, ...]."""
    j = torch.arange(length, device=cache.device)
    return cache[pages[j // cache.shape[1]].long(), j % cache.shape[1]].transpose(0, 1)


def pack_tokens(
    k_cache: Tensor, v_cache: Tensor | int, block_table: Tensor, seq_lens: Tensor, indices: Tensor
) -> Packed:
    def pack(cache: Tensor) -> Tensor:
        packed = cache.new_zeros(len(indices), indices.shape[2], *cache.shape[2:])
        for b, length in enumerate(seq_lens.tolist()):
            for h, tokens in enumerate(row_tokens(cache, block_table[b], length)):
                chosen = indices[b, h][indices[b, h] >= 0]
                packed[b, : len(chosen), h] = tokens[chosen]
        return packed

    v = pack(v_cache) if isinstance(v_cache, Tensor) else None
    return Packed(pack(k_cache), v, (indices >= 0).sum(2).int())


def append_tokens(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | int,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    counts: Tensor | None = None,
    key_norms: Tensor | None = None,
    scales: Tensor | None = None,
) -> None:
    n, page_size = k.shape[1], k_cache.shape[1]
    for b, length in enumerate(seq_lens.tolist()):
        count = min(n, length) if counts is None else int(counts[b])
        j = torch.arange(length - count, length, device=k.device)
        slots = (block_table[b, j // page_size].long(), j % page_size)
        for place, (new, cache) in enumerate([(k, k_cache), (v, v_cache)]):
            if new is None or not isinstance(cache, Tensor):
                continue
            rows = new[b, n - count :]
            if scales is not None:
                rows, own = quantize(rows)
                scales[..., place][slots] = own.to(scales.dtype)
            cache[slots] = rows.to(cache.dtype)
        if key_norms is not None:
            key_norms[slots] = k[b, n - count :].to(key_norms.dtype).norm(dim=-1)
