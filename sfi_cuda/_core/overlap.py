"""Lets one layer's selection and packing run while the next layer computes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sfi_cuda._native import device as _device

# Layers that the side stream may fall behind before the main one waits for it.
_RING = 4


@cache
def _side_stream(device: torch.device) -> Any:
    return _device.streams.Stream(device, priority=0)  # CUDA's lowest priority


class Overlap:
    """One step's ring of score buffers, and the side stream that reads them.

    Hazard: torch's allocator knows only the stream that a tensor was made on. So whatever the side
    stream touches must stay alive until `join`; the step and the cache hold all of it.
    """

    def __init__(self, device: torch.device) -> None:
        self._buffers: dict[tuple[int, tuple[int, ...]], Tensor] = {}
        self._done: dict[int, Any] = {}
        self._place = 0
        self._side = _side_stream(device)

    def scores(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """A buffer that no earlier selection still reads."""
        self._place = (self._place + 1) % _RING
        if self._place in self._done:
            self._main().wait_event(self._done[self._place])
        key = (self._place, shape)
        if key not in self._buffers:
            self._buffers[key] = like.new_empty(shape, dtype=torch.float32)
        return self._buffers[key]

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Runs the work that reads the last buffer on the side stream, after all earlier work."""
        self._side.wait_stream(self._main())
        with _device.streams.stream(self._side):
            yield
        self._done[self._place] = self._side.record_event()

    def join(self) -> None:
        """Makes the main stream wait for the side stream, and gives the buffers back."""
        self._main().wait_stream(self._side)
        self._buffers.clear()

    def _main(self) -> Any:
        return _device.streams.current_stream(self._side.device)
