"""Records a function's work on the CPU, so that it can be replayed without its Python.

Every tensor of the recorded run stays alive, so views cost nothing. The tape has kernels only for
what gives torch's very bits, and the rest runs torch's own: different rounding would soon select
different tokens. So an op also runs on torch's threads wherever those can change its rounding.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sfi_cuda._native import dataflow, extension
from sfi_cuda._native.graphs import CaptureError, reads_values

_aten = torch.ops.aten
_DTYPES = {getattr(torch, name): code for name, code in extension.DTYPES.items()}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_MOST_NUMBERS = 1 << 16  # in an op of the tape's own. Beyond that, torch's threads are faster.
_GRAIN = 1 << 14  # Up to so many numbers, torch runs a pointwise op or a reduction on one thread.
_BOXED = {"Tensor": Tensor, "bool": bool, "int": int, "float": float, "str": str, "List[int]": list}
# These read a tensor's memory without an op that a dispatch mode would see.
_SILENT_READS = {Tensor.tolist, Tensor.numpy, Tensor.data_ptr, Tensor.__array__, Tensor.__dlpack__}
_ONLY_COMPARES = "compressed_tensors.offload.utils"  # It asks whether `to` has made a copy.


def capture(run: Callable[[], Any], room: int) -> tuple[Tape, Any]:
    """Runs `run`. Returns what replays it, and its result, whose tensors each replay fills.

    The tensors that it makes may take `room` bytes.
    """
    tape, kept_casts = Tape(room), torch.is_autocast_cache_enabled()
    try:
        # Hazard: a cast that autocast has kept from an earlier step would be no op of this one.
        torch.set_autocast_cache_enabled(False)
        with _RefuseSilentReads(), _Recorder(tape):
            return tape, run()
    except CaptureError:
        raise
    except Exception as error:
        raise CaptureError(f"recording it raised {type(error).__name__}: {error}") from error
    finally:
        torch.set_autocast_cache_enabled(kept_casts)


class Tape:
    def __init__(self, room: int) -> None:
        self.native, self._room = extension.Tape(), room
        self._alive: list[object] = []

    def __call__(self) -> None:
        # The casts of autocast are among the ops.
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            self.native.run()

    def add(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Takes an op that has just run."""
        name, inputs = op._opname, _tensors([*args, *kwargs.values()])
        outputs = _tensors([result])
        self._alive += inputs, outputs
        is_plain = all(map(_is_plain, (*inputs, *outputs)))
        new = [x for x in outputs if not _is_view(x, inputs)]
        self._room -= sum(x.numel() * x.element_size() for x in new)
        if self._room < 0:
            raise CaptureError("a recording would hold too much memory")
        is_only_a_view = outputs and not (new or op._schema.is_mutable)
        if is_only_a_view or name.startswith(("_bind_", "empty", "new_empty")):
            return
        if is_plain and len(outputs) == 1:
            if not inputs or name.startswith("new_") or name.endswith("_like"):
                self._alive.append(constant := result.clone())
                if self._elementwise("copy", result, constant):
                    return
            elif self._add_own(op, args, kwargs, result):
                return
        if not (is_plain and self._add_dispatch(op, args, kwargs, outputs)):
            self.native.add_call(partial(_call, op, args, kwargs, outputs))

    def _add_own(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], out: Tensor) -> bool:
        """Returns whether the tape has a kernel of its own for this call."""
        name = op._opname.removesuffix("_")
        if "out" in kwargs:
            return False
        if op.namespace == "sfi_cuda" and name == "_linear" and args[0].is_contiguous():
            addresses = (0 if x is None else x.data_ptr() for x in (*args[2:4], out))
            is_dynamic = any(args[4:])  # A default is left out.
            self.native.add_linear(_described(args[0]), _described(args[1]), *addresses, is_dynamic)
            return True
        if op.namespace != "aten":
            return False
        if name in ("_to_copy", "clone", "copy"):
            return self._elementwise("copy", out, args[name == "copy"])
        if name == "cat" and out.numel() <= _MOST_NUMBERS:
            dim, parts = args[1] if len(args) > 1 else 0, [x for x in args[0] if x.numel()]
            pairs = zip(out.split([x.shape[dim] for x in parts], dim), parts, strict=True)
            return bool(parts) and all(self._elementwise("copy", *pair) for pair in pairs)
        if kwargs or out.dtype not in _FLOATS:
            return False
        if name in ("add", "sub", "mul", "div") and len(args) == 2:
            return self._elementwise(name, out, *args)
        if name == "pow" and op._overloadname == "Tensor_Scalar" and args[1] == 2:
            return self._elementwise("mul", out, args[0], args[0])
        if op is _aten.pow.Tensor_Scalar and args[1] == -0.5 and args[0].dtype is torch.float32:
            return self._add_dispatch(_aten.rsqrt.default, args[:1], {}, [out])  # as torch does
        return name == "neg" and self._elementwise("mul", out, args[0], -1)

    def _elementwise(self, name: str, out: Tensor, a: Any, b: Any = 0) -> bool:
        tensors = [out, a, b] if isinstance(b, Tensor) else [out, a]
        if not isinstance(a, Tensor) or out.numel() > _MOST_NUMBERS or out.dim() > 5:
            return False
        dtypes = {x.dtype for x in tensors}
        if name == "copy":
            is_exact = len(dtypes) == 1 or dtypes.issubset(_FLOATS)
        else:  # Otherwise torch would round an operand first.
            is_exact = dtypes.issubset(_FLOATS) and (len(dtypes) == 1 or out.dtype is torch.float32)
        if not is_exact or any(x.dim() > out.dim() for x in tensors):
            return False
        number = 0.0 if isinstance(b, Tensor) else float(b)
        if name in ("add", "sub"):  # Unlike a factor, torch rounds it to the tensor's dtype.
            number = float(torch.tensor(number, dtype=out.dtype, device="cpu"))
        self.native.add_elementwise(name, list(map(_described, tensors)), number)
        return True

    def _add_dispatch(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Tensor]
    ) -> bool:
        """Returns whether torch's stable ABI can pass these arguments and results."""
        parameters, results = _signature(op)
        if results != len(outputs) or not (op._schema.is_mutable or all(map(_is_dense, outputs))):
            return False
        boxed = []
        for place, (name, kind, is_optional, default) in enumerate(parameters):
            x = args[place] if place < len(args) else kwargs.get(name, default)
            x = float(x) if kind is float and type(x) is int else x
            if x is not None and (kind is None or not isinstance(x, kind)):
                return False
            boxed.append((_described(x) if isinstance(x, Tensor) else x, is_optional))
        names = op._schema.name, op._schema.overload_name
        is_solo = _may_use_threads(op, [*_tensors([*args, *kwargs.values()]), *outputs])
        self.native.add_dispatch(*names, boxed, list(map(_described, outputs)), is_solo)
        return True


