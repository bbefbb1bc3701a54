"""Presents a `LocalCache` through transformers' cache-layer interface.

Pickles hold the paths of this module's classes, which must stay importable.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, StaticLayer

from sfi_cuda._local.cache import LocalCache
from sfi_cuda.integrations.transformers.cache.unpaged import attributes_of
from sfi_cuda.integrations.transformers.passes import this_thread


class CacheState:
    """What the paged layers of one cache share."""

    def __init__(self, kv: LocalCache) -> None:
        self.kv = kv
        self.in_prompt = False
        """Whether `generate` has more of its prompt to feed, if only a single token."""
        self.stale_copies: list[tuple[ref[Tensor], int]] = []
        """Tensors that a stock cache would still be using, each with its version."""
        self._unpaged: list[ref[Tensor]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheState, (self.kv,)

    def note_unpaged(self, layers: list[Any]) -> None:
        """Reordering replaces a layer's tensors, so one that still has these was left behind."""
        held = attributes_of(layers).values()
        self._unpaged = [ref(x) for x in held if isinstance(x, Tensor) and x.dim() > 1]

    def follow_edits(self, paged: list[PagedLayer], unpaged: list[Any]) -> None:
        """Makes in the pages the edits that the layers were given one by one."""
        edits, held = paged[0].edits, set(map(id, attributes_of(unpaged).values()))
        lengths = {int(x.get_seq_length()) for x in paged + unpaged if hasattr(x, "is_sliding")}
        is_behind = any(x() is not None and id(x()) in held for x in self._unpaged)
        is_behind &= any(isinstance(x, list) for x in edits)
        if is_behind or len(lengths) > 1 or any(x.edits != edits for x in paged):
            raise ValueError(
                "the cache's layers were cropped or reordered differently, or only some of them "
                "were: change them all alike, through the cache's own methods, or reset the cache"
            )
        for layer in paged:
            layer.edits = ()
        for edit in edits:
            self.kv.crop(edit) if isinstance(edit, int) else self.kv.take_rows(torch.tensor(edit))

    def watch(self, tensors: Iterable[Tensor]) -> None:
        """The pages now hold a copy of these, so an edit to them would be lost."""
        self.stale_copies += [(ref(x), x._version) for x in tensors if not x.is_inference()]

    def require_no_late_edit(self) -> None:
        self.stale_copies = [(x, version) for x, version in self.stale_copies if x() is not None]
        if any((held := x()) is not None and held._version != n for x, n in self.stale_copies):
            self.stale_copies = []
            raise ValueError(
                "keys or values were edited after a step of their cache had begun, and the cache "
                "does not have that edit: take them from the layer again between steps"
            )


def find_state(cache: Any) -> CacheState | None:
    """None unless the pages hold exactly what the cache's full-attention layers do."""
    paged = [x for x in getattr(cache, "layers", ()) if isinstance(x, PagedLayer)]
    state = paged[0].state if paged else None
    if state is None or len(paged) != state.kv.layers.depth:
        return None
    if any(x.state is not state for x in paged):
        return None
    if any(x.edits for x in paged):
        state.follow_edits(paged, unpaged_layers(cache))
    return state if all(x.unpaged is None or x.return_to_pages() for x in paged) else None


def rows_of(method: str, argument: Any, batch: int) -> Tensor:
    """The rows that one of the cache's three methods for rows keeps."""
    rows = torch.arange(batch, device="cpu")
    if method == "batch_repeat_interleave":
        return rows.repeat_interleave(argument)
    return rows[torch.as_tensor(argument).cpu()].flatten()


def states_of(*caches: Any) -> set[CacheState]:
    """Unlike `find_state`, it compares no tensors, and also gives those of edited caches."""
    layers = (layer for cache in caches for layer in getattr(cache, "layers", ()))
    return {x.state for x in layers if isinstance(x, PagedLayer) and x.state is not None}


def unpaged_layers(cache: Any) -> list[Any]:
    """The sliding-window and linear layers, and the paged ones that have a linear part."""
    return [layer for layer in cache.layers if type(layer) is not PagedLayer]


def forwarding(method: str) -> Any:
    """A method of one argument, which hands its name and that argument to `edit`."""
    return lambda self, *args, **kwargs: self.edit(method, *args, *kwargs.values())


