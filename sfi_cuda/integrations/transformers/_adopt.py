"""Replaces the full-attention layers of a transformers cache. The others stay as they are."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache

from sfi_cuda._controller import Controller
from sfi_cuda._prefill import Prefill
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers._layer import PagedLayer

_FULL = (cache_utils.DynamicLayer, cache_utils.StaticLayer, PagedLayer)
_SLIDING = (cache_utils.DynamicSlidingWindowLayer, cache_utils.StaticSlidingWindowLayer)


def context_of(model_config: Any) -> int:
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
        wide = type(layer) in _SLIDING and 0 < context_of(model_config) <= window
        if type(layer) in _FULL or wide:
            numbers.append(number)
        elif isinstance(layer, CacheLayerMixin) and type(layer) not in _SLIDING:
            raise ValueError(f"sfi_cuda cannot use a {kind} with a {type(layer).__name__}")
    if not numbers:
        raise ValueError("it has no full-attention layer: all are sliding-window or linear")
    return layers, numbers


def can_roll_back(cache: Any) -> bool:
    """Linear layers and static windows change in place, with no way back."""
    return not any(
        isinstance(layer, (cache_utils.LinearAttentionLayer, _SLIDING[1])) for layer in cache.layers
    )


def adopt(
    layers: dict[int, Any], config: Config, mask: Tensor, context: int, latent: bool
) -> list[PagedLayer]:
    """The same layers if they are paged, or new ones with their contents, which `mask` covers."""
    batch, width = mask.shape
    first = next(iter(layers.values()))
    paged = all(isinstance(layer, PagedLayer) for layer in layers.values())
    if paged and (width or first.controller.batch == batch):
        return list(layers.values())

    capacity = first.max_cache_len if first.is_compileable else 0
    controller = Controller(Config(budget=None), batch, mask.device, context, capacity, len(layers))
    if width:
        step = Prefill(controller, controller.current(), mask)
        for number, layer in layers.items():
            k, v = layer.keys, layer.values
            if (
                k is None
                or (len(k), int(layer.get_seq_length())) != (batch, width)
                or k.shape[2] < width
            ):
                raise ValueError(
                    f"layer {number} of the cache is not {batch} rows of {width} tokens"
                )
            k, v = (x[:, :, :width].transpose(1, 2) for x in (k, v))
            if latent and k.shape[2] == 1:
                step.store(number, torch.cat([k, v], 3), None, k.shape[3])
            else:
                step.store(number, k, v, None)
        step.commit()
    controller.configure(config)
    return [PagedLayer(controller, number, layer is first) for number, layer in layers.items()]
