"""Replaces the full-attention layers of a transformers cache by paged ones."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache

from sfi_cuda._local.cache import LocalCache
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers.cache.paged import PagedLayer, Shared, require_level_hybrid
from sfi_cuda.integrations.transformers.cache.unpaged import CountsEdits, counting_edits
from sfi_cuda.integrations.transformers.models import hybrid as _hybrid

_HYBRID = (_hybrid.DYNAMIC, _hybrid.STATIC, _hybrid.PagedHybridLayer)
_FULL = (cache_utils.DynamicLayer, cache_utils.StaticLayer, PagedLayer, *_HYBRID)
_SLIDING = (cache_utils.DynamicSlidingWindowLayer, cache_utils.StaticSlidingWindowLayer)


class Adopted(NamedTuple):
    shared: Shared
    host_layers: list[Any]
    """The cache's sliding-window and linear layers, and those that have a linear part."""


def find_adopted(cache: Any) -> Adopted | None:
    """None unless the cache's paged layers are exactly those that one `adopt` gave it."""
    layers: list[Any] = getattr(cache, "layers", [])
    paged = [layer for layer in layers if isinstance(layer, PagedLayer)]
    if not (paged and all(x.is_paged and x.shared is paged[0].shared for x in paged)):
        return None
    shared = paged[0].shared
    if len(paged) != shared.owner.layers.depth:
        return None
    if not all(x.unpaged is None or x.return_to_pages() for x in paged):
        return None
    shared.require_level(paged, [layer for layer in layers if isinstance(layer, CountsEdits)])
    return Adopted(shared, host_layers_of(layers))


def host_layers_of(layers: list[Any]) -> list[Any]:
    return [layer for layer in layers if type(layer) is not PagedLayer]


def layers_of(cache: Any, model_config: Any) -> tuple[list[Any], list[int]]:
    """All the cache's layers, and the numbers of those that attend to every token."""
    kind = type(cache).__name__
    if not isinstance(cache, Cache) or not hasattr(cache, "layers"):
        raise ValueError(f"sfi_cuda cannot use a {kind}: pass a DynamicCache or a StaticCache")
    if getattr(cache, "offloading", False):
        raise ValueError("sfi_cuda cannot use an offloaded cache")
    require_level_hybrid(cache.layers)
    usual = DynamicCache(config=model_config).layers
    # A cache that was made without a config keeps every token, in sliding-window layers too.
    plain = (cache_utils.DynamicLayer() if type(x) in _SLIDING else x for x in usual)
    layers, numbers = list(cache.layers) or list(plain), []
    context = getattr(model_config, "max_position_embeddings", None) or 0
    for number, layer in enumerate(layers):
        own = type(layer).__bases__[1] if isinstance(layer, CountsEdits) else type(layer)
        window = getattr(usual[number] if number < len(usual) else layer, "sliding_window", None)
        # Some models declare a window that is wider than their whole context.
        if own in _FULL + _SLIDING and (0 < context <= window if window else own in _FULL):
            numbers.append(number)
        elif isinstance(layer, CacheLayerMixin) and not (
            own in _FULL or isinstance(counting_edits(layer), CountsEdits)
        ):
            if re.search("Compressed|Indexed|[CH][SC]A", own.__name__):
                raise ValueError("it has a sparse attention of its own")
            raise ValueError(f"sfi_cuda cannot use a {kind} with a {own.__name__}")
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
        owner.transcript = owner.transcript._replace(media=None)
    stock = [getattr(layers[number], "unpaged", layers[number]) for number in numbers if width]
    given = [x for layer in stock if layer is not None for x in (layer.keys, layer.values)]
    for layer in (layers[number] for number in numbers if not width):
        if not isinstance(layer, PagedLayer):
            # An empty static layer may have all its memory already, which ours would double.
            vars(layer).update(keys=None, values=None, is_initialized=False)
    shared = dress(layers, numbers, owner)
    shared.watch(given)
    return shared


def dress(layers: list[Any], numbers: list[int], owner: LocalCache) -> Shared:
    """Makes the layers at `numbers` stand for the owner's."""
    shared = Shared(owner)
    for number, layer in enumerate(layers):
        if number not in numbers:
            layers[number] = counting_edits(layer)
        elif type(layer) in _HYBRID:
            layers[number] = _hybrid.PagedHybridLayer(shared, number, layer)
        else:
            layers[number] = PagedLayer(shared, number)
    return shared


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
