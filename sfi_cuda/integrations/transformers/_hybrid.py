"""A layer that holds attention beside a linear or Mamba state. Only the attention is paged."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import LinearAttentionLayer

from sfi_cuda.integrations.transformers._layer import PagedLayer, Shared

DYNAMIC = cache_utils.LinearAttentionAndFullAttentionLayer
STATIC = cache_utils.LinearAttentionAndStaticFullAttentionLayer

# A linear layer gains the last two once it records its past.
_LINEAR = {*vars(LinearAttentionLayer()), "recurrent_states_to_keep", "recurrent_states_history"}


def _linear_state(layer: Any) -> dict[str, Any]:
    held = {name: x for name, x in vars(layer).items() if name in _LINEAR}
    return {name: copy.copy(x) if isinstance(x, dict) else x for name, x in held.items()}


class PagedHybridLayer(PagedLayer, LinearAttentionLayer):
    """Pickles hold this class's path, so it must stay importable from here."""

    def __init__(self, shared: Shared, number: int, stock: Any) -> None:
        super().__init__(shared, number)
        self.__dict__.update(_linear_state(stock))

    @property
    def is_croppable(self) -> bool:  # type: ignore[override]
        own: Any = LinearAttentionLayer.is_croppable
        return bool(own.__get__(self) if isinstance(own, property) else own)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | _linear_state(self)

    def lazy_initialization(self, *tokens: Any, **states: Any) -> None:
        if states:
            LinearAttentionLayer.lazy_initialization(self, **states)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        super().reset()

    def crop(self, tokens: int) -> None:
        LinearAttentionLayer.crop(self, tokens)
        super().crop(tokens)

    def batch_select_indices(self, indices: Tensor) -> None:
        edit = self._next_edit()
        batch = self.owner.batch if edit is None else edit.batch_before
        super().batch_select_indices(indices)
        rows = torch.arange(batch, device="cpu")[torch.as_tensor(indices).cpu()].flatten()
        LinearAttentionLayer.reorder_cache(self, rows)

    def _empty_stock(self) -> Any:
        stock = STATIC(max_cache_len=self.owner.capacity) if self.owner.capacity else DYNAMIC()
        vars(stock).update(_linear_state(self))
        return stock
