"""Loads the extension, which registers `torch.ops.sfi_cuda.*`, and adds the fake kernels."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

try:
    from sfi_cuda import _C
except ImportError as error:
    raise ImportError(
        f"sfi_cuda's compiled extension does not load ({error}). It needs torch 2.11 or later, and "
        f"this is {torch.__version__}. To build it, run `pip install --no-build-isolation .` in "
        "sfi_cuda's source folder."
    ) from error

extension = _C

OP_NAMES = tuple(sorted(extension.op_names()))


def _overload(name: str) -> Any:
    return getattr(torch.ops.sfi_cuda, name).default


def _kernel(name: str) -> Callable[..., Any]:
    op = _overload(name)  # Naming it saves its look-up at each call.

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            if str(error) == extension.last_refusal():  # See csrc/torch/arguments.h.
                raise ValueError(str(error)) from None
            raise

    return call


kernels = SimpleNamespace(**{name: _kernel(name) for name in OP_NAMES})

# The private ops of an eager step. Their callers deal with gradients, so they skip autograd's
# fallback.
BOUND_OP_NAMES = ("_bind_layer", "_bind_plan", "_bound_layer_step")
_library = torch.library.Library("sfi_cuda", "IMPL")
for _name in (*BOUND_OP_NAMES, "_linear", "_prefill_attention"):
    for _key in ("Autograd", "ADInplaceOrView"):
        _library.impl(_name, torch.library.fallthrough_kernel, _key)
    setattr(kernels, _name, _kernel(_name))


def _register_fake(name: str) -> None:
    arguments = [argument.name for argument in _overload(name)._schema.arguments]

    def fake(*values: object) -> None:
        # The ops only write into their arguments, so there are no results to shape. But one meta
        # tensor among real ones also leads here, and must not pass for a finished call.
        pairs = zip(arguments, values, strict=False)
        devices = {key: value.device for key, value in pairs if isinstance(value, torch.Tensor)}
        first, expected = next(iter(devices.items()))
        for key, device in devices.items():
            if device != expected:
                raise ValueError(f"{key} is on device {device}, but {first} is on {expected}")

    torch.library.register_fake(f"sfi_cuda::{name}", fake)


for _name in OP_NAMES:
    _register_fake(_name)


def _linear_output(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    scale: torch.Tensor | None,
    is_dynamic: bool = False,
) -> torch.Tensor:
    for name, tensor in {"x": x, "weight": weight, "bias": bias, "scale": scale}.items():
        if tensor is not None and tensor.device.type != "cpu":
            raise ValueError(f"{name} must be on the CPU")
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


torch.library.register_fake("sfi_cuda::_linear", _linear_output)
