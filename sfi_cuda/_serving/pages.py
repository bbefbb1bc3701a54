"""How a page of an engine's cache is divided.

The scales, the key norms and the sketch lie inside the page. So the engine counts their memory, and
they go wherever it shares or copies the page.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sfi_cuda._core.layout import PAGE_SIZE, HeadShape, Item, page_items
from sfi_cuda.config import Config


def bytes_per_token(config: Config, heads: HeadShape) -> int:
    """For each KV head, rounded up so that every page stays aligned."""
    size = sum(item.nbytes for item in _one_head(config, heads).values())
    return -(-size // (4 * PAGE_SIZE)) * 4


def page_buffers(memory: Tensor, config: Config, heads: HeadShape) -> dict[str, Tensor]:
    """Views of `memory`, in which each page and head has its bytes side by side."""
    raw, buffers = memory.view(len(memory), heads.kv_heads, -1).view(torch.uint8), {}
    for name, item in _one_head(config, heads).items():
        part, raw = raw[..., : item.nbytes].view(item.dtype), raw[..., item.nbytes :]
        if len(item.shape) == 3:
            part = part.unflatten(2, (PAGE_SIZE, -1))
        buffers[name] = part if name == "sketch" else part.transpose(1, 2)
    return buffers


def _one_head(config: Config, heads: HeadShape) -> dict[str, Item]:
    return page_items(config, heads._replace(kv_heads=1))
