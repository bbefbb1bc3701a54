"""An engine's flash kernel for prompts, and the check that it reads our pages rightly."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_cuda._core.dense import causal_attention
from sfi_cuda._core.layer import AttentionOptions, Layer
from sfi_cuda._core.layout import PAGE_SIZE
from sfi_cuda._native.device import ints
from sfi_cuda._serving.pages import bytes_per_token, page_buffers
from sfi_cuda._serving.sizes import LayerShape
from sfi_cuda._serving.tokens import Tokens
from sfi_cuda.config import Config


class Ragged(NamedTuple):
    """All chunks of a step."""

    table: Tensor
    starts: Tensor
    """[chunks + 1] int32, among their own tokens."""
    seq_lens: Tensor
    largest: int
    longest: int


Flash = Callable[[Tokens, Tensor, Tensor, Ragged], None]
"""Causal attention of `q` to K's and V's pages, into `out`."""


def check_flash(flash: Flash, shape: LayerShape, has_sinks: bool, device: torch.device) -> None:
    """Our pages have strides that the engine's own never have."""
    heads, random = shape.heads, torch.Generator().manual_seed(0)
    size, length = 40, 300

    def noise(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=random, device="cpu").to(device, heads.dtype)

    page = heads.kv_heads * PAGE_SIZE * bytes_per_token(Config(), heads)
    memory = torch.zeros(3, page, dtype=torch.uint8, device=device)
    buffers = page_buffers(memory, Config(), heads)
    k_cache, v_cache = (buffers[x].copy_(noise(*buffers[x].shape)) for x in ("k_cache", "v_cache"))
    q, table = noise(size, shape.q_heads, heads.dim), ints([[2, 0, 1]], memory)
    sinks = noise(shape.q_heads).float() + 5 if has_sinks else None
    options = AttentionOptions(2 * heads.dim**-0.5, 5.0 * shape.has_softcap, sinks)

    out = torch.full_like(q, torch.nan)
    chunks = Ragged(table, ints([0, size], memory), ints([length], memory), size, length)
    flash(Tokens(q, None, None, out, options), k_cache, v_cache, chunks)

    k, v = Layer(0, heads, buffers).read(table[0], length)
    own, earlier = (x[:, :, -size:] for x in (k, v)), [(k[:, :, :-size], v[:, :, :-size])]
    seen, rows = list(range(1, size + 1)), q[None].transpose(1, 2)
    expected = causal_attention(rows, next(own), next(own), seen, options, earlier)[0].float()
    if not (out.transpose(0, 1) - expected).norm() < 0.03 * expected.norm():
        raise RuntimeError(f"the engine's flash kernel gives a wrong result on pages of {heads}")
