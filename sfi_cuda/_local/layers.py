"""All layers of a batch: their pages and selections, sized for the step that is about to run."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sfi_cuda._core.gradients import without_gradient
from sfi_cuda._core.layer import CachedTokens, Layer, SavedSelection
from sfi_cuda._core.layout import PAGE_SIZE, HeadShape, pages_for
from sfi_cuda._core.outliers import has_huge_channels
from sfi_cuda._core.state import SlotState
from sfi_cuda._local.pool import Lease
from sfi_cuda._local.table import Ints, assign, first_occurrences, moved_slots
from sfi_cuda._lock import LOCK
from sfi_cuda._native import device as _device

_SPARE_PAGES = 1024 // PAGE_SIZE


def require_valid(seq_lens: Tensor) -> None:
    """On CUDA a step cannot raise, and gives the rows that it refuses a negative length."""
    if (seq_lens < 0).any():
        raise ValueError("an earlier step refused a row of this cache: reset the cache")


def _too_wide(number: int) -> str:
    return f"cache_dtype='fp8' cannot hold the keys of layer {number}, which have huge channels"


class Layers:
    """Growing changes no token, and can be repeated after a failure at any point."""

    def __init__(
        self, state: SlotState, depth: int, is_static: bool, like: Layers | None = None
    ) -> None:
        """`depth` is the number of layers that it will hold. It shares the pages of `like`."""
        self.depth, self._state, self.is_static = depth, state, is_static
        batch, self._device = len(state.fast_left()), state.fast_left().device
        self.lease: Lease = Lease(batch, is_static, self._bind, like.lease if like else None)
        self.table = self._on_device(self.lease.table)
        self.slots: Tensor | None = None
        """Where each row's selection is, once rows have moved."""
        self.by_number: dict[int, Layer] = {}
        self.sources: dict[int, int] = {} if like is None else dict(like.sources)
        """For each layer that reads another's keys, that other. It has a selection of its own."""
        self.too_wide: set[int] = set() if like is None else set(like.too_wide)
        """The layers whose keys fp8 cannot hold."""
        self.history: Tensor | None = None if like is None else like.history
        """Stands for the cached tokens in autograd's graph. A gradient that reaches it raises."""
        self.version = object()
        """Replaced whenever a buffer may have moved."""
        self._slots: Ints = np.arange(batch)
        self._padding: Ints = np.zeros(batch, dtype=np.int64)  # at least this many columns
        self._room: int = 0 if like is None else like._room  # columns of the table
        self._selects: bool = like is not None and like._selects
        self._sized_for: tuple[int, bool] | None = None
        # Whether rows may share a page that they will write, or have less padding than is noted.
        self._is_unsettled, self._in_prefill = like is not None, False

    @property
    def is_ready(self) -> bool:
        return self._sized_for is not None and not (self._is_unsettled or self._in_prefill)

    def invalidate(self) -> None:
        """Makes the next `reserve` look up every buffer again."""
        self._sized_for = None

    def reserve(
        self,
        width: int,
        seq_lens: Tensor,
        mask: Tensor,
        is_prompt: bool = False,
        shares: bool = True,
    ) -> None:
        """Prepares for rows of up to `width` tokens, which have `seq_lens` so far.

        `mask` has the new tokens too. It reads the device only for a prompt, and after an edit.
        """
        size = columns, selects = (
            self._pages_for(width),
            self._state.config.selects_at(width),
        )
        self.lease.is_stepping = True
        if size == self._sized_for and self.is_ready and not (is_prompt or self.lease.may_move):
            return
        with LOCK:
            is_new = self._sized_for is None or selects != self._selects or self.lease.may_move
            settles = is_prompt or self._is_unsettled or self._in_prefill
            self._sized_for, self._is_unsettled, self._in_prefill = None, settles, is_prompt
            lengths = None
            if settles:
                lengths = np.array(seq_lens.tolist()).clip(0)
                after = np.array(mask.sum(1).tolist())
                self._padding = (mask.shape[1] - after) * (not self.is_static)
            counts, lease = columns - self._padding // PAGE_SIZE, self.lease
            while True:
                new = assign(lease.table, lease.other_tables(), counts, self._room, lengths, shares)
                if lease.apply(new, width):
                    break
            self._send_table()
            if is_new:
                self._selects = selects
                for number in list(lease.layers):
                    self._prepare(number, seq_lens)
            self._sized_for, self._is_unsettled, lease.may_move = size, False, False

    def end_step(self, is_committed: bool) -> None:
        """A prompt that is given up leaves its pages and its padding to be settled again."""
        if is_committed:
            self._in_prefill = False
        self.lease.is_stepping = False

    def share_equal_pages(self, before: Tensor, after: Tensor) -> None:
        """After a prompt, which has taken the rows from the first lengths to the second."""
        if len(after) > 1 and not self.is_static:
            with LOCK:
                self.lease.share_equal_pages(*(np.array(x.tolist()) for x in (before, after)))
                self._send_table()

    def note_gradient(self, *tokens: Tensor | None) -> None:
        """For a pass that stores these tokens with gradients enabled."""
        empty = self.table.new_empty(0, dtype=torch.float32)
        self.history = without_gradient(empty, self.history, *tokens)

    def cropped(self) -> None:
        self._is_unsettled |= bool(self._padding.any()) or self.lease.shares_pages()

    def for_tokens(
        self,
        number: int,
        shape: HeadShape,
        device: torch.device,
        seq_lens: Tensor,
        is_empty: bool,
        is_too_wide: Callable[[], bool] | None,
    ) -> Layer:
        """Layer `number`, which is created or widened if it cannot hold the new tokens.

        `is_too_wide` judges them for fp8. It is None in a step that must not read the device.
        """
        if number in self.sources:
            return self.by_number[number]
        pages = self.lease.layers.get(number)
        if self._wants_fp8(number) and is_too_wide is not None and is_too_wide():
            if pages is not None and self.is_static and not is_empty:
                raise ValueError(
                    f"{_too_wide(number)}, and a StaticCache that is filled cannot widen that "
                    "layer: reset the cache, use a DynamicCache, or leave fp8 off"
                )
            self._keep_out_of_fp8(number)
        shape = shape._replace(is_fp8=self._wants_fp8(number))
        if pages is not None and not is_empty:
            # As in a stock cache, the wider dtype wins. A static cache must stay where it is.
            dtype = torch.promote_types(pages.shape.dtype, shape.dtype)
            shape = pages.shape if self.is_static else shape._replace(dtype=dtype)
        if pages is None or pages.shape != shape:
            with LOCK:
                size, self._sized_for = self._sized_for, None
                self.lease.make_private()
                if pages is None:
                    self.lease.add_layer(number, shape, device, self.depth)
                self._prepare(number, seq_lens, shape)
                self._sized_for = size
        return self.by_number[number]

    def add_reader(self, number: int, source: int) -> None:
        self.sources[number] = source
        self._state.tally.layers = self.depth + len(self.sources)
        self._bind(source)

    def read(self, number: int, mask: Tensor, seq_lens: Tensor) -> tuple[Tensor, Tensor] | None:
        """A copy of K and V as [batch, kv_heads, width, dim], with zeros where `mask` is False.

        For MLA they are the latent and the rotated part.
        """
        if (pages := self.lease.layers.get(number)) is None:
            return None
        require_valid(seq_lens)
        shape, size = pages.shape, (len(mask), pages.shape.kv_heads, mask.shape[1])
        dims = [shape.dim] if shape.v_dim else [shape.dim, shape.out_dim]
        parts = [torch.zeros(*size, dim, dtype=shape.dtype, device=pages.device) for dim in dims]
        layer, table = Layer(number, shape, pages.buffers()), self._on_device(self.lease.table)
        for row, length in enumerate(seq_lens.tolist()):
            for part, tokens in zip(parts, layer.read(table[row], length), strict=False):
                part[row, :, mask[row].to(layer.device)] = tokens[0]
        k, v = parts[0].tensor_split([shape.v_dim], 3) if shape.v_dim else parts
        return without_gradient(k, self.history), without_gradient(v, self.history)

    def restore_selection(
        self, number: int, saved: SavedSelection, seq_lens: Tensor, wanted: Tensor
    ) -> None:
        """`saved` is by slot, and the other two are by row."""
        order = self._on_device(np.argsort(self._slots))
        by_slot = (x.index_select(0, order) for x in (self.table, seq_lens, wanted))
        self.by_number[number].restore_selection(saved, *by_slot)

    def slots_of(self, rows: Ints) -> Tensor:
        return self._on_device(self._slots[rows])

    def move_rows(self, rows: Ints) -> None:
        """Keeps the batch's size. No page is copied, and only a repeated row's selection."""
        slots, sources, targets = moved_slots(self._slots, rows)
        if len(sources):
            self._state.copy_slots(self._on_device(sources), self._on_device(targets))
        self._slots, self.slots = slots, self._updated(self.slots, slots)
        self.lease.table, self._is_unsettled = self.lease.table[rows], True
        self._send_table()

    def take_rows(self, state: SlotState, rows: Ints, lengths: Ints | None = None) -> Layers:
        """These rows over `state`, which share their pages with this object's.

        With `lengths` they have only the pages for so many tokens, and no selection buffers.
        """
        new = Layers(state, self.depth, self.is_static, self)
        new.lease.table, self._is_unsettled = (
            self.lease.table[rows],
            self._is_unsettled or not self.is_static,
        )
        if lengths is not None:
            table = new.lease.table[:, : pages_for(int(lengths.max()))]
            is_held = np.arange(table.shape[1]) * PAGE_SIZE < lengths[:, None]
            new.lease.table, new._room, new._selects = np.where(is_held, table, -1), 0, False
        if self.is_static:  # Its pages must stay where they are, so they cannot grow for a copy.
            new.lease.move_out()
        new._bind()
        return new

    def shrink(self, most: int) -> bool:
        """For a cache that takes no steps: leaves a pool that copies have made too large, if any.

        On CUDA a pool cannot give back single pages, so it leaves any of more than `most`.
        """
        with LOCK:
            is_large = _device.is_async_device(self.table) and self.lease.pool_pages > most
            if moves := is_large or self.lease.is_wasteful(self.lease.table):
                self.lease.move_out()
        return moves

    def _wants_fp8(self, number: int) -> bool:
        return self._state.config.cache_dtype == "fp8" and number not in self.too_wide

    def _keep_out_of_fp8(self, number: int) -> None:
        outcome = "that layer stays in the model's dtype, and saves no memory"
        warnings.warn(f"{_too_wide(number)}: {outcome}", stacklevel=2)
        self.too_wide.add(number)

    def _pages_for(self, width: int) -> int:
        """A wider table ends a recording, so it has an eighth to spare. On CUDA, where growing also
        copies the cache, those columns get their pages at once."""
        pages = pages_for(width)
        if pages > self._room:
            self._room = pages if self.is_static else pages + max(pages // 8, _SPARE_PAGES)
        return self._room if _device.is_async_device(self.table) else pages

    def _on_device(self, numbers: Ints) -> Tensor:
        with torch.inference_mode(False):
            return _device.ints(numbers.tolist(), self._state.fast_left()).view(numbers.shape)

    def _updated(self, held: Tensor | None, numbers: Ints) -> Tensor:
        """In place where it can be, so that a graph goes on using the tensor."""
        new = self._on_device(numbers)
        if held is not None and held.shape == new.shape:
            return held.copy_(new)
        self.version = object()
        return _device.mark_static(new)

    def _send_table(self) -> None:
        self.table = self._updated(self.table, self.lease.table)

    def _prepare(self, number: int, seq_lens: Tensor, shape: HeadShape | None = None) -> None:
        """Gives a layer this shape or the settings' dtype, its sketch, and its views."""
        config, pages = self._state.config, self.lease.layers[number]
        if shape is None:
            if (
                self._wants_fp8(number)
                and not pages.shape.is_fp8
                and self._holds_huge_keys(number, seq_lens)
            ):
                self._keep_out_of_fp8(number)
            shape = pages.shape._replace(is_fp8=self._wants_fp8(number))
        # Short rows never scout, so their sketch waits until one is long.
        sketch_is_fine = config.fine_sketch if self._selects and config.scouted else None
        if (shape, sketch_is_fine) != (pages.shape, pages.sketch_is_fine):
            self.lease.make_private()
        if shape != pages.shape:
            self._convert(number, shape, seq_lens)
        self._keep_sketch(number, sketch_is_fine, seq_lens)
        self._bind(number)

    def _holds_huge_keys(self, number: int, seq_lens: Tensor) -> bool:
        """It judges each slab of each row, without the row's first token."""
        pages = self.lease.layers[number]
        layer = Layer(number, pages.shape, pages.buffers())
        return any(
            has_huge_channels(k, torch.arange(k.shape[2])[None] > 0, pages.shape.v_dim)
            for row, length in zip(self.table, seq_lens.tolist(), strict=True)
            for k, _ in CachedTokens(layer, row, length)
        )

    def _convert(self, number: int, shape: HeadShape, seq_lens: Tensor) -> None:
        """Until the selections are packed in the new dtype, the rows have none."""
        old, fast_left = self.lease.layers[number], self._state.fast_left().clone()
        wanted = self._state.fast_left(self.slots) > 0
        self._state.forget()
        self.lease.convert_layer(number, shape)
        self._bind(number)
        for own in self._with_readers(number):
            layer = self.by_number[own]
            if shape.is_fp8 and not old.shape.is_fp8:
                slots = self._on_device(self._slots)
                layer.fill_exact_keys(old.buffers()["k_cache"], self.table, seq_lens, slots)
            if self._selects:
                self.restore_selection(own, {}, seq_lens, wanted)
        self._state.set_fast_left(fast_left)

    def _keep_sketch(self, number: int, is_fine: bool | None, seq_lens: Tensor) -> None:
        pages, table = self.lease.layers[number], self.lease.table
        if is_fine is None:
            pages.set_sketch(None)
        elif is_fine != pages.sketch_is_fine:
            sketch = pages.new_sketch(is_fine)
            # Each page stands as a row of its own, so that a shared one is written once.
            rows, columns = map(
                self._on_device, np.nonzero(first_occurrences(table) & (table >= 0))
            )
            held = (seq_lens[rows] - columns * PAGE_SIZE).clamp(0, PAGE_SIZE)
            layer = Layer(number, pages.shape, pages.buffers(sketch=sketch))
            layer.rebuild_sketch(
                self.table[rows, columns][:, None], held, self._state.config.recent
            )
            pages.set_sketch(sketch)

    def _with_readers(self, number: int) -> list[int]:
        return [number, *(reader for reader, source in self.sources.items() if source == number)]

    def _bind(self, only: int | None = None) -> None:
        """Makes new views of one layer's arrays, or of all."""
        self.version = object()
        if only is None:
            self._send_table()
        for number in self.lease.layers if only is None else [only]:
            pages = self.lease.layers[number]
            for own in self._with_readers(number):
                buffers = pages.buffers(self.is_static)
                buffers |= self._state.exact_keys(own, pages.shape, pages.device)
                if self._selects:
                    buffers |= self._state.selection_buffers(own, pages.shape, pages.device)
                self.by_number[own] = Layer(own, pages.shape, buffers)
