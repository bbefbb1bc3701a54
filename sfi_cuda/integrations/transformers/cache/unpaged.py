"""The layers of a cache that transformers keeps itself: sliding windows and linear states."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer, StaticLayer

Place = tuple[int, str, object]
"""A layer's place in the list, an attribute's name, and its key if the attribute is a dict."""
Attributes = dict[Place, Any]

_PLAIN = (Tensor, int, float, type(None))


def attributes_of(layers: list[Any]) -> Attributes:
    """The tensors and numbers that the layers hold now. The tensors are not copied."""
    attributes: Attributes = {}
    for i, layer in enumerate(layers):
        for name, value in vars(layer).items():
            for key, x in value.items() if type(value) is dict else [(None, value)]:
                if isinstance(x, _PLAIN):
                    attributes[i, name, key] = x
    return attributes


def assign(layers: list[Any], attributes: Attributes) -> None:
    for (i, name, key), x in attributes.items():
        if key is None:
            vars(layers[i])[name] = x
        else:
            vars(layers[i])[name][key] = x


def can_roll_back(layers: list[Any]) -> bool:
    """A step changes linear layers and static windows in place, with no way back."""
    return not any(isinstance(layer, LinearAttentionLayer | StaticLayer) for layer in layers)


class Snapshot:
    """Restores layers that replace their tensors, as sliding windows do, by their attributes."""

    def __init__(self, layers: list[Any]) -> None:
        self._layers, self._attributes = layers, attributes_of(layers)
        for (i, name, key), x in self._attributes.items():
            # A crop by a tensor makes the length one too, which `update` then changes in place.
            if name == "cumulative_length" and isinstance(x, Tensor) and can_roll_back([layers[i]]):
                self._attributes[i, name, key] = x.clone()

    def restore(self) -> None:
        assign(self._layers, self._attributes)
