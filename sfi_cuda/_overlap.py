"""Lets one layer's selection and packing run while the next layer computes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sfi_cuda import _device

# Layers that the side stream may fall behind before the main one waits for it.
_SLOTS = 4


@cache
def _side_stream(device: torch.device) -> Any:
    return _device.streams.Stream(device, priority=0)  # CUDA's lowest priority


class Overlap:
    """One step's ring of score buffers. On the CPU, or compiled, nothing overlaps.

    Hazard: torch's allocator knows only the stream that a tensor was made on. So whatever the side
    stream touches must stay alive until `join`; the step and the cache hold all of it.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[int, tuple[int, ...]], Tensor] = {}
        self._done: dict[int, Any] = {}
        self._slot = 0
        self._side: Any = None

    def scores(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """A buffer that no earlier selection still reads."""
        if _device.runs_ahead(like) and not torch.compiler.is_compiling():
            self._side = _side_stream(like.device)
            self._slot = (self._slot + 1) % _SLOTS
            if self._slot in self._done:
                self._main().wait_event(self._done[self._slot])
        key = (self._slot, shape)
        if key not in self._buffers:
            self._buffers[key] = like.new_empty(shape, dtype=torch.float32)
        return self._buffers[key]

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For the work that reads the last buffer. It starts after all that came before."""
        if self._side is None:
            yield
            return
        self._side.wait_stream(self._main())
        with _device.streams.stream(self._side):
            yield
        self._done[self._slot] = self._side.record_event()

    def join(self) -> None:
        if self._side is not None:
            self._main().wait_stream(self._side)

    def finish(self) -> None:
        """Joins, and gives the buffers back."""
        self.join()
        self._buffers.clear()

    def _main(self) -> Any:
        return _device.streams.current_stream(self._side.device)
