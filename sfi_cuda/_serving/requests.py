"""What lasts between an engine's steps: each request's slot, schedule and selections."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_cuda._core.dense import TILE_KEYS, TILE_QUERIES
from sfi_cuda._core.layer import SLAB_TOKENS, Layer
from sfi_cuda._core.layout import PAGE_SIZE, HeadShape, slot_items
from sfi_cuda._core.prefill import QueryWindow
from sfi_cuda._core.state import SlotState
from sfi_cuda._core.stats import Tally
from sfi_cuda._serving.pages import page_buffers
from sfi_cuda.config import Config

# One launch takes rows whose longest, times their number, is at most this. It bounds the scores
# and logits that a step holds.
LAUNCH_TOKENS = 2**22


class Shape(NamedTuple):
    """Of one worker's attention."""

    layers: int
    q_heads: int
    kv_heads: int
    dim: int
    dtype: torch.dtype
    slots: int
    """The most requests that run at once."""
    context: int
    chunk: int
    """The most tokens of a step."""
    has_softcap: bool = False

    @property
    def heads(self) -> HeadShape:
        return HeadShape(self.kv_heads, self.dim, self.dtype)

    def reserve(self, config: Config, device: torch.device) -> int:
        """The bytes that `Requests` holds, and the most that a step takes beside them."""
        # A chunk of a prompt holds a slab of the tokens before it, on CUDA in fp32 for each query
        # head, a few copies of its own result in fp32, and with a softcap a few tiles of logits.
        heads = self.kv_heads + self.q_heads * (device.type == "cuda" and self.dtype.itemsize == 4)
        tokens, slab = min(self.chunk, self.context), min(self.context, SLAB_TOKENS)
        tile = min(tokens, TILE_QUERIES) * min(self.context, TILE_KEYS)
        chunk = 4 * slab * heads * self.dim * self.dtype.itemsize
        chunk += 16 * self.q_heads * (tokens * self.dim + tile * self.has_softcap)
        if config.budget is None:
            return chunk
        selection = sum(item.nbytes for item in slot_items(config, self.heads).values())
        rows = max(min(self.slots * self.context, LAUNCH_TOKENS), self.context)
        # On CUDA all rows keep their logits, scores, prior, z and top-k's candidates. The CPU takes
        # few at a time.
        each = self.q_heads + 5 * self.kv_heads if device.type == "cuda" else self.kv_heads
        logits = max(config.prefill_queries, torch.get_num_threads()) * self.q_heads * self.context
        # The extra key's logits, by group and by quad of queries.
        logits += rows * (self.q_heads + 3 * self.kv_heads) // PAGE_SIZE
        return chunk + self.layers * self.slots * selection + 4 * (rows * each + logits)


@dataclass
class Request:
    slot: int
    prefill_end: int
    """The tokens that it had when it was admitted. All are read as a prompt."""
    window: QueryWindow

    def advance(self, window: QueryWindow, seq_len: int) -> None:
        """Notes a chunk of the prompt. After the last one, its queries are no longer needed."""
        self.window = window if seq_len < self.prefill_end else window._replace(queries={})


class Requests:
    """An engine reorders its rows, so each request has a slot, which a step maps its row to."""

    def __init__(
        self, config: Config, shape: Shape, boundaries: Tensor, device: torch.device
    ) -> None:
        self.config, self.shape, self.boundaries = config, shape, boundaries.to(device)
        self.running: dict[str, Request] = {}
        self.tally = Tally(device, shape.layers)
        self.slots = SlotState(config, shape.slots, device, self.tally)
        self._free = list(range(shape.slots))
        self._layers: dict[int, Layer] = {}
        self._no_prompt = QueryWindow(torch.zeros(1, dtype=torch.int32, device=device), {})
        for number in range(shape.layers):  # Memory that is short must show at start-up.
            self.slots.selection_buffers(number, shape.heads, device)

    def admit(self, name: str, tokens: int) -> Request:
        """The request's state, which is new if it is not running."""
        if name not in self.running:
            if not self._free:
                raise RuntimeError(f"more than {self.shape.slots} requests are running at once")
            self.running[name] = Request(heapq.heappop(self._free), tokens, self._no_prompt)
            self.slots.forget(self.running[name].slot)
        return self.running[name]

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            if request := self.running.pop(name, None):
                heapq.heappush(self._free, request.slot)

    def layer(self, number: int, memory: Tensor) -> Layer:
        layer, heads = self._layers.get(number), self.shape.heads
        if layer is None or layer.buffers.k_cache.data_ptr() != memory.data_ptr():
            buffers = page_buffers(memory, self.config, heads.dim)
            buffers |= self.slots.selection_buffers(number, heads, memory.device)
            layer = self._layers[number] = Layer(number, heads, buffers)
        return layer
