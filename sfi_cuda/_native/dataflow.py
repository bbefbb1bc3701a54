"""Lists the ops that a function runs, and which of them feeds which. It keeps no tensor alive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

Place = tuple[int, int]
"""An op's number, and that of one of its tensor arguments."""


class Value:
    """Stands for a plain tensor."""

    def __init__(self, tensor: Tensor, maker: Op | None = None) -> None:
        self.shape, self.stride, self.dtype = tensor.shape, tensor.stride(), tensor.dtype
        self.device, self.is_contiguous = tensor.device, tensor.is_contiguous()
        self.storage = StorageWeakRef(tensor.untyped_storage())
        self.memory = self.storage, tensor.storage_offset(), self.shape, self.stride, self.dtype
        """Equal for two views of the same numbers."""
        self.maker = maker
        self.first_use: Place | None = None


@dataclass(eq=False)
class Op:
    function: Any
    args: list[Any]
    """With a `Value` for each plain tensor, and None for any other tensor."""
    kwargs: dict[str, Any]
    result: Value | None = None
    """Only if it gives one new plain tensor."""

    @property
    def inputs(self) -> list[Value]:
        found: list[Value] = instances(Value, [*self.args, *self.kwargs.values()])
        return found


class BasicOps(TorchDispatchMode):
    """Splits composite ops for `take`. Only inference mode would leave them whole."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled under it, and guarding each op against that takes long."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_composite(op) and not any(x is not Tensor for x in types):
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs or {})
        return self.take(op, args, kwargs or {})

    def take(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class Dataflow(BasicOps):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.written: set[StorageWeakRef] = set()
        """The memory that some op has changed in place."""
        self._values = WeakIdKeyDictionary()

    def take(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        for place, x in enumerate(instances(Tensor, [*args, *kwargs.values()])):
            if is_plain(x):
                value = self._values.get(x) or self._values.setdefault(x, Value(x))
                value.first_use = value.first_use or (len(self.ops), place)
        keywords = {name: self._described(x) for name, x in kwargs.items()}
        self.ops.append(own := Op(op, self._described(args), keywords))
        if op._schema.is_mutable:
            self.written |= {x.storage for x in own.inputs}
        elif is_plain(result) and result not in self._values:
            own.result = self._values[result] = Value(result, own)
        return result

    def survivors(self) -> set[StorageWeakRef]:
        """The memory of the tensors that are still alive, such as the function's results."""
        return {x.storage for x in self._values.values()}

    def _described(self, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(self._described, x))
        return self._values.get(x) if isinstance(x, Tensor) else x


def is_plain(x: object) -> bool:
    return isinstance(x, Tensor) and type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided


def instances(kind: type, values: Sequence[Any]) -> list[Any]:
    """Those among an op's arguments or results, of which some are lists."""
    nested = (x if isinstance(x, list | tuple) else (x,) for x in values)
    return [x for part in nested for x in part if isinstance(x, kind)]


@cache
def _is_composite(op: Any) -> bool:
    """One that also has a kernel for CUDA, such as torch's fused RMS norm, stays whole."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(op.name(), _COMPOSITE) and not has_kernel(op.name(), "CUDA")
