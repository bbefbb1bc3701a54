"""A `LocalCache`, dressed as the layers of a transformers cache.

Pickles hold the paths of this module's classes, which must stay importable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast
from weakref import ref

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, StaticLayer

from sfi_cuda._local.cache import LocalCache
from sfi_cuda.integrations.transformers.cache.unpaged import CountsEdits

if TYPE_CHECKING:
    from sfi_cuda.integrations.transformers.passes import Pass

_Method = TypeVar("_Method", bound=Callable[..., Any])
_PARTLY_EDITED = (
    "the cache's layers were cropped, reordered or reset differently, or only some of them were: "
    "change them all alike, through the cache's own methods, or reset the cache"
)


class _Edit(NamedTuple):
    argument: int | list[int] | None
    """The width that a crop kept, or the rows that a reorder took. A reset has none."""
    width_before: int
    batch_before: int


class Shared:
    """What the paged layers of one cache have in common.

    transformers crops and reorders a cache layer by layer. The first layer that is asked makes the
    edit for all, and the others check that they are asked for the same.
    """

    def __init__(self, owner: LocalCache) -> None:
        self.owner = owner
        self.edits: list[_Edit] = []
        """Since the last step."""
        self.running: Pass | None = None
        self.is_reading = False
        """Whether `generate` has more of its prompt to feed. A compiled step can see this."""
        self.stale_copies: list[tuple[ref[Tensor], int]] = []
        """Tensors that a stock cache would still be using, each with its version."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared, (self.owner,), {"edits": [tuple(edit) for edit in self.edits]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.edits = [_Edit(*edit) for edit in state["edits"]]

    def as_host_counts(self, edits: int) -> int:
        """The host's layers count from -1 after a reset."""
        resets = [i for i, edit in enumerate(self.edits[:edits]) if edit.argument is None]
        return edits - (resets[-1] + 2 if resets else 0)

    def require_level(self, paged: list[PagedLayer], others: list[Any]) -> None:
        """Checks, before a step, that all layers have been asked for all edits."""
        if not (self.edits or any(layer.edit_count for layer in others)):
            return
        count = self.as_host_counts(len(self.edits))
        if any(layer.edit_count != len(self.edits) for layer in paged) or any(
            layer.edit_count != count for layer in others
        ):
            raise ValueError(_PARTLY_EDITED)
        # Counting from 0 again keeps a compiled step's guards true.
        self.edits = []
        for layer in (*paged, *others):
            layer.edit_count = 0

    def is_settled(self, layers: list[Any]) -> bool:
        """Whether the pages are what the layers hold, with no step or edit half done."""
        paged = [x for x in layers if isinstance(x, PagedLayer)]
        is_level = all(x.unpaged is None and x.edit_count == len(self.edits) for x in paged)
        return is_level and self.owner.is_whole and self.owner.width > 0

    def watch(self, tensors: Iterable[Tensor]) -> None:
        """The pages now hold what these do, so an edit to them would be lost."""
        self.stale_copies += [(ref(x), x._version) for x in tensors if not x.is_inference()]

    def require_no_late_edit(self) -> None:
        self.stale_copies = [(x, version) for x, version in self.stale_copies if x() is not None]
        if any((held := x()) is not None and held._version != n for x, n in self.stale_copies):
            self.stale_copies = []
            raise ValueError(
                "keys or values were edited after a step of their cache had begun, and the cache "
                "does not have that edit: take them from the layer again between steps"
            )


def shared_of(*caches: Any) -> set[Shared]:
    layers = (layer for cache in caches for layer in getattr(cache, "layers", ()))
    return {x.shared for x in layers if isinstance(x, PagedLayer) and x.is_paged}


def require_level_hybrid(layers: list[Any]) -> None:
    """For a cache that is read in again, because some of its layers have left the pages."""
    counts = {layer.edit_count for layer in layers if isinstance(layer, CountsEdits)}
    for layer in (x for x in layers if counts and isinstance(x, PagedLayer)):
        own = layer.edit_count
        counts.add(layer.shared.as_host_counts(own) if layer.is_paged else own)
    if len(counts) > 1:
        raise ValueError(_PARTLY_EDITED)


def _or_unpaged(is_edit: bool) -> Callable[[_Method], _Method]:
    """While the layer has an unpaged copy, that copy's method of the same name runs instead."""

    def decorate(method: _Method) -> _Method:
        @wraps(method)
        def choose(self: PagedLayer, *args: Any, **kwargs: Any) -> Any:
            if self.unpaged is None:
                return method(self, *args, **kwargs)
            if not is_edit:
                return getattr(self.unpaged, method.__name__)(*args, **kwargs)
            length = int(self._leave_pages().get_seq_length())
            getattr(self.unpaged, method.__name__)(*args, **kwargs)
            self.edit_count += method.__name__ != "crop" or int(self.get_seq_length()) != length
            return None

        return cast("_Method", choose)

    return decorate