class PagedLayer(CacheLayerMixin):
    """Lengths count padding, as transformers expects.

    A layer that is assigned to, or used by a stock model, leaves the pages: it hands everything to
    a stock layer with the same tokens. The next patched pass converts the cache again.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False
    state: CacheState | None = None
    """None once the layer has left the pages."""
    edits: tuple[int | list[int], ...] = ()
    """Those that only its copy has so far: each is a width or a list of rows."""

    def __init__(self, state: CacheState, number: int) -> None:
        self.state, self.number, self.edits = state, number, ()
        self.max_cache_len = state.kv.capacity or -1
        self.unpaged: Any = None
        """That stock layer. Reading `keys` or `values` makes it too."""

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if "shared" in stored:  # its name up to release 0.2
            PagedLayer.__init__(self, stored.pop("shared"), stored["number"])
        self.__dict__.update(stored)

    @property
    def kv(self) -> LocalCache:
        assert self.state is not None
        return self.state.kv

    @property
    def is_compileable(self) -> bool:
        return self.max_cache_len > 0

    @property
    def is_initialized(self) -> bool:
        return self.unpaged is None or bool(self.unpaged.is_initialized)

    @property
    def keys(self) -> Any:
        return self._unpage().keys

    @keys.setter
    def keys(self, keys: Tensor) -> None:
        self._leave_pages().keys = keys

    @property
    def values(self) -> Any:
        return self._unpage().values

    @values.setter
    def values(self, values: Tensor) -> None:
        self._leave_pages().values = values

    def return_to_pages(self) -> bool:
        """Drops the unpaged copy if it is unchanged. Returns whether it was."""
        given, held = (self.unpaged.keys, self.unpaged.values), self.kv.read(self.number)
        if held is not None and self.state is not None:
            for x, own in zip(given, held, strict=True):
                if x.requires_grad > own.requires_grad or not torch.equal(x, own):
                    return False
            self.state.watch(given)
        self.unpaged = None
        return True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The `LocalCache` allocates on first use."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        running = this_thread.running
        if self.unpaged is not None or running is None or running.kv is not self.kv:
            # The model is not patched.
            return self._leave_pages().update(keys, values, *args, **kwargs)
        running.give(self.number, keys, values)  # The attention function stores them.
        return keys, values

    def get_mask_sizes(self, query_length: int) -> Any:
        if self.unpaged is not None:
            return self.unpaged.get_mask_sizes(query_length)
        return self.kv.capacity or self.kv.width + query_length, 0

    def get_seq_length(self) -> Any:
        if self.unpaged is not None:
            return self.unpaged.get_seq_length()
        return self.kv.position if self.kv.capacity else self.kv.width

    def get_max_length(self) -> int:
        return self.max_cache_len

    def reset(self) -> None:
        self.unpaged, self.state = self._empty_stock(), None

    def edit(self, method: str, argument: Any) -> None:
        """Edits a copy of this one layer. The pages follow once all layers have the same edit."""
        if method == "crop" and not argument:
            return
        batch = len(self.keys) if self.get_seq_length() else 0
        getattr(self._unpage(), method)(argument)
        if method == "crop":
            self.edits += (int(self.get_seq_length()),)
        elif batch:
            self.edits += (rows_of(method, argument, batch).tolist(),)

    crop, reorder_cache = forwarding("crop"), forwarding("reorder_cache")
    batch_select_indices = forwarding("batch_select_indices")
    batch_repeat_interleave = forwarding("batch_repeat_interleave")

    def __copy__(self) -> Any:
        """A stock layer with the same tokens, since two caches cannot share one `LocalCache`."""
        return self.as_stock()

    def as_stock(self) -> Any:
        """A stock layer with a copy of the keys and values."""
        stock, width = self._empty_stock(), int(self.get_seq_length())
        if self.unpaged is not None:
            contents = (self.unpaged.keys, self.unpaged.values) if width else None
        else:
            contents = self.kv.read(self.number)
        if contents is not None:
            with torch.inference_mode(False):  # so that they have versions
                stock.update(*(x[:, :, : width if self.is_compileable else None] for x in contents))
        return stock

    def _empty_stock(self) -> Any:
        is_static = self.is_compileable
        return StaticLayer(max_cache_len=self.max_cache_len) if is_static else DynamicLayer()

    def _unpage(self) -> Any:
        if self.unpaged is None:
            self.kv.require_whole()
            self.unpaged = self.as_stock()
        return self.unpaged

    def _leave_pages(self) -> Any:
        unpaged, self.state = self._unpage(), None
        return unpaged
