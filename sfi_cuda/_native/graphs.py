"""Captures a function's work on a CUDA device, so that it can be replayed without the host."""

from __future__ import annotations

import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sfi_cuda._lock import LOCK

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_sampling_threads: list[int] = []
_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
# Before 2.13, a capture claims the random generator of the whole process.
_CLAIMS_GENERATOR = torch.__version__ < "2.13"


class CaptureError(Exception):
    """Its text completes the sentence "The step cannot be captured, because ..."."""


@contextmanager
def may_sample() -> Iterator[None]:
    """Tells captures that this thread may draw random numbers. It waits for one that is running."""
    with LOCK:
        _sampling_threads.append(thread := threading.get_ident())
    try:
        yield
    finally:
        _sampling_threads.remove(thread)


def capture(run: Callable[[], Any], device: torch.device) -> tuple[Callable[[], None], Any]:
    """Nothing runs. Returns what replays `run`, and its result, whose tensors each replay fills."""

    def guarded() -> Any:
        with _DeviceOnly(device):
            return run()

    # Hazard: autocast would keep casts that have not run, and serve them to eager steps.
    kept_casts = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        with LOCK, _without_garbage_collection():
            if _CLAIMS_GENERATOR and set(_sampling_threads) - {threading.get_ident()}:
                raise CaptureError("another thread is generating, which needs torch 2.13")
            return record(guarded, device)
    except CaptureError:
        raise
    except Exception as error:
        # A capture that fails in the driver keeps its claim, until another one ends.
        with suppress(Exception), LOCK:
            record(lambda: torch.zeros((), device=device), device)
        raise CaptureError(f"capturing it raised {type(error).__name__}: {error}") from error
    finally:
        torch.set_autocast_cache_enabled(kept_casts)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Hazard: the collector may destroy another graph, and CUDA then voids the capture."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def record(run: Callable[[], Any], device: torch.device) -> tuple[Callable[[], None], Any]:
    # cuBLAS keeps a workspace for each stream, which a graph's end may free. So no two graphs share
    # a stream while they live, and streams are used again.
    graph, idle = torch.cuda.CUDAGraph(), _idle_streams[device]
    stream = idle.pop() if idle else torch.cuda.Stream(device)
    weakref.finalize(graph, idle.append, stream)
    # A capture that fails to end does not restore the current stream, so the outer block does.
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream(device)),
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        result = run()
    return graph.replay, result


class _DeviceOnly(TorchDispatchMode):
    """Stops an op that needs the host before it reaches CUDA, where it would break the capture."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "aten":
            values = tree_leaves((args, kwargs))
            tensors = [x for x in values if isinstance(x, Tensor)]
            if reads_values(op, args) and any(x.device == self._device for x in tensors):
                raise CaptureError(f"it runs {op}, for which the host must read the device")
            # A single number on the CPU is an argument of the kernel, and needs no copy.
            places = [x.device for x in tensors if x.dim() or not x.is_cpu]
            places += [x for x in values if isinstance(x, torch.device)]
            for place in places:
                if place.type != self._device.type or place.index not in (None, self._device.index):
                    raise CaptureError(f"it runs {op} on {place} as well as on {self._device}")
        return op(*args, **kwargs)


def reads_values(op: Any, args: Any) -> bool:
    if op.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return op.overloadpacket is _aten.is_nonzero or not _READING_TAGS.isdisjoint(op.tags)