class _Recorder(dataflow.BasicOps):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def take(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kind = _kind_of(op)
        if kind == "view":
            return op(*args, **kwargs)
        if kind == "refused":
            raise CaptureError(f"it runs {op}, which draws random numbers or reshapes in place")
        if reads_values(op, args):
            raise CaptureError(f"it runs {op}, for which Python must read a tensor")
        result = op(*args, **kwargs)
        self._tape.add(op, args, kwargs, result)
        return result


class _RefuseSilentReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SILENT_READS and sys._getframe(1).f_globals.get("__name__") != _ONLY_COMPARES:
            raise CaptureError(f"it calls {func.__name__}, with which Python reads a tensor")
        return func(*args, **kwargs or {})


@cache
def _kind_of(op: Any) -> str:
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op._opname
    if is_random or torch.Tag.inplace_view in op.tags:
        return "refused"
    return "view" if op.is_view else "plain"


@cache
def _signature(op: Any) -> tuple[list[tuple[str, Any, bool, object]], int | None]:
    """Each parameter's name, Python type, whether it is optional, and default. Then how many
    results there are, if all are tensors."""
    parameters = []
    for x in op._schema.arguments:
        is_optional = isinstance(x.real_type, torch.OptionalType)
        kind = x.real_type.getElementType() if is_optional else x.real_type
        is_symbolic = "SymInt" in repr(kind) or "SymInt" in str(op._schema)
        parameters.append(
            (x.name, None if is_symbolic else _BOXED.get(str(kind)), is_optional, x.default_value)
        )
    returns = op._schema.returns
    return parameters, len(returns) if all(str(x.type) == "Tensor" for x in returns) else None


def _may_use_threads(op: Any, tensors: list[Tensor]) -> bool:
    """Such an op must get torch's threads, as in an eager step, and not run inside the tape's team.

    Its rounding can depend on them. Attention, for one, aligns each thread's buffer differently,
    and MKL's products then take another path.
    """
    if op.namespace == "sfi_cuda":
        return False
    is_simple = torch.Tag.pointwise in op.tags or op._opname in ("mean", "sum")
    return not is_simple or any(x.numel() > _GRAIN for x in tensors)


def _call(op: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Tensor]) -> None:
    for recorded, new in zip(outputs, _tensors([op(*args, **kwargs)]), strict=True):
        if new is not recorded:
            recorded.copy_(new)


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return dataflow.instances(Tensor, values)


def _is_plain(x: Tensor) -> bool:
    return dataflow.is_plain(x) and x.is_cpu and x.dtype in _DTYPES and not x.is_neg()


def _is_view(x: Tensor, inputs: list[Tensor]) -> bool:
    return any(torch._C._is_alias_of(x, other) for other in inputs)  # type: ignore[attr-defined]


def _is_dense(x: Tensor) -> bool:
    return x.nbytes == x.untyped_storage().nbytes()


def _described(x: Tensor) -> tuple[int, int, Sequence[int], Sequence[int]]:
    return x.data_ptr(), _DTYPES[x.dtype], x.shape, x.stride()
