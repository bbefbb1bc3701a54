"""Replaces the full-attention layers of a transformers cache. The others stay as they are."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache

from sfi_cuda._local.cache import LocalCache
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers import _hybrid
from sfi_cuda.integrations.transformers._layer import PagedLayer, Shared

_HYBRID = (_hybrid.DYNAMIC, _hybrid.STATIC, _hybrid.PagedHybridLayer)
_FULL = (cache_utils.DynamicLayer, cache_utils.StaticLayer, PagedLayer, *_HYBRID)
_SLIDING = (cache_utils.DynamicSlidingWindowLayer, cache_utils.StaticSlidingWindowLayer)
_SLIDING_HYBRID = (
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.LinearAttentionAndStaticSlidingWindowAttentionLayer,
)


class Adopted(NamedTuple):
    shared: Shared
    stock_layers: list[Any]
    """The cache's sliding-window and linear layers, and those that have a linear part."""


def find_adopted(cache: Any) -> Adopted | None:
    """None unless the cache's paged layers are exactly those that one `adopt` gave it."""
    shared, paged, stock_layers = None, [], []
    for layer in getattr(cache, "layers", ()):
        if type(layer) is not PagedLayer:
            stock_layers.append(layer)
            if type(layer) is not _hybrid.PagedHybridLayer:
                continue
        if shared is not None and layer.shared is not shared:
            return None
        shared = layer.shared
        paged.append(layer)
    if shared is None or len(paged) != shared.owner.layers.depth:
        return None
    shared.require_level(paged)
    return Adopted(shared, stock_layers)


def _context_of(model_config: Any) -> int:
    return getattr(model_config, "max_position_embeddings", None) or 0


def layers_of(cache: Any, model_config: Any) -> tuple[list[Any], list[int]]:
    """All the cache's layers, and the numbers of those that hold every token."""
    kind = type(cache).__name__
    if not isinstance(cache, Cache) or not hasattr(cache, "layers"):
        raise ValueError(f"sfi_cuda cannot use a {kind}: pass a DynamicCache or a StaticCache")
    if getattr(cache, "offloading", False):
        raise ValueError("sfi_cuda cannot use an offloaded cache")
    layers = list(cache.layers) or DynamicCache(config=model_config).layers
    numbers = []
    for number, layer in enumerate(layers):
        # Some models declare a window that is wider than their whole context.
        window = getattr(layer, "sliding_window", getattr(model_config, "sliding_window", 0)) or 0
        wide = type(layer) in _SLIDING and 0 < _context_of(model_config) <= window
        if type(layer) in _FULL or wide:
            numbers.append(number)
        elif isinstance(layer, CacheLayerMixin) and type(layer) not in _SLIDING + _SLIDING_HYBRID:
            if re.search("Compressed|Indexed|[CH][SC]A", type(layer).__name__):
                raise ValueError("it has a sparse attention of its own")
            raise ValueError(f"sfi_cuda cannot use a {kind} with a {type(layer).__name__}")
    if not numbers:
        raise ValueError("it has no full-attention layer: all are sliding-window or linear")
    return layers, numbers


def adopt(layers: list[Any], numbers: list[int], mask: Tensor, latent: bool) -> Shared:
    """Replaces the layers at `numbers` by paged ones with the same tokens, which `mask` covers."""
    (batch, width), first = mask.shape, layers[numbers[0]]
    capacity = first.max_cache_len if first.is_compileable else 0
    # The first patched step gives it the patch's settings.
    owner = LocalCache(Config(budget=None), batch, mask.device, capacity, len(numbers))
    if width:
        owner.begin(step := owner.plan_prefill(mask))
        for number in numbers:
            k, v = _contents(layers[number], number, batch, width)
            if latent and k.shape[1] == 1:
                step.store(number, torch.cat([k, v], 3), None, k.shape[3])
            else:
                step.store(number, k, v, None)
        owner.commit()
    shared = Shared(owner)
    for number in numbers:
        if not width and not isinstance(layers[number], PagedLayer):
            # An empty static layer may have all its memory already, which ours would double.
            vars(layers[number]).update(keys=None, values=None, is_initialized=False)
        layers[number] = paged_like(layers[number], shared, number)
    return shared


def paged_like(stock: Any, shared: Shared, number: int) -> PagedLayer:
    if type(stock) in _HYBRID:
        return _hybrid.PagedHybridLayer(shared, number, stock)
    return PagedLayer(shared, number)


def _contents(layer: Any, number: int, batch: int, width: int) -> tuple[Tensor, Tensor]:
    k, v = layer.keys, layer.values
    if int(layer.get_seq_length()) != width or any(
        x is None or x.dim() != 4 or len(x) != batch or x.shape[2] < width for x in (k, v)
    ):
        raise ValueError(f"layer {number} of the cache is not {batch} rows of {width} tokens")
    if not layer.is_compileable and k.shape[2] != v.shape[2]:
        raise ValueError(
            f"layer {number} of the cache has {k.shape[2]} keys and {v.shape[2]} values"
        )
    dtype = torch.promote_types(k.dtype, v.dtype)  # Under autocast they can differ.
    return k[:, :, :width].to(dtype), v[:, :, :width].to(dtype)
