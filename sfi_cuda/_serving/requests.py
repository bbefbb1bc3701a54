"""What lasts between an engine's steps: each request's slot, schedule and selections."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_cuda import ops
from sfi_cuda._cache import Selection
from sfi_cuda._dense import QUERY_CHUNK
from sfi_cuda._serving.pages import Pages
from sfi_cuda._stats import Tally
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

    def reserve(self, config: Config, device: torch.device) -> int:
        """The bytes that `Requests` holds, and the most that a step takes beside them."""
        # A chunk of a prompt copies the tokens before it, on CUDA for each query head, and masks.
        heads = self.kv_heads + self.q_heads * (device.type == "cuda")
        size = self.dtype.itemsize
        chunk = self.context * (2 * heads * self.dim * size + QUERY_CHUNK * (1 + size))
        if config.budget is None:
            return chunk
        entry = 4 + 2 * self.dim * self.dtype.itemsize * config.pack
        selections = self.layers * self.slots * self.kv_heads * (config.sink + config.selected)
        rows = max(min(self.slots * self.context, LAUNCH_TOKENS), self.context)
        # On CUDA all rows keep their logits, beside a ring of scores. The CPU takes few at a time.
        each = self.q_heads + 8 * self.kv_heads if device.type == "cuda" else self.kv_heads
        logits = max(config.prefill_queries, torch.get_num_threads()) * self.q_heads * self.context
        return chunk + selections * entry + 4 * (rows * each + logits)


@dataclass
class Request:
    slot: int
    prefill_end: int
    """The tokens that it had when it was admitted. All are read as a prompt."""
    prefilled: int = 0
    last_queries: dict[int, Tensor] = field(default_factory=dict)
    """By layer, until the prompt has been read."""


class Requests:
    """An engine reorders its rows, so state is kept by slot, and kernels run in slot order."""

    def __init__(
        self, config: Config, shape: Shape, boundaries: Tensor, device: torch.device
    ) -> None:
        self.config, self.shape, self.boundaries = config, shape, boundaries.to(device)
        self.running: dict[str, Request] = {}
        self.layers: dict[int, Pages] = {}
        self.tally = Tally(device)
        self.fast_left = torch.zeros(shape.slots, dtype=torch.int32, device=device)
        self.selected_bytes = torch.zeros(shape.slots, dtype=torch.int64, device=device)
        self._free = list(range(shape.slots))
        self._selections = [self._selection() for _ in range(shape.layers)]

    def admit(self, name: str, tokens: int) -> Request:
        """The request's state, which is new if it is not running."""
        if name not in self.running:
            if not self._free:
                raise RuntimeError(f"more than {self.shape.slots} requests are running at once")
            self.running[name] = Request(heapq.heappop(self._free), tokens)
            self.fast_left[self.running[name].slot].zero_()
        return self.running[name]

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            if request := self.running.pop(name, None):
                heapq.heappush(self._free, request.slot)

    def layer(self, number: int, memory: Tensor) -> Pages:
        pages = self.layers.get(number)
        if pages is None or pages.k.data_ptr() != memory.data_ptr():
            pages = Pages.of(memory, self.config, self.shape.dim, self._selections[number])
            self.layers[number] = pages
        return pages

    def _selection(self) -> Selection:
        c, s = self.config, self.shape
        size = (s.slots, s.kv_heads, 0 if c.budget is None else c.sink + c.selected)
        indices, counts = self.fast_left.new_full(size, -1), self.fast_left.new_zeros(size[:2])
        if not c.pack:
            return Selection(indices, counts, None)
        k, v = indices.new_empty((2, *size, s.dim), dtype=s.dtype).transpose(2, 3)
        return Selection(indices, counts, ops.Packed(k, v, counts))
