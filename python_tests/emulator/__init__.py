"""Runs the CUDA source, and the Python that drives it, without a GPU. See docs/testing.md."""

import contextlib
from collections import deque
from unittest import mock

import torch

from sfi_cuda._core import overlap
from sfi_cuda._native import OP_NAMES, device, faults, kernels
from sfi_cuda._selftest import check

try:
    from emulator import _emulator as machine
except ImportError:
    machine = None

H100 = {"multiprocessors": 132, "shared_bytes": 228 << 10}
SMALLEST = {"multiprocessors": 3, "shared_bytes": 100 << 10}


class Stream:
    """Holds its work back until another stream waits for it."""

    def __init__(self, device, priority=0):
        self.device, self.queue, self.done = device, deque(), 0
        self.longest_queue = self.launched = self.has_seen = 0

    def record_event(self):
        return self, self.done + len(self.queue)

    def wait_event(self, event):
        other, count = event
        other.longest_queue = max(other.longest_queue, len(other.queue))
        while other.done < count:
            other.queue.popleft()()
            other.done += 1

    def wait_stream(self, other):
        self.wait_event(other.record_event())
        self.has_seen = other.launched


class Runtime:
    """Stands in for `torch.cuda`'s streams and for `torch.ops.sfi_cuda`."""

    Stream = Stream

    def __init__(self):
        self.main = self.current = Stream(torch.device("cpu"))

    def current_stream(self, device):
        return self.current

    @contextlib.contextmanager
    def stream(self, side):
        with mock.patch.object(self, "current", side):
            yield

    def __getattr__(self, name):
        def run(*args):
            if any(torch.is_tensor(x) and x.is_meta for x in args):
                return getattr(torch.ops.sfi_cuda, name)(*args)
            machine.forget_allowed()
            getattr(torch.ops.sfi_emulated, name)(*args)

        def enqueue(*args):
            if self.current is self.main:
                self.main.launched += 1
                return run(*args)
            assert self.current.has_seen == self.main.launched, "a side stream may start too early"
            self.current.queue.append(lambda: run(*args))

        return enqueue


@contextlib.contextmanager
def emulating(multiprocessors=4, shared_bytes=228 << 10, seed=0, counting=False):
    """Inside, sfi_cuda takes CPU tensors for CUDA tensors."""
    settings, runtime = machine.settings, Runtime()
    settings.multiprocessors, settings.shared_bytes = multiprocessors, shared_bytes
    settings.seed, settings.counting = seed, counting
    machine.take_counts()
    with (
        mock.patch.multiple(kernels, **{name: getattr(runtime, name) for name in OP_NAMES}),
        mock.patch.object(device, "streams", runtime),
        mock.patch.object(device, "is_async_device", lambda tensor: tensor.is_cpu),
        mock.patch.object(faults, "_flags", {}),
    ):
        try:
            yield
        finally:
            overlap._side_stream.cache_clear()
            check.check_once.cache_clear()
