"""The back ends that the kernel suite runs on. Tests make CPU tensors and call `backend.ops`."""

import contextlib
import functools
from unittest import mock

import torch

from sfi_cuda import _C, ops


def poison(tensor):
    return tensor.fill_(float("nan") if tensor.is_floating_point() else 0x7B)


class PoisonedOps:
    """`sfi_cuda.ops`, with garbage in every tensor that it allocates for a result."""

    def __getattr__(self, name):
        return functools.partial(self._call, getattr(ops, name))

    @staticmethod
    def _call(op, *args, **kwargs):
        new_empty = torch.Tensor.new_empty
        with mock.patch("torch.Tensor.new_empty", lambda *a, **k: poison(new_empty(*a, **k))):
            return op(*args, **kwargs)


class Cpu:
    ops = PoisonedOps()

    def __init__(self, isa):
        self.isa = isa

    def __str__(self):
        return f"cpu-{self.isa}"

    @contextlib.contextmanager
    def active(self):
        before = _C.get_isa()
        _C.set_isa(self.isa)
        try:
            yield
        finally:
            _C.set_isa(before)


BACKENDS = [Cpu(isa) for isa in _C.available_isas()]
