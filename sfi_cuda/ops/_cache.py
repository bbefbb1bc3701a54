"""The ops that write the cache, its sketch and its packed copy."""

from __future__ import annotations

import torch
from torch import Tensor

from sfi_cuda._native import kernels
from sfi_cuda._native.faults import fault_flag
from sfi_cuda.ops._arguments import refuse_gradients, shape_of, value_width, values_of
from sfi_cuda.ops._types import Packed, Sketch

__all__ = ["append_tokens", "pack_tokens", "sketch_tokens"]


def pack_tokens(
    k_cache: Tensor,
    v_cache: Tensor | int,
    block_table: Tensor,
    seq_lens: Tensor,
    indices: Tensor,
    *,
    rows: Tensor | None = None,
    out: Packed | None = None,
    scales: Tensor | None = None,
    packed_scales: Tensor | None = None,
) -> Packed:
    """Copies the tokens that `indices` names. With `rows`, the other rows of `out` stay.

    For an fp8 cache, it copies the tokens' `scales` to `packed_scales`.
    """
    refuse_gradients(k_cache=k_cache, v_cache=v_cache)
    if out is None:
        batch, kv_heads, n = shape_of("indices", indices, 3)
        shape = (batch, kv_heads, n, shape_of("k_cache", k_cache, 4)[3])
        k = k_cache.new_empty(shape).transpose(1, 2)
        v = values_of(v_cache)
        if v is not None:
            v = k_cache.new_empty(*shape[:3], value_width(v)).transpose(1, 2)
        out = Packed(k, v, k_cache.new_zeros((batch, kv_heads), dtype=torch.int32))
    cache = (k_cache, values_of(v_cache), block_table, seq_lens)
    kernels.pack_tokens(*cache, indices, rows, *out, fault_flag(k_cache), scales, packed_scales)
    return out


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
    """Writes each row's last tokens into the cache. `seq_lens` already counts them.

    Only the last `counts[b]` entries of row b are tokens; the rest is left padding. `key_norms`
    receives the norms that the Selector needs, and `scales` those of an fp8 cache.
    """
    refuse_gradients(k=k, v=v)
    cache = (k_cache, values_of(v_cache), block_table, seq_lens)
    kernels.append_tokens(k, v, *cache, counts, key_norms, fault_flag(k), scales)


def sketch_tokens(
    k_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    sketch: Sketch,
    *,
    last: int | None = None,
    recent: int = 0,
    scales: Tensor | None = None,
) -> None:
    """Builds the records of the groups that hold each row's `last` tokens, or of all groups.

    An incomplete group of at most `recent` tokens is left out: the recent window covers it.
    """
    refuse_gradients(k_cache=k_cache)
    sizes = (2**30 if last is None else last, recent)
    kernels.sketch_tokens(
        k_cache, block_table, seq_lens, *sketch, *sizes, fault_flag(k_cache), scales
    )
