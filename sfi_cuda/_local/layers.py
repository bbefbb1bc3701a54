"""All layers of a batch: their pages and selections, sized for the step that is about to run."""

from __future__ import annotations

import torch
from torch import Tensor

from sfi_cuda._core.defaults import needs_selection
from sfi_cuda._core.free_memory import require_room
from sfi_cuda._core.layer import Layer
from sfi_cuda._core.layout import PAGE_SIZE, HeadShape, pages_for
from sfi_cuda._core.state import SlotState
from sfi_cuda._local.pages import LayerPages, block_table
from sfi_cuda._native import device as _device

_SPARE_PAGES = 1024 // PAGE_SIZE


def require_valid(seq_lens: Tensor) -> None:
    """On CUDA a step cannot raise, and gives the rows that it refuses a negative length."""
    if (seq_lens < 0).any():
        raise ValueError("an earlier step refused a row of this cache: reset the cache")


class Layers:
    """Growing changes no token, and can be repeated after a failure at any point."""

    def __init__(self, state: SlotState, depth: int, context: int, is_static: bool) -> None:
        """`depth` is the number of layers that it will hold."""
        self.depth, self._state, self._context, self._is_static = depth, state, context, is_static
        self._batch, self._device = len(state.fast_left()), state.fast_left().device
        self.table = block_table(self._batch, 0, self._device)
        self.by_number: dict[int, Layer] = {}
        self.version = object()
        """Replaced whenever a buffer may have moved."""
        self._pages: dict[int, LayerPages] = {}
        self._room = 0  # pages for each row
        self._selects = False
        self._sized_for: tuple[int, bool] | None = None

    @property
    def is_ready(self) -> bool:
        return self._sized_for is not None

    def invalidate(self) -> None:
        """Makes the next `reserve` look up every buffer again."""
        self._sized_for = None

    def reserve(self, width: int, seq_lens: Tensor) -> None:
        """Prepares for rows of up to `width` tokens, which have `seq_lens` so far."""
        size = pages, selects = self._pages_for(width), needs_selection(self._state.config, width)
        if size == self._sized_for:
            return
        self._sized_for, self._selects = None, selects
        for device in {layer.device for layer in self._pages.values()}:
            there = [layer for layer in self._pages.values() if layer.device == device]
            require_room(self._batch * sum(x.kv_bytes(pages) - x.kv_bytes() for x in there), device)
        if self.table.shape[1] != pages:
            with torch.inference_mode(False):
                self.table = _device.mark_static(block_table(self._batch, pages, self._device))
        for number in self._pages:
            self._prepare(number, seq_lens)
        self._sized_for = size

    def for_tokens(
        self, number: int, k: Tensor, v_dim: int | None, seq_lens: Tensor, is_empty: bool
    ) -> Layer:
        """Layer `number`, which is created or widened if it cannot hold keys like `k`."""
        pages, size = self._pages.get(number), self._sized_for
        if pages is None:
            shape = HeadShape(k.shape[1], k.shape[3], k.dtype, v_dim)
            pages = LayerPages(shape, self._batch, k.device, self._context, self._is_static)
            if not self._pages:
                total = self.depth * self._batch * pages.kv_bytes(self.table.shape[1])
                require_room(total, k.device)
        else:
            # As in a stock cache, the wider dtype wins. A static cache must stay where it is.
            dtype = k.dtype if is_empty else torch.promote_types(pages.shape.dtype, k.dtype)
            if (self._is_static and not is_empty) or dtype == pages.shape.dtype:
                return self.by_number[number]
            require_room(self._batch * pages.kv_bytes(), pages.device)
            pages = pages.take_rows(torch.arange(self._batch), dtype)
        self._sized_for = None
        self._pages[number] = pages
        self._prepare(number, seq_lens)
        self._sized_for = size
        return self.by_number[number]

    def read(self, number: int, mask: Tensor, seq_lens: Tensor) -> tuple[Tensor, Tensor] | None:
        """A copy of K and V as [batch, kv_heads, width, dim], with zeros where `mask` is False.

        For MLA they are the latent and the rotated part.
        """
        if number not in self.by_number:
            return None
        require_valid(seq_lens)
        layer, shape = self.by_number[number], self._pages[number].shape
        size = (self._batch, shape.kv_heads, mask.shape[1], shape.dim)
        parts = [layer.buffers.k_cache.new_zeros(size) for _ in range(1 if shape.v_dim else 2)]
        for row, length in enumerate(seq_lens.tolist()):
            for part, tokens in zip(parts, layer.read(self.table[row], length), strict=False):
                part[row, :, mask[row].to(layer.device)] = tokens[0]
        k, v = parts[0].tensor_split([shape.v_dim], 3) if shape.v_dim else parts
        return k, v

    def require_room_for(self, rows: int) -> None:
        """Checks that this many more rows fit."""
        require_room(rows * sum(x.kv_bytes() for x in self._pages.values()), self._device)

    def take_rows(self, state: SlotState, rows: Tensor, release: bool) -> Layers:
        """A copy of these rows over `state`. `release` frees each layer once it is copied."""
        new = Layers(state, self.depth, self._context, self._is_static)
        new._room = self._room
        for number in list(self._pages):
            new._pages[number] = self._pages[number].take_rows(rows)
            if release:
                del self._pages[number]
                self.by_number.pop(number, None)
        return new

    def _pages_for(self, width: int) -> int:
        """On CUDA, growing copies the cache and ends a graph, so it takes an eighth to spare."""
        pages = pages_for(width)
        if self._is_static or not _device.is_async_device(self.table):
            return pages
        if pages > self._room:
            self._room = pages + max(pages // 8, _SPARE_PAGES)
        return self._room

    def _prepare(self, number: int, seq_lens: Tensor) -> None:
        self.version = object()
        pages, config = self._pages[number], self._state.config
        pages.reserve(self.table.shape[1])
        # Short rows never scout, so their sketch waits until one is long.
        if not (self._selects and config.scouted):
            pages.set_sketch(None)
        elif not pages.has_sketch(config):
            sketch = pages.new_sketch(config.fine_sketch)
            layer = Layer(number, pages.shape, pages.buffers(sketch=sketch))
            layer.rebuild_sketch(self.table, seq_lens, config.recent)
            pages.set_sketch(sketch)
        buffers = pages.buffers()
        if self._selects:
            buffers |= self._state.selection_buffers(number, pages.shape, pages.device)
        self.by_number[number] = Layer(number, pages.shape, buffers)
