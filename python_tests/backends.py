"""The back ends that the kernel suite runs on. Tests make CPU tensors and call `backend.ops`."""

import contextlib
import functools
from unittest import mock

import emulator
import pytest
import torch
from torch.utils._pytree import tree_map_only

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


class MirroredOps(PoisonedOps):
    """Copies the arguments to a device, strides and all, and whatever the op wrote back again."""

    def __init__(self, device):
        self.device = device

    def _call(self, op, *args, **kwargs):
        storages, originals = {}, {}

        def there(x):
            storage = x.untyped_storage()
            if not x.is_cpu or storage.nbytes() > 2**30:  # made on the device by its test
                return x
            here = torch.empty(0, dtype=torch.uint8).set_(storage)
            _, copy = storages.setdefault(
                storage.data_ptr(), (here, here.to(self.device, copy=True))
            )
            view = copy.new_empty(0, dtype=x.dtype)
            view.set_(copy.untyped_storage(), x.storage_offset(), x.shape, x.stride())
            originals[id(view)] = x
            return view.requires_grad_(x.requires_grad)

        def layer_there(layer):
            return ops.Layer(*tree_map_only(torch.Tensor, there, list(vars(layer).values())))

        args, kwargs = tree_map_only(torch.Tensor, there, (args, kwargs))
        args, kwargs = tree_map_only(ops.Layer, layer_there, (args, kwargs))
        try:
            result = super()._call(op, *args, **kwargs)
        finally:
            for here, copy in storages.values():
                here.copy_(copy)
        return tree_map_only(torch.Tensor, lambda x: originals.get(id(x), x).cpu(), result)


def among_poison(tensor):
    """A copy at an odd address, so that a read past either end spoils the result."""
    memory = poison(tensor.new_empty(tensor.numel() + 129))
    return memory[1:-128].view_as(tensor).copy_(tensor)


class Cpu:
    device = torch.device("cpu")
    ops = PoisonedOps()
    defers_errors = False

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


class Cuda:
    device = torch.device("cuda")
    ops = MirroredOps(device)
    defers_errors = True

    def __str__(self):
        return "cuda"

    @contextlib.contextmanager
    def active(self):
        yield
        ops.check_faults()

    @staticmethod
    def capture(run):
        """Returns what replays `run`'s kernels."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        return graph.replay


class Emulated(Cuda):
    device = torch.device("cpu")
    ops = MirroredOps(device)

    def __str__(self):
        return "emulated"

    @contextlib.contextmanager
    def active(self):
        with emulator.emulating(), super().active():
            yield

    @staticmethod
    def capture(run):
        emulator.machine.begin_capture()
        try:
            run()
        finally:
            graph = emulator.machine.end_capture()
        return graph.replay


needs_emulator = pytest.mark.skipif(
    emulator.machine is None, reason="the emulator is built by scripts/test, where there is nvcc"
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

CUDA_BACKENDS = [pytest.param(Emulated(), marks=[needs_emulator, pytest.mark.emulated])]
if torch.cuda.is_available():
    CUDA_BACKENDS.append(pytest.param(Cuda(), marks=pytest.mark.gpu))
# VNNI changes only the integer products of linear layers, which have their own tests.
BACKENDS = [*(Cpu(x) for x in _C.available_isas() if not x.endswith("_vnni")), *CUDA_BACKENDS]
