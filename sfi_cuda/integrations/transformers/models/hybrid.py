"""A layer that holds attention beside a linear or Mamba state. Only the attention is paged."""

from __future__ import annotations

import copy
from typing import Any

from transformers import cache_utils
from transformers.cache_utils import LinearAttentionLayer

from sfi_cuda.integrations.transformers.cache.paged import CacheState, PagedLayer, rows_of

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
    def is_croppable(self) -> bool:  # type: ignore[override]
        own: Any = LinearAttentionLayer.is_croppable
        return bool(own.__get__(self) if isinstance(own, property) else own)

    def lazy_initialization(self, *tokens: Any, **states: Any) -> None:
        if states:
            LinearAttentionLayer.lazy_initialization(self, **states)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        super().reset()

    def edit(self, method: str, argument: Any) -> None:
        if method == "crop":
            LinearAttentionLayer.crop(self, argument)
        elif self.get_seq_length():
            LinearAttentionLayer.reorder_cache(self, rows_of(method, argument, len(self.keys)))
        super().edit(method, argument)

    def __copy__(self) -> Any:
        stock = STATIC(max_cache_len=self.max_cache_len) if self.is_compileable else DYNAMIC()
        vars(stock).update(vars(self.as_stock()) | _linear_state(self))
        return stock
