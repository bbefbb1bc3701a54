"""The shapes of a layer's buffers, as `sfi_layer_layout` gives them, for pages and for slots."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sfi_cuda._native import extension
from sfi_cuda.config import Config
from sfi_cuda.ops import SKETCH_TOKENS
from sfi_cuda.ops._layer import layout_settings

PAGE_SIZE = SKETCH_TOKENS  # One table then serves both the cache and its sketch.

_OF_PAGES = ("k_cache", "v_cache", "scales", "key_norms", "sketch")


class HeadShape(NamedTuple):
    """As the model has it. The buffers' channels are `padded`."""

    kv_heads: int
    dim: int
    dtype: torch.dtype
    v_dim: int | None = None
    """For MLA, whose values are the first channels of its keys."""
    v_head_dim: int | None = None
    """For separate values that are not as wide as the keys."""
    is_fp8: bool = False

    @property
    def out_dim(self) -> int:
        return self.v_dim or self.v_head_dim or self.dim


class Item(NamedTuple):
    """One page's or one slot's part of a buffer."""

    dtype: torch.dtype
    shape: list[int]
    strides: list[int]
    size: int
    """In elements."""

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def view(self, items: Tensor) -> Tensor:
        """Gives [count, size] the shape that the kernels expect."""
        return items.as_strided((len(items), *self.shape), (items.stride(0), *self.strides))


def page_items(config: Config, shape: HeadShape) -> dict[str, Item]:
    """By their names in `ops.Layer`."""
    return {name: item for name, item in _items(config, shape).items() if name in _OF_PAGES}


def slot_items(config: Config, shape: HeadShape) -> dict[str, Item]:
    """By their names in `ops.Layer`. Dense mode has only fp8's exact keys."""
    return {name: item for name, item in _items(config, shape).items() if name not in _OF_PAGES}


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def padded(dim: int) -> int:
    """The kernels take multiples of 16 channels. Zeros fill a head up, and change no product."""
    return -(-dim // 16) * 16


def _items(c: Config, shape: HeadShape) -> dict[str, Item]:
    kind = (str(shape.dtype).removeprefix("torch."), shape.is_fp8, shape.kv_heads)
    heads = (*kind, padded(shape.dim), padded(shape.v_head_dim or 0), bool(shape.v_dim))
    layout = extension.layer_layout(*layout_settings(c), *heads, PAGE_SIZE, 1, 1)
    return {
        name: Item(getattr(torch, dtype), sizes[1:], strides[1:], strides[0])
        for name, (dtype, sizes, strides) in layout.items()
    }
