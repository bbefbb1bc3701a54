"""Intercepts the five methods that edit a cache, so that each is one transaction on the pages."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

from transformers.cache_utils import Cache, LinearAttentionLayer

from sfi_cuda._local.cache import LocalCache
from sfi_cuda.integrations.transformers.cache import paged
from sfi_cuda.integrations.transformers.cache.unpaged import Snapshot


class PagedCache(Cache):
    """Takes the place of `Cache`'s loops over the layers, which still serve unpaged caches."""

    stock_class: type

    def edit(self, method: str, argument: Any) -> None:
        """A crop by a negative number removes so many tokens, and a positive one is the length."""
        if (state := paged.find_state(self)) is None:
            return getattr(super(), method)(argument)  # type: ignore[no-any-return]
        (kv := state.kv).require_whole()
        if method != "crop":
            rows = paged.rows_of(method, argument, kv.batch)
            kv.take_rows(rows, partial(self._edit_unpaged, kv, "reorder_cache", rows))
        elif count := int(argument):
            width = count if count > 0 else max(kv.width + count, 0)
            kv.crop(width, partial(self._edit_unpaged, kv, method, count))
        else:  # `generate` passes 0 in every step, which must not read a device.
            self._edit_unpaged(kv, method, 0)
        return state.note_unpaged(paged.unpaged_layers(self))

    crop, reorder_cache = paged.forwarding("crop"), paged.forwarding("reorder_cache")
    batch_select_indices = paged.forwarding("batch_select_indices")
    batch_repeat_interleave = paged.forwarding("batch_repeat_interleave")

    def reset(self) -> None:
        """A static cache keeps its pages, so that a compiled step goes on using them."""
        layers = [x for x in self.layers if isinstance(x, paged.PagedLayer)]
        state = layers[0].state if len({x.state for x in layers}) == 1 else None
        if state is None or not state.kv.capacity:
            return super().reset()  # type: ignore[no-any-return]
        state.stale_copies = []
        for layer in layers:
            layer.unpaged, layer.edits = None, ()
        return state.kv.reset(partial(self._edit_unpaged, state.kv, "reset"))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return new_cache, (self.stock_class,), *super().__reduce_ex__(2)[2:]

    def _edit_unpaged(self, kv: LocalCache, method: str, *arguments: object) -> None:
        """It runs before the pages change. If a layer refuses, the cache stays as it was."""
        snapshot = Snapshot(layers := paged.unpaged_layers(self))
        try:
            for layer in layers:
                kind = LinearAttentionLayer if isinstance(layer, paged.PagedLayer) else type(layer)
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
