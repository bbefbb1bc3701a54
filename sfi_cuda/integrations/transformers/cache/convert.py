"""Replaces the full-attention layers of a transformers cache by paged ones."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache

from sfi_cuda._local.cache import LocalCache
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers.cache.paged import CacheState, PagedLayer
from sfi_cuda.integrations.transformers.models import hybrid

_HYBRID = (hybrid.DYNAMIC, hybrid.STATIC, hybrid.PagedHybridLayer)
_FULL = (cache_utils.DynamicLayer, cache_utils.StaticLayer, PagedLayer, *_HYBRID)
_SLIDING = (cache_utils.DynamicSlidingWindowLayer, cache_utils.StaticSlidingWindowLayer)
_SLIDING_HYBRID = (
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.LinearAttentionAndStaticSlidingWindowAttentionLayer,
)


def layers_of(cache: Any, model_config: Any) -> tuple[list[Any], list[int]]:
    """All the cache's layers, and the numbers of those that attend to every token."""
    name = type(cache).__name__
    if not isinstance(cache, Cache) or not hasattr(cache, "layers"):
        raise ValueError(f"sfi_cuda cannot use a {name}: pass a DynamicCache or a StaticCache")
    if getattr(cache, "offloading", False):
        raise ValueError("sfi_cuda cannot use an offloaded cache")
    usual = DynamicCache(config=model_config).layers
    # A cache that was made without a config keeps every token, in sliding-window layers too.
    plain = (cache_utils.DynamicLayer() if type(x) in _SLIDING else x for x in usual)
    layers, numbers = list(cache.layers) or list(plain), []
    context = getattr(model_config, "max_position_embeddings", None) or 0
    for number, layer in enumerate(layers):
        kind = type(layer)
        window = getattr(usual[number] if number < len(usual) else layer, "sliding_window", None)
        # Some models declare a window that is wider than their whole context.
        if kind in _FULL + _SLIDING and (0 < context <= window if window else kind in _FULL):
            numbers.append(number)
        elif isinstance(layer, CacheLayerMixin) and kind not in _FULL + _SLIDING + _SLIDING_HYBRID:
            if re.search("Compressed|Indexed|[CH][SC]A", kind.__name__):
                raise ValueError("it has a sparse attention of its own")
            raise ValueError(f"sfi_cuda cannot use a {name} with a {kind.__name__}")
    if not numbers:
        raise ValueError("it has no full-attention layer: all are sliding-window or linear")
    return layers, numbers


def convert(layers: list[Any], numbers: list[int], mask: Tensor, is_latent: bool) -> CacheState:
    """Replaces the layers at `numbers` by paged ones with the same tokens, which `mask` covers."""
    (batch, width), first = mask.shape, layers[numbers[0]]
    capacity = first.max_cache_len if first.is_compileable else 0
    # The first patched step gives it the patch's settings.
    kv = LocalCache(Config(budget=None), batch, mask.device, capacity, len(numbers))
    if width:
        kv.begin(step := kv.plan_prefill(mask))
        for number in numbers:
            k, v = _contents(layers[number], number, batch, width)
            if is_latent and k.shape[1] == 1:
                step.store(number, torch.cat([k, v], 3), None, k.shape[3])
            else:
                step.store(number, k, v, None)
        kv.commit()
        kv.transcript = kv.transcript._replace(media=None)
    elif any(int(layers[number].get_seq_length()) for number in numbers):
        raise ValueError(f"layer {numbers[0]} of the cache is empty, but others are not")
    stock = [getattr(layers[number], "unpaged", layers[number]) for number in numbers if width]
    given = [x for layer in stock if layer is not None for x in (layer.keys, layer.values)]
    for layer in (layers[number] for number in numbers if not width):
        if not isinstance(layer, PagedLayer):
            # An empty static layer may have all its memory already, which ours would double.
            vars(layer).update(keys=None, values=None, is_initialized=False)
    state = wrap_layers(layers, numbers, kv)
    state.watch(given)
    return state


def wrap_layers(layers: list[Any], numbers: list[int], kv: LocalCache) -> CacheState:
    """Replaces the layers at `numbers` by paged ones that stand for the layers of `kv`."""
    state = CacheState(kv)
    for number in numbers:
        if type(layers[number]) in _HYBRID:
            layers[number] = hybrid.PagedHybridLayer(state, number, layers[number])
        else:
            layers[number] = PagedLayer(state, number)
    return state


def keep_identities(cache: Any, former_layers: list[Any]) -> None:
    """Each layer that has been replaced becomes its successor, since a user may hold it."""
    for number, old in enumerate(former_layers):
        if (new := cache.layers[number]) is not old:
            old.__class__, old.__dict__ = type(new), vars(new)
            cache.layers[number] = old


def _contents(layer: Any, number: int, batch: int, width: int) -> tuple[Tensor, Tensor]:
    if isinstance(layer, PagedLayer):
        layer = layer.as_stock() if layer.unpaged is None else layer.unpaged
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
