"""vLLM's own flash kernel, which on CUDA reads all of a step's prompts from our pages at once."""

from __future__ import annotations

import warnings
from functools import cache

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
    if h.is_fp8 or h.v_dim or h.v_head_dim or h.dtype.itemsize != 2 or h.dim > 256 or h.dim % 16:
        return None
    version = fa_utils.get_flash_attn_version(head_size=h.dim, has_sinks=has_sinks)
    if version is None or (has_sinks and version == 2):
        return None

    def flash(tokens: Tokens, k_cache: Tensor, v_cache: Tensor, chunks: Ragged) -> None:
        scale, softcap, sinks, _ = tokens.options
        fa_utils.flash_attn_varlen_func(
            q=tokens.q,
            k=k_cache,
            v=v_cache,
            out=tokens.out,
            cu_seqlens_q=chunks.starts,
            max_seqlen_q=chunks.largest,
            seqused_k=chunks.seq_lens,
            max_seqlen_k=chunks.longest,
            block_table=chunks.table,
            softmax_scale=scale,
            causal=True,
            softcap=softcap,
            s_aux=None if sinks is None else sinks.to(tokens.q.dtype),
            fa_version=version,
        )

    try:
        check_flash(flash, layer, has_sinks, device)
    except Exception as error:  # Its three versions each refuse in ways of their own.
        warnings.warn(f"prompts take torch's slower kernel: {error}", stacklevel=1)
        return None
    return flash
