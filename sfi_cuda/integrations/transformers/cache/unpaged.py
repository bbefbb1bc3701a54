"""The layers of a cache that transformers keeps itself: sliding windows and linear states."""

from __future__ import annotations

import copy
from abc import ABC
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import cache_utils

Place = tuple[int, str, object]
"""A layer's place in the list, an attribute's name, and its key if the attribute is a dict."""
State = dict[Place, Any]

_IN_PLACE = (cache_utils.LinearAttentionLayer, cache_utils.StaticLayer)
_PLAIN = (Tensor, int, float, type(None))


def state_of(layers: list[Any]) -> State:
    """The tensors and numbers that the layers hold now. The tensors are not copied."""
    state: State = {}
    for i, layer in enumerate(layers):
        for name, value in vars(layer).items():
            for key, x in value.items() if type(value) is dict else [(None, value)]:
                if isinstance(x, _PLAIN):
                    state[i, name, key] = x
    return state


def assign(layers: list[Any], state: State) -> None:
    for (i, name, key), x in state.items():
        if key is None:
            vars(layers[i])[name] = x
        else:
            vars(layers[i])[name][key] = x


def can_roll_back(layers: list[Any]) -> bool:
    """Linear layers and static windows change in place, with no way back."""
    return not any(isinstance(layer, _IN_PLACE) for layer in layers)


class Snapshot:
    """A cache's list of layers and its sliding windows, as they are before a pass."""

    def __init__(self, cache: Any, host_layers: list[Any]) -> None:
        self._cache, self._layers = cache, list(cache.layers)
        # A sliding window replaces its tensors, so its attributes are enough to restore it.
        self._windows = [x for x in host_layers if not isinstance(x, _IN_PLACE)]
        self._state = state_of(self._windows)
        for place, x in self._state.items():
            # A crop by a tensor makes the length one too, which `update` then changes in place.
            if place[1] == "cumulative_length" and isinstance(x, Tensor):
                self._state[place] = x.clone()

    def restore(self) -> None:
        assign(self._windows, self._state)
        self._cache.layers[:] = self._layers

    def keep_identities(self) -> None:
        """Each layer that has been replaced becomes its successor, since a user may hold it."""
        layers = self._cache.layers
        for number, old in enumerate(self._layers):
            if (new := layers[number]) is not old:
                old.__class__, old.__dict__ = type(new), vars(new)
                layers[number] = old


class CountsEdits(ABC):  # noqa: B024  As the stock layers are, so that they can become one.
    """transformers edits a cache layer by layer. A step checks that no layer was left behind."""

    edit_count = 0
    _layer_type = None  # or transformers would register the subclass for all its caches

    def crop(self, tokens: int) -> None:
        length = int(self.get_seq_length()) if tokens > 0 else 0  # type: ignore[attr-defined]
        self._edit("crop", tokens, counts=bool(tokens < 0 or tokens < length))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._edit("reorder_cache", beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._edit("batch_select_indices", indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._edit("batch_repeat_interleave", repeats)

    def reset(self) -> None:
        super().reset()  # type: ignore[misc]
        self.edit_count = -1

    def _edit(self, name: str, argument: object, counts: bool = True) -> None:
        edit: Callable[[object], None] = getattr(super(), name)
        before = state_of([self]) | {(0, "edit_count", None): self.edit_count}
        try:
            edit(argument)
            self.edit_count += counts
        except BaseException:
            assign([self], before)
            raise


# Pickles hold the paths of these classes, so they must stay importable from here.
class PlainLayer(CountsEdits, cache_utils.DynamicLayer): ...


class WindowLayer(CountsEdits, cache_utils.DynamicSlidingWindowLayer): ...


class StaticWindowLayer(CountsEdits, cache_utils.StaticSlidingWindowLayer): ...


class LinearLayer(CountsEdits, cache_utils.LinearAttentionLayer): ...


class LinearWindowLayer(CountsEdits, cache_utils.LinearAttentionAndSlidingWindowAttentionLayer): ...


class StaticLinearWindowLayer(
    CountsEdits, cache_utils.LinearAttentionAndStaticSlidingWindowAttentionLayer
): ...


_COUNTING = {kind.__bases__[1]: kind for kind in CountsEdits.__subclasses__()}


def counting_edits(layer: Any) -> Any:
    """A layer that counts its edits from 0, over the same tensors."""
    if type(layer) in _COUNTING:
        stock, layer = layer, object.__new__(_COUNTING[type(layer)])
        layer.__dict__ = vars(stock)
    elif isinstance(layer, CountsEdits) and layer.edit_count:
        layer = copy.copy(layer)  # If the pass fails, the cache goes on with the old counts.
    if isinstance(layer, CountsEdits):
        layer.edit_count = 0
    return layer
