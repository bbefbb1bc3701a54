"""Intercepts the five methods that edit a cache, so that each is one transaction on the pages."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

from sfi_cuda._local.cache import LocalCache
from sfi_cuda.integrations.transformers.cache.paged import PagedLayer, find_state, unpaged_layers
from sfi_cuda.integrations.transformers.cache.unpaged import Snapshot


class PagedCache(Cache):
    """Takes the place of `Cache`'s loops over the layers, which still serve unpaged caches."""

    stock_class: type

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number removes that many tokens, and a positive one is the length to keep."""
        if (state := find_state(self)) is None:
            return super().crop(tokens_to_remove)  # type: ignore[no-any-return]
        kv, count = state.kv, int(tokens_to_remove)
        edit_unpaged = partial(self._edit_unpaged, kv, "crop", count)
        if not count:  # `generate` passes 0 in every step, which must not read a device.
            return edit_unpaged()
        return kv.crop(count if count > 0 else max(kv.width + count, 0), edit_unpaged)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._take_rows("reorder_cache", beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._take_rows("batch_select_indices", indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._take_rows("batch_repeat_interleave", repeats)

    def reset(self) -> None:
        """A static cache keeps its pages, so that a compiled step goes on using them."""
        paged = [x for x in self.layers if isinstance(x, PagedLayer)]
        state = paged[0].state if len({x.state for x in paged}) == 1 else None
        if state is None or not state.kv.capacity:
            return super().reset()  # type: ignore[no-any-return]
        state.stale_copies = []
        for layer in paged:
            layer.unpaged = None
        return state.kv.reset(partial(self._edit_unpaged, state.kv, "reset"))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return new_cache, (self.stock_class,), vars(self)

    def _take_rows(self, method: str, argument: Any) -> None:
        if (state := find_state(self)) is None:
            return getattr(super(), method)(argument)  # type: ignore[no-any-return]
        rows = torch.arange(state.kv.batch, device="cpu")
        if method == "batch_repeat_interleave":
            rows = rows.repeat_interleave(argument)
        else:
            rows = rows[torch.as_tensor(argument).cpu()].flatten()
        return state.kv.take_rows(
            rows, partial(self._edit_unpaged, state.kv, "reorder_cache", rows)
        )

    def _edit_unpaged(self, kv: LocalCache, method: str, *arguments: object) -> None:
        """It runs before the pages change. If a layer refuses, the cache stays as it was."""
        snapshot = Snapshot(layers := unpaged_layers(self))
        try:
            for layer in layers:
                kind = LinearAttentionLayer if isinstance(layer, PagedLayer) else type(layer)
                getattr(kind, method)(layer, *arguments)
        except Exception:
            snapshot.restore()
            kv.is_whole = method != "reset"
            raise


def install(cache: Any, layers: list[Any]) -> None:
    """The cache also gets a subclass as its class. Unlike an attribute, that follows a copy."""
    cache.__class__, cache.layers[:] = _subclass_of(stock_class(cache)), layers


def stock_class(cache: Any) -> type:
    return cache.stock_class if isinstance(cache, PagedCache) else type(cache)


def new_cache(stock: type) -> Any:
    """Pickles hold this function's path, so it must stay importable from here."""
    return object.__new__(_subclass_of(stock))


@cache
def _subclass_of(stock: type) -> type:
    bases = (PagedCache,) if stock is Cache else (stock, PagedCache)
    return type(stock.__name__, bases, {"stock_class": stock, "__module__": __name__})
