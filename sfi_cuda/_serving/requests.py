"""What lasts between an engine's steps: each request's slot, schedule and selections."""

from __future__ import annotations

import heapq
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sfi_cuda._core.layer import Layer
from sfi_cuda._core.memory import Reservation
from sfi_cuda._core.prefill import QueryWindow
from sfi_cuda._core.stats import Tally
from sfi_cuda._serving.pages import page_buffers
from sfi_cuda._serving.schedule import Schedule
from sfi_cuda._serving.sizes import Sizes


@dataclass
class Request:
    slot: int
    """From `Requests.slots` on, it is a place for exact keys alone."""
    prefill_end: int
    """The tokens that it had when it was admitted. All are read as a prompt."""
    window: QueryWindow


class Entry(NamedTuple):
    """One request's part of a step."""

    request: Request
    row: int
    """In the engine's block table."""
    first: int
    """Its place among the step's tokens."""
    size: int
    seq_len: int
    """With this step's tokens."""


class Requests:
    """An engine reorders its rows, so each request has a slot, which a step maps its row to.

    Only a request that is too long to stay dense gets one with a selection.
    """

    def __init__(self, sizes: Sizes, slots: int, boundaries: Tensor) -> None:
        self.sizes, self.config, self.slots = sizes, sizes.config, slots
        self.running: dict[str, Request] = {}
        self.tally = Tally(sizes.device, len(sizes.layers) or 1)
        self.schedule = Schedule(sizes, slots, boundaries)
        self.unjudged: dict[int, list[Tensor]] = {}
        """The keys of each fp8 layer that has shown too few to rule out huge channels."""
        self.no_prompt = QueryWindow(torch.zeros(1, dtype=torch.int32, device=sizes.device), {})
        self._free, self._free_short = list(range(slots)), list(range(slots, slots + sizes.rows))
        self._layers: dict[int, Layer] = {}
        with torch.inference_mode(False):  # Memory that is short must show at start-up.
            self._buffers = [self._allocate(number) for number in range(len(sizes.layers))]
        self.slotless_steps = 0
        """Of rows that needed a slot, and stayed dense because none was free."""

    def forget(self) -> None:
        """For when the weights or the cache are new."""
        self.release(list(self.running))
        self.unjudged = {
            n: [] for n, x in enumerate(self.sizes.layers) if x.heads.is_fp8 and x.source is None
        }

    def fits_graph(self, rows: int, lengths: list[int]) -> bool:
        """Whether a graph of so many rows can decode these. Judging a layer reads the device."""
        return not self.unjudged and self.sizes.fits_launch(rows, lengths)

    def admit(self, name: str, tokens: int) -> Request:
        """The request's state, which is new if it is not running."""
        if name not in self.running:
            if len(self.running) == self.sizes.rows:
                raise RuntimeError(f"more than {self.sizes.rows} requests are running at once")
            self.running[name] = Request(heapq.heappop(self._free_short), tokens, self.no_prompt)
        return self.running[name]

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            if request := self.running.pop(name, None):
                free = self._free if request.slot < self.slots else self._free_short
                heapq.heappush(free, request.slot)

    def give_slot(self, request: Request) -> bool:
        """Whether the request has a slot for a selection now."""
        if request.slot < self.slots:
            return True
        if not self._free:
            if not self.slotless_steps:
                warnings.warn(
                    f"sfi_cuda has {self.slots} slots, and more long requests are running: the "
                    'others read all their tokens until one is free. Raise the option "slots".',
                    stacklevel=1,
                )
            self.slotless_steps += 1
            return False
        old, request.slot = request.slot, heapq.heappop(self._free)
        heapq.heappush(self._free_short, old)
        self.schedule.fast_left[request.slot].zero_()  # Assigning would wait for the device.
        for buffers in self._buffers:
            if (ring := buffers.get("exact_keys")) is not None:
                ring[request.slot] = ring[old]
        return True

    def layer(self, number: int, memory: Tensor) -> Layer:
        """After its start-up, an engine may keep fewer pages at the same address."""
        keys = self._layers[number].buffers.k_cache if number in self._layers else None
        if keys is None or (keys.data_ptr(), len(keys)) != (memory.data_ptr(), len(memory)):
            if number and not self._layers:  # In a graph, layer 0 runs the schedule.
                raise RuntimeError("the model runs its layers in another order than it made them")
            shape = self.sizes.layers[number]
            buffers = page_buffers(memory, self.config, shape.heads) | self._buffers[number]
            if shape.source is not None and shape.heads.is_fp8:
                buffers["exact_keys"] = self._buffers[shape.source]["exact_keys"]
            self._layers[number] = Layer(number, shape.heads, buffers)
        return self._layers[number]

    def _allocate(self, number: int) -> dict[str, Tensor]:
        buffers = {}
        for name, item in self.sizes.slot_items(self.sizes.layers[number]).items():
            count = self.slots + self.sizes.rows * (name == "exact_keys")
            room = Reservation(count, (item.size,), item.dtype, self.sizes.device)
            room.expect(self.slots)
            buffers[name] = item.view(room.array)
        return buffers
