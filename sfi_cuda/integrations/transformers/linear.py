"""Sends a pass's linear layers to the CPU kernels, wherever those are faster than torch."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from sfi_cuda._native import device as _device
from sfi_cuda._native import extension, kernels
from sfi_cuda.integrations.transformers.shortcuts import has_users_mode

_LINEAR = torch._C._nn.linear  # A user's replacement of F.linear either calls this, or is obeyed.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class LinearMode(TorchFunctionMode):
    """It changes no module, and belongs to the thread that enters it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs:
            return func(*args, **kwargs)
        return _linear(*args) if func is _LINEAR else func(*args)


def faster_linears(tokens: object, is_wanted: bool) -> AbstractContextManager[object]:
    """A `LinearMode`, unless one is active already, or a mode of the user's must see each call."""
    if not (is_wanted and isinstance(tokens, Tensor)):
        return nullcontext()
    if torch.compiler.is_compiling() or _device.is_async_device(tokens) or has_users_mode():
        return nullcontext()
    is_active = any(type(mode) is LinearMode for mode in _get_current_function_mode_stack())
    return nullcontext() if is_active else LinearMode()


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if torch.compiler.is_compiling() or not _is_plain_call(x, weight, bias):
        return _LINEAR(x, weight, bias)
    numbers, scale = (weight, None) if type(weight) is nn.Parameter else _int8_weights(weight)
    if numbers is None or not (numbers.is_cpu and numbers.layout is torch.strided):
        return _LINEAR(x, weight, bias)
    fits = numbers.dim() == 2 and numbers.shape[1] == x.shape[-1] and numbers.is_contiguous()
    fits = fits and (bias is None or bias.shape == numbers.shape[:1])
    fits = fits and (scale is not None or numbers.dtype is x.dtype)
    # torchao rounds activations more coarsely, so it gets no such product, even if it is faster.
    is_dynamic = getattr(weight, "act_quant_kwargs", None) is not None
    if x.numel() > extension.STREAMED_ROWS * x.shape[-1] and not is_dynamic:
        fits = fits and not _torch_is_faster(numbers.dtype)
    return (
        kernels._linear(x, numbers, bias, scale, is_dynamic) if fits else _LINEAR(x, weight, bias)
    )


def _torch_is_faster(dtype: torch.dtype) -> bool:
    """For many rows. torch's fp32 product comes from MKL, which leaves AVX-512 unused on AMD."""
    is_mkl_faster = dtype is torch.float32 and not extension.IS_AMD_AVX512
    return is_mkl_faster or _device.torch_multiplies_faster(dtype)


def _is_plain_call(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether nothing but the product itself is asked for."""
    return (
        type(x) is Tensor
        and x.is_cpu
        and x.dtype in _DTYPES
        and x.dim() > 0
        and x.numel() > 0
        and (
            bias is None
            or (type(bias) is nn.Parameter and bias.dtype is x.dtype and bias.is_contiguous())
        )
        and not (
            torch.is_grad_enabled()
            and any(t.requires_grad for t in (x, weight, bias) if t is not None)
        )
        and forward_ad._current_level < 0
        and not torch.is_autocast_enabled("cpu")
        and not (torch._C._len_torch_dispatch_stack() and has_users_mode())
    )


def _int8_weights(weight: Any) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The integers and scales of torchao's int8 weights, if each output has a scale."""
    kind = type(weight)
    if (
        kind.__name__ == "Int8Tensor"
        and kind.__module__.startswith("torchao.")
        and (weight.act_quant_kwargs is None or _scales_each_token(weight))
        and getattr(weight, "act_pre_scale", None) is None
        and weight.scale.shape == (len(weight.qdata), 1)
        and weight.scale.is_contiguous()
    ):
        return weight.qdata, weight.scale.float()
    return None, None


def _scales_each_token(weight: Any) -> bool:
    """As `Int8DynamicActivationInt8WeightConfig` does by default."""
    own = weight.act_quant_kwargs
    is_default = type(own.granularity).__name__ == "PerRow" and own.mapping_type.name == "SYMMETRIC"
    return is_default and weight.act_quant_scale is None
