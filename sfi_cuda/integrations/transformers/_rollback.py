"""Undoes a failed step in the layers that transformers keeps itself."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers import cache_utils

_IN_PLACE = (cache_utils.LinearAttentionLayer, cache_utils.StaticSlidingWindowLayer)


class Snapshot:
    """A cache's list of layers and its sliding windows, as they are before a step."""

    def __init__(self, cache: Any, stock_layers: list[Any]) -> None:
        """`stock_layers` are those that the step will not page."""
        self._cache, self._layers = cache, list(cache.layers)
        # A sliding window replaces its tensors, so its attributes are enough to restore it.
        self._windows = [
            (layer, _attributes(layer))
            for layer in stock_layers
            if type(layer) is cache_utils.DynamicSlidingWindowLayer
        ]

    def restore(self) -> None:
        for layer, attributes in self._windows:
            layer.__dict__ = attributes
        self._cache.layers[:] = self._layers


def can_roll_back(cache: Any) -> bool:
    """Linear layers and static windows change in place, with no way back."""
    return not any(isinstance(layer, _IN_PLACE) for layer in cache.layers)


def _attributes(layer: Any) -> dict[str, Any]:
    attributes = dict(vars(layer))
    # A crop by a tensor makes the length one too, which `update` then changes in place.
    if isinstance(layer.cumulative_length, Tensor):
        attributes["cumulative_length"] = layer.cumulative_length.clone()
    return attributes
