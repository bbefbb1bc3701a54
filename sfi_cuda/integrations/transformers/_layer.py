"""The controller, dressed as the layers of a transformers cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, StaticLayer

from sfi_cuda._controller import Controller


class PagedLayer(CacheLayerMixin):
    """Lengths count padding, as transformers expects. The leader acts for all on shared state."""

    is_sliding = False
    is_croppable = True
    is_initialized = True
    supports_early_init = False

    def __init__(self, controller: Controller, number: int, leader: bool) -> None:
        self.controller, self.number, self._leader = controller, number, leader
        self.is_compileable = controller.capacity > 0
        self.max_cache_len = controller.capacity or -1
        self.arrivals: list[tuple[int, Tensor, Tensor]] | None = None
        """During a patched pass, where `update` leaves its tokens for the attention function."""

    @property
    def keys(self) -> Tensor | None:
        """A copy."""
        return self._contents()[0]

    @keys.setter
    def keys(self, keys: Tensor) -> None:
        self._become_stock()
        self.keys = keys

    @property
    def values(self) -> Tensor | None:
        return self._contents()[1]

    @values.setter
    def values(self, values: Tensor) -> None:
        self._become_stock()
        self.values = values

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The controller allocates on first use."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self.arrivals is not None:
            self.arrivals.append((self.number, key_states, value_states))
            return key_states, value_states
        # A model that is not patched needs the whole history.
        self._become_stock()
        return self.update(key_states, value_states, *args, **kwargs)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.controller.capacity or self.controller.width + query_length, 0

    def get_seq_length(self) -> int | Tensor:
        return self.controller.position if self.controller.capacity else self.controller.width

    def get_max_length(self) -> int:
        return self.max_cache_len

    def reset(self) -> None:
        if not self.controller.capacity:
            self._become_stock(keep=False)
        elif self._leader:  # a compiled step goes on using the same tensors
            self.controller.crop(0)
            self.controller.broken = False

    def crop(self, tokens: int) -> None:
        """A negative number removes that many tokens; a positive one is the length to keep."""
        if self._leader:
            tokens = int(tokens)
            self.controller.crop(tokens if tokens > 0 else max(self.controller.width + tokens, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._leader:
            self.controller.take_rows(torch.as_tensor(indices))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.controller.batch).repeat_interleave(repeats))

    def _contents(self) -> tuple[Tensor | None, Tensor | None]:
        c = self.controller
        return c.padded(self.number) if self.number in c.layers else (None, None)

    def _become_stock(self, keep: bool = True) -> None:
        """Changes its class in place, since it does not know the cache that holds it."""
        c = self.controller
        stock = StaticLayer(max_cache_len=c.capacity) if c.capacity else DynamicLayer()
        if keep and c.width:
            stock.update(*c.padded(self.number))
        self.__class__, self.__dict__ = type(stock), vars(stock)
