"""The controller, dressed as the layers of a transformers cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer

from sfi_cuda._controller import Controller
from sfi_cuda._steps import Prefill
from sfi_cuda.config import Config


class PagedLayer(CacheLayerMixin):
    """Lengths count padding, as transformers expects. Layer 0 acts for all on the shared state."""

    is_sliding = False
    is_croppable = True
    is_initialized = True
    supports_early_init = False

    def __init__(self, controller: Controller, number: int) -> None:
        self.controller = controller
        self.number = number
        self.arrivals: list[tuple[int, Tensor, Tensor]] | None = None
        """During a patched pass, where `update` leaves its tokens for the attention function."""

    @property
    def keys(self) -> Tensor:
        return self.controller.padded(self.number)[0]

    @property
    def values(self) -> Tensor:
        return self.controller.padded(self.number)[1]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The controller allocates on first use."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self.arrivals is not None:
            self.arrivals.append((self.number, key_states, value_states))
            return key_states, value_states
        # A model that is not patched needs the whole history.
        self.become_plain()
        return self.update(key_states, value_states, *args, **kwargs)

    def become_plain(self) -> None:
        """Turns into a stock layer, in place: it does not know the cache that holds it."""
        plain = DynamicLayer()
        if self.controller.width:
            plain.update(*self.controller.padded(self.number))
        self.__class__, self.__dict__ = DynamicLayer, vars(plain)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.controller.width + query_length, 0

    def get_seq_length(self) -> int:
        return self.controller.width

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.__class__, self.__dict__ = DynamicLayer, vars(DynamicLayer())

    def crop(self, tokens: int) -> None:
        """A negative number removes that many tokens; a positive one is the length to keep."""
        if self.number == 0:
            self.controller.crop(tokens if tokens > 0 else max(self.controller.width + tokens, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.number == 0:
            self.controller.take_rows(indices)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.controller.batch).repeat_interleave(repeats))


def paged_layers(
    cache: Cache, count: int, config: Config, mask: Tensor, context: int
) -> list[PagedLayer]:
    """The cache's own paged layers, or new ones with its contents. `mask` covers those contents."""
    if getattr(cache, "offloading", False):
        raise ValueError("sfi_cuda cannot use an offloaded cache")
    layers = getattr(cache, "layers", None)
    if layers is None or not isinstance(cache, Cache):
        raise ValueError(f"sfi_cuda cannot use a {type(cache).__name__}: pass a DynamicCache")
    for layer in layers:
        if type(layer) not in (DynamicLayer, PagedLayer):
            raise ValueError(
                f"sfi_cuda cannot use a {type(cache).__name__} with a {type(layer).__name__}: "
                "pass a DynamicCache, and leave cache_implementation unset"
            )
    batch, width = mask.shape
    if width and len(layers) != count:
        raise ValueError(f"the cache has {len(layers)} layers, but the model has {count}")
    if width and all(isinstance(layer, PagedLayer) for layer in layers):
        return list(layers)

    controller = Controller(Config(budget=None), batch, mask.device, context)
    if width:
        step = Prefill(controller, mask)
        for number, layer in enumerate(layers):
            k, v = layer.keys, layer.values
            if k is None or (len(k), k.shape[-2]) != (batch, width):
                raise ValueError(
                    f"layer {number} of the cache is not {batch} rows of {width} tokens"
                )
            step.store(number, k.transpose(1, 2), v.transpose(1, 2))
        step.commit()
    controller.config = config
    return [PagedLayer(controller, number) for number in range(count)]
