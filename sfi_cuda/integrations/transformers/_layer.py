"""A `LocalCache`, dressed as the layers of a transformers cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, StaticLayer

from sfi_cuda._local.cache import LocalCache

_PARTLY_EDITED = (
    "the cache's full-attention layers were cropped, reordered or reset differently, or only "
    "some of them were: change them all alike, through the cache's own methods, or reset the cache"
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
        self.filled_by: tuple[ref[Any], object] | None = None
        """The decoder and the adapters that read its last prompt. A copy does not know them."""
        # These describe the pass that is running.
        self.keywords: list[str] = []
        """The caller's own, which models hand on to every layer."""
        self.attended: set[int] = set()
        self.readable: dict[int, PagedLayer] = {}
        """The layers that have attended, and whose keys a later one may read."""
        self.kept_tokens = 0
        """If set, the model's head expects only so many of the decoder's last tokens."""
        self.is_static_step = False
        self.position: Tensor | None = None
        """While a graph is captured, this stands for the width, so that no number is frozen."""
        self.is_reading = False
        """Whether `generate` has more of its prompt to feed. A compiled step can see this."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles hold the paths of this module's classes, which must stay importable."""
        return Shared, (self.owner,), {"edits": [tuple(edit) for edit in self.edits]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.edits = [_Edit(*edit) for edit in state["edits"]]

    def require_level(self, layers: list[PagedLayer]) -> None:
        """Checks, before a step, that all layers have been asked for all edits."""
        if self.edits:
            if any(layer.edit_count != len(self.edits) for layer in layers):
                raise ValueError(_PARTLY_EDITED)
            # Counting from 0 again keeps a compiled step's guards true.
            self.edits = []
            for layer in layers:
                layer.edit_count = 0


class PagedLayer(CacheLayerMixin):
    """Lengths count padding, as transformers expects."""

    is_sliding = False
    is_croppable = True
    is_initialized = True
    supports_early_init = False

    def __init__(self, shared: Shared, number: int) -> None:
        self.shared, self.owner, self.number = shared, shared.owner, number
        self.edit_count = len(shared.edits)
        self.projection: tuple[object, Tensor] | None = None
        """A computed MLA matrix, after the state of the adapters that gave it."""
        self.is_compileable = self.owner.capacity > 0
        self.max_cache_len = self.owner.capacity or -1

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("shared", "number", "edit_count")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PagedLayer.__init__(self, state["shared"], state["number"])
        self.__dict__.update(state)

    @property
    def keys(self) -> Tensor | None:
        """A copy."""
        return (self._contents() or (None, None))[0]

    @keys.setter
    def keys(self, keys: Tensor) -> None:
        self._become_stock()
        self.keys = keys

    @property
    def values(self) -> Tensor | None:
        """A copy."""
        return (self._contents() or (None, None))[1]

    @values.setter
    def values(self, values: Tensor) -> None:
        self._become_stock()
        self.values = values

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The owner allocates on first use."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self.owner.step is None:  # A model that is not patched needs the whole history.
            self._become_stock()
            return self.update(key_states, value_states, *args, **kwargs)
        # The attention function stores the tokens. This label leads it to the layer and its step.
        key_states.sfi_destination = (self, value_states)  # type: ignore[attr-defined]
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.owner.capacity or self._width() + query_length, 0

    def get_seq_length(self) -> int | Tensor:
        if self.shared.position is not None:
            return self.shared.position
        if self.owner.capacity and self.edit_count == len(self.shared.edits):
            return self.owner.position
        return self._width()

    def get_max_length(self) -> int:
        return self.max_cache_len

    def reset(self) -> None:
        if not self.owner.capacity:
            self._replace_with(self._empty_stock())
            return
        # A reset also mends a cache whose layers were edited differently.
        edits = self.shared.edits
        if edits and edits[-1].argument is None:
            self.owner.reset()
        else:
            self._make(self.owner.reset, None)
        self.edit_count = len(edits)

    def crop(self, tokens: int) -> None:
        """A negative number removes that many tokens, and a positive one is the length to keep."""
        # `generate` passes 0 in every step, which must not read a device.
        if tokens := int(tokens):
            width = self._width()
            kept = min(tokens, width) if tokens > 0 else max(width + tokens, 0)
            if kept < width:
                self._edit(partial(self.owner.crop, kept), kept)

    def batch_select_indices(self, indices: Tensor) -> None:
        rows = torch.as_tensor(indices)
        self._edit(partial(self.owner.take_rows, rows), rows.flatten().tolist())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        edit = self._next_edit()
        batch = self.owner.batch if edit is None else edit.batch_before
        self.batch_select_indices(torch.arange(batch).repeat_interleave(repeats))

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
        edit = _Edit(argument, self.owner.width, self.owner.batch)
        apply()
        self.shared.edits.append(edit)

    def _contents(self) -> tuple[Tensor, Tensor] | None:
        if self._next_edit() is not None:
            raise ValueError(_PARTLY_EDITED)
        return self.owner.read(self.number)

    def __copy__(self) -> Any:
        """A stock layer with the same tokens, since two caches cannot share one owner."""
        stock, width = self._empty_stock(), self.owner.width
        if (contents := self._contents()) is not None:
            stock.update(*(x[:, :, :width] for x in contents))
        return stock

    def _empty_stock(self) -> Any:
        capacity = self.owner.capacity
        return StaticLayer(max_cache_len=capacity) if capacity else DynamicLayer()

    def _become_stock(self) -> None:
        """The next patched step reads the whole cache in again."""
        self.owner.require_whole()
        self._replace_with(self.__copy__())

    def _replace_with(self, stock: Any) -> None:
        """Changes its class in place, since it does not know the cache that holds it."""
        self.__class__, self.__dict__ = type(stock), vars(stock)
