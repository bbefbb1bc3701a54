"""How a page of an engine's cache is divided.

The key norms and the sketch lie inside the page. So the engine counts their memory, and they go
wherever it shares or copies the page.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sfi_cuda._core.layout import PAGE_SIZE, HeadShape, Item, page_items
from sfi_cuda.config import Config


def bytes_per_token(config: Config, dim: int, dtype: torch.dtype) -> int:
    """For each KV head, rounded up so that every page stays aligned."""
    size = sum(item.nbytes for item in _one_head(config, dim, dtype).values())
    return -(-size // (4 * PAGE_SIZE)) * 4


def page_buffers(memory: Tensor, config: Config, dim: int) -> dict[str, Tensor]:
    """Views of `memory`: [pages, kv_heads, PAGE_SIZE, ...], contiguous in the last two."""
    raw, buffers = memory.view(*memory.shape[:2], -1).view(torch.uint8), {}
    for name, item in _one_head(config, dim, memory.dtype).items():
        part, raw = raw[..., : item.nbytes].view(item.dtype), raw[..., item.nbytes :]
        if name.endswith("_cache"):
            part = part.unflatten(2, (PAGE_SIZE, dim))
        buffers[name] = part if name == "sketch" else part.transpose(1, 2)
    return buffers


def _one_head(config: Config, dim: int, dtype: torch.dtype) -> dict[str, Item]:
    return page_items(config, HeadShape(1, dim, dtype))
