"""A layer that holds attention beside a linear or Mamba state. Only the attention is paged."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import LinearAttentionLayer

from sfi_cuda.integrations.transformers.cache.paged import CacheState, PagedLayer

DYNAMIC = cache_utils.LinearAttentionAndFullAttentionLayer
STATIC = cache_utils.LinearAttentionAndStaticFullAttentionLayer

# A linear layer gains the last two once it records its past.
_LINEAR = {*vars(LinearAttentionLayer()), "recurrent_states_to_keep", "recurrent_states_history"}


def _linear_state(layer: Any) -> dict[str, Any]:
    held = {name: x for name, x in vars(layer).items() if name in _LINEAR}
    return {name: copy.copy(x) if isinstance(x, dict) else x for name, x in held.items()}


class PagedHybridLayer(PagedLayer, LinearAttentionLayer):
    """Pickles hold this class's path, so it must stay importable from here."""

    def __init__(self, state: CacheState, number: int, stock: Any) -> None:
        super().__init__(state, number)
        self.__dict__.update(_linear_state(stock))

    @property
    def is_compileable(self) -> bool:
        return self.max_cache_len > 0

    @is_compileable.setter
    def is_compileable(self, _: bool) -> None:
        """The linear layer's own is a property that cannot be set."""

    @property
    def is_croppable(self) -> bool:  # type: ignore[override]
        own: Any = LinearAttentionLayer.is_croppable
        return bool(own.__get__(self) if isinstance(own, property) else own)

    def lazy_initialization(self, *tokens: Any, **states: Any) -> None:
        if states:
            LinearAttentionLayer.lazy_initialization(self, **states)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        super().reset()

    def crop(self, tokens: int) -> None:
        LinearAttentionLayer.crop(self, tokens)
        super().crop(tokens)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        super().reorder_cache(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(self._rows()[torch.as_tensor(indices).cpu()].flatten())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(self._rows().repeat_interleave(repeats))

    def _rows(self) -> Tensor:
        states = (*self.conv_states.values(), *self.recurrent_states.values())
        return torch.arange(next(len(x) for x in states if x is not None), device="cpu")

    def __copy__(self) -> Any:
        stock = STATIC(max_cache_len=self.max_cache_len) if self.is_compileable else DYNAMIC()
        vars(stock).update(vars(self.as_stock()) | _linear_state(self))
        return stock
