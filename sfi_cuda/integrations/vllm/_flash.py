"""vLLM's own flash kernel, which on CUDA reads all of a step's prompts from our pages at once."""

from __future__ import annotations

import warnings
from functools import cache
from typing import cast

import torch
from torch import Tensor
from vllm.v1.attention.backends import fa_utils

from sfi_cuda._serving.flash import Flash, Ragged, check_flash
from sfi_cuda._serving.sizes import LayerShape
from sfi_cuda._serving.tokens import Tokens


@cache
def flash_for(layer: LayerShape, has_sinks: bool, device: torch.device) -> Flash | None:
    """None for the layers that it cannot read. Their prompts take torch's kernels, one by one."""
    h = layer.heads
    if h.v_dim or h.v_head_dim or h.dtype.itemsize != 2 or h.dim > 256 or h.dim % 16:
        return None
    if h.is_fp8 and layer.source is not None:  # It has no exact keys of its own chunk.
        return None
    version = fa_utils.get_flash_attn_version(head_size=h.dim, has_sinks=has_sinks)
    if version is None or (has_sinks and version == 2):
        return None

    def flash(tokens: Tokens, k: Tensor, v: Tensor, chunks: Ragged) -> Tensor:
        scale, softcap, sinks, _, _ = tokens.options
        paged = {"seqused_k": chunks.seq_lens, "block_table": chunks.table}
        keys = {"cu_seqlens_k": chunks.starts} if chunks.table is None else paged
        _, lse = fa_utils.flash_attn_varlen_func(
            q=tokens.q,
            k=k,
            v=v,
            out=tokens.out,
            cu_seqlens_q=chunks.starts,
            max_seqlen_q=chunks.largest,
            max_seqlen_k=chunks.longest,
            softmax_scale=scale,
            causal=chunks.is_causal,
            softcap=softcap,
            s_aux=None if sinks is None else sinks.to(tokens.q.dtype),
            fa_version=version,
            return_softmax_lse=True,
            **keys,
        )
        return cast(Tensor, lse)

    try:
        check_flash(flash, layer, has_sinks, device)
    except Exception as error:  # Its three versions each refuse in ways of their own.
        warnings.warn(f"prompts take torch's slower kernel: {error}", stacklevel=1)
        return None
    return flash