class PagedLayer(CacheLayerMixin):
    """Lengths count padding, as transformers expects."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, shared: Shared, number: int) -> None:
        self.shared, self.owner, self.number = shared, shared.owner, number
        self.edit_count: int = len(shared.edits)
        self.is_compileable = self.owner.capacity > 0
        self.max_cache_len = self.owner.capacity or -1
        self.unpaged: Any = None
        """A stock layer with the same tokens, once the user or a stock model has asked for tensors.
        The next patched pass reads the cache in again if they have changed."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "owner"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "shared" in state:
            PagedLayer.__init__(self, state["shared"], state["number"])
        self.__dict__.update(state)

    @property
    def is_paged(self) -> bool:
        return hasattr(self, "shared")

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
        """Drops the unpaged copy if it is unchanged. Returns whether the pages hold the layer."""
        if not self.is_paged:
            return False
        given, held = (self.unpaged.keys, self.unpaged.values), self._contents()
        if held is not None:
            for x, own in zip(given, held, strict=True):
                if x.requires_grad > own.requires_grad or not torch.equal(x, own):
                    return False
            self.shared.watch(given)
        self.unpaged = None
        return True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The owner allocates on first use."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.unpaged is not None or self.shared.running is None:  # The model is not patched.
            return self._leave_pages().update(keys, values, *args, **kwargs)
        self.shared.running.expect(self, keys, values)  # The attention function stores them.
        return keys, values

    @_or_unpaged(is_edit=False)
    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.owner.capacity or self._width() + query_length, 0

    @_or_unpaged(is_edit=False)
    def get_seq_length(self) -> int | Tensor:
        if self.owner.capacity and self.edit_count == len(self.shared.edits):
            return self.owner.position
        return self._width()

    def get_max_length(self) -> int:
        return self.max_cache_len

    def reset(self) -> None:
        if not (self.is_compileable and self.is_paged):
            self.unpaged = self._empty_stock()
            self._leave_pages()
            self.edit_count = -1
            return
        # A reset also mends a cache whose layers were edited differently.
        edits, self.unpaged, self.shared.stale_copies = self.shared.edits, None, []
        if edits and edits[-1].argument is None:
            self.owner.reset()
        else:
            self._make(self.owner.reset, None)
        self.edit_count = len(edits)

    @_or_unpaged(is_edit=True)
    def crop(self, tokens: int) -> None:
        """A negative number removes that many tokens, and a positive one is the length to keep."""
        # `generate` passes 0 in every step, which must not read a device.
        if tokens := int(tokens):
            width = self._width()
            if tokens < width:
                kept = tokens if tokens > 0 else max(width + tokens, 0)
                self._edit(partial(self.owner.crop, kept), kept)

    @_or_unpaged(is_edit=True)
    def batch_select_indices(self, indices: Tensor) -> None:
        self._take_rows(torch.as_tensor(indices))

    @_or_unpaged(is_edit=True)
    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._take_rows(beam_idx)

    @_or_unpaged(is_edit=True)
    def batch_repeat_interleave(self, repeats: int) -> None:
        edit = self._next_edit()
        batch = self.owner.batch if edit is None else edit.batch_before
        self._take_rows(torch.arange(batch).repeat_interleave(repeats))

    def __copy__(self) -> Any:
        """A stock layer with the same tokens, since two caches cannot share one owner."""
        return self.as_stock()

    def as_stock(self) -> Any:
        """A stock layer with a copy of the keys and values."""
        stock, width = self._empty_stock(), int(self.get_seq_length())
        if self.unpaged is not None:
            contents = (self.unpaged.keys, self.unpaged.values) if width else None
        else:
            contents = self._contents()
        if contents is not None:
            with torch.inference_mode(False):  # so that they have versions
                stock.update(*(x[:, :, : width if self.is_compileable else None] for x in contents))
        return stock

    def _empty_stock(self) -> Any:
        return (
            StaticLayer(max_cache_len=self.max_cache_len) if self.is_compileable else DynamicLayer()
        )

    def _unpage(self) -> Any:
        if self.unpaged is None:
            self.owner.require_whole()
            self.unpaged = self.as_stock()
        return self.unpaged

    def _leave_pages(self) -> Any:
        unpaged = self._unpage()
        if self.is_paged:
            self.edit_count = self.shared.as_host_counts(self.edit_count)
            del self.shared, self.owner
        return unpaged

    def _contents(self) -> tuple[Tensor, Tensor] | None:
        if self._next_edit() is not None:
            raise ValueError(_PARTLY_EDITED)
        return self.owner.read(self.number)

    def _take_rows(self, rows: Tensor) -> None:
        self._edit(partial(self.owner.take_rows, rows), rows.flatten().tolist())

    def _next_edit(self) -> _Edit | None:
        """The first edit that the owner has made, and that this layer has not been asked for."""
        edits = self.shared.edits
        return edits[self.edit_count] if self.edit_count < len(edits) else None

    def _width(self) -> int:
        edit = self._next_edit()
        return self.owner.width if edit is None else edit.width_before

    def _edit(self, apply: Callable[[], None], argument: int | list[int]) -> None:
        if (made := self._next_edit()) is None:
            self._make(apply, argument)
        elif made.argument != argument:
            raise ValueError(_PARTLY_EDITED)
        self.edit_count += 1

    def _make(self, apply: Callable[[], None], argument: int | list[int] | None) -> None:
        """The edit is noted first, so that an interrupt leaves every layer behind."""
        self.shared.edits.append(_Edit(argument, self.owner.width, self.owner.batch))
        try:
            apply()
        except Exception:
            self.shared.edits.pop()
            raise
