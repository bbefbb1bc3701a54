"""Runs the CUDA source, and the Python that drives it, without a GPU. See docs/testing.md."""

import contextlib
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sfi_cuda._native import BOUND_OP_NAMES, OP_NAMES, device, faults, graphs, kernels
from sfi_cuda._selftest import check

try:
    from emulator import _emulator as machine
except ImportError:
    machine = None

H100 = {"multiprocessors": 132, "shared_bytes": 228 << 10}
SMALLEST = {"multiprocessors": 3, "shared_bytes": 100 << 10}


def _run(name, *args):
    if any(torch.is_tensor(x) and x.is_meta for x in args):
        return getattr(torch.ops.sfi_cuda, name)(*args)
    machine.forget_allowed()
    return getattr(torch.ops.sfi_emulated, name)(*args)


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it freezes each op with its addresses and its numbers, and writes nothing.

    Our own ops are frozen as their launches.
    """

    def __init__(self):
        super().__init__()
        self._steps = []
        self.signature = []
        """Equal for two captures that did the same work on tensors of the same shapes."""
        self.inputs, self._own = set(), set()
        """The addresses that it uses and has not allocated."""

    @classmethod
    def record(cls, run, device):
        # transformers asks this, and then skips its own checks of a tensor's values.
        capturing = mock.patch("torch.cuda.is_current_stream_capturing", return_value=True)
        with capturing, cls() as graph:
            result = run()
        return graph.replay, result

    def replay(self):
        with torch.autocast("cpu", enabled=False):  # The casts are among the frozen ops.
            for step in self._steps:
                step()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # It keeps the memory, but like a real graph none of the caller's tensor objects.
        frozen = _aliases((args, kwargs or {}))
        call = partial(op, *frozen[0], **frozen[1])
        self.inputs |= _addresses((args, kwargs)) - self._own
        self.signature.append((op, tree_map_only(torch.Tensor, _layout, (args, kwargs))))
        if op.namespace == "sfi_emulated":
            machine.begin_capture()
            try:
                result = call()
            finally:
                launches = machine.end_capture()
            self._steps.append(launches.replay)
            self.signature.append(launches.shapes)
        elif op._schema.is_mutable:
            self._steps.append(call)
            return (kwargs or {}).get("out", args[0])
        else:
            result = call()
            if not _addresses(result) <= _addresses(args):  # A view needs no replay.
                targets = _aliases(result)
                self._steps.append(lambda: _copy(targets, call()))
                _poison(result)
        self._own |= _addresses(result) - self.inputs
        return result


def _tensors(tree):
    return [x for x in tree_leaves(tree) if torch.is_tensor(x)]


def _aliases(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


def _addresses(tree):
    return {x.untyped_storage().data_ptr() for x in _tensors(tree)}


def _layout(x):
    return x.dtype, x.shape, x.stride()


def _poison(tree):
    for x in _tensors(tree):
        if x.is_floating_point():
            x.fill_(torch.nan)


def _copy(targets, sources):
    for target, source in zip(_tensors(targets), _tensors(sources), strict=True):
        target.copy_(source)


@contextlib.contextmanager
def emulating(multiprocessors=4, shared_bytes=228 << 10, seed=0, counting=False, without=""):
    """Inside, sfi_cuda takes CPU tensors for CUDA tensors. `without` names a fence or an atomic."""
    settings = machine.settings
    settings.multiprocessors, settings.shared_bytes = multiprocessors, shared_bytes
    settings.seed, settings.counting = seed, counting
    settings.lists_sites, settings.removed_site = False, without
    machine.take_counts()
    with (
        mock.patch.multiple(kernels, **{n: partial(_run, n) for n in OP_NAMES + BOUND_OP_NAMES}),
        mock.patch.object(graphs, "record", Graph.record),
        mock.patch.object(device, "is_async_device", lambda tensor: tensor.is_cpu),
        mock.patch.object(device, "multiprocessors", return_value=multiprocessors),
        mock.patch.object(faults, "_flags", {}),
    ):
        try:
            yield
        finally:
            check.check_once.cache_clear()
