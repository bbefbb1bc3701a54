"""Linear layers of a decode step on the CPU, where torch reads weights far below bandwidth.

Their `forward` is replaced only while the step runs. Accelerate and PEFT would wrap or copy one
that stayed, and torch.compile would compile each layer anew.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from sfi_cuda._native import kernels

# Beyond this, arithmetic is the limit, and torch's matrix products do it better.
_MOST_ROWS = 16
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Thread(threading.local):
    is_decoding = False


_thread, _lock = _Thread(), threading.RLock()


class _Loan:
    """Replaces the `forward` of some layers for as long as any thread needs it."""

    def __init__(self) -> None:
        self._threads: set[int] = set()
        self._forwards: list[tuple[nn.Module, Any]] = []

    def begin(self, find: Callable[[], list[nn.Linear]], forward: Callable[..., Any]) -> None:
        with _lock:
            if not self._threads:
                self._forwards = [(x, MethodType(forward, x)) for x in find()]
            self._threads.add(threading.get_ident())
            for layer, method in self._forwards:
                vars(layer).setdefault("forward", method)

    def end(self, is_for_all: bool = False) -> bool:
        """Returns whether this thread had begun."""
        with _lock:
            had_begun = threading.get_ident() in self._threads
            self._threads -= self._threads if is_for_all else {threading.get_ident()}
            if not self._threads:
                for layer, method in self._forwards:
                    if vars(layer).get("forward") is method:
                        del vars(layer)["forward"]
                self._forwards = []
        return had_begun


class Linears:
    """Sends a model's plain linear layers to the kernel."""

    def __init__(self, model: Any, decoder: nn.Module) -> None:
        self._model, self._decoder = model, decoder
        self._inside, self._head = _Loan(), _Loan()

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Covers the decoder's pass, and the one call of the head that follows it."""
        try:
            self._inside.begin(partial(plain_linears, self._decoder), _stream)
            _thread.is_decoding = True
            yield
        finally:
            _thread.is_decoding = False
            self._inside.end()
        self._head.begin(self._find_head, partial(_stream_once, self._head))

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Puts the kernel into the graph of a static step.

        Dynamo ignores a `forward` that the trace replaces, and under a torch function mode it
        fails on `Tensor.unflatten`. It only records the assignment below, so no other code sees it.
        """
        functional: Any = nn.functional
        stock, layers = functional.linear, {x.weight: x for x in plain_linears(self._decoder)}

        def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
            is_plain = weight in layers and layers[weight].bias is bias
            output = _stream(layers[weight], input, is_traced=True) if is_plain else None
            return stock(input, weight, bias) if output is None else output

        try:
            functional.linear = linear
            yield
        finally:
            functional.linear = stock

    def release(self, is_for_all: bool = False) -> None:
        """A step may have been interrupted, and a caller of the decoder never reaches the head."""
        self._inside.end(is_for_all)
        self._head.end(is_for_all)

    def _find_head(self) -> list[nn.Linear]:
        head = self._model.get_output_embeddings()
        return [head] if type(head) is nn.Linear and plain_linears(nn.ModuleList([head])) else []


def plain_linears(root: nn.Module) -> list[nn.Linear]:
    """Leaves out whatever is compiled, offloaded or adapted, with all that it contains."""
    found, modules = [], list(root._modules.values())
    for module in modules:
        if module is None:
            continue
        state = vars(module)
        if "forward" in state or state.get("_compiled_call_impl"):
            continue
        if type(module) is not nn.Linear:
            if "base_layer" not in state["_modules"]:  # PEFT's adapters have one.
                modules += state["_modules"].values()
        elif not (state["_forward_hooks"] or state["_forward_pre_hooks"]):
            found.append(module)
    return found


def _stream_once(loan: _Loan, layer: nn.Linear, input: Tensor) -> Any:
    return _stream(layer, input, not torch.compiler.is_compiling() and loan.end())


def _stream(
    layer: nn.Linear, input: Tensor, is_decoding: bool = False, is_traced: bool = False
) -> Any:
    """In a traced step, it returns None where torch must do the product."""
    if not is_traced and (
        torch.compiler.is_compiling() or not (is_decoding or _thread.is_decoding)
    ):
        return type(layer).forward(layer, input)
    parameters = layer._parameters
    weight: Tensor | None = parameters.get("weight")
    bias, scale = parameters.get("bias"), None
    if type(weight) is not nn.Parameter:
        weight, scale = _int8_weights(weight)
    if (
        weight is not None
        and type(input) is Tensor
        and input.is_cpu
        and (dtype := input.dtype) in _DTYPES
        and 0 < input.numel() <= _MOST_ROWS * input.size(-1)
        and (weight.dtype is dtype or scale is not None)
        and weight.is_cpu
        and weight.is_contiguous()
        and (
            "bias" in parameters
            if bias is None
            else type(bias) is nn.Parameter and bias.dtype is dtype and bias.is_contiguous()
        )
        and not torch.is_autocast_enabled("cpu")
        and unpack_dual(input).tangent is None
        and not (
            torch.is_grad_enabled() and any(x.requires_grad for x in (input, *layer.parameters()))
        )
    ):
        return kernels._linear(input, weight, bias, scale)
    return None if is_traced else type(layer).forward(layer, input)


def _int8_weights(weight: Any) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The integers and scales of torchao's `Int8WeightOnlyConfig`, if each output has a scale."""
    kind = type(weight)
    if (
        kind.__name__ == "Int8Tensor"
        and kind.__module__.startswith("torchao.")
        and weight.act_quant_kwargs is None
        and getattr(weight, "act_pre_scale", None) is None
        and weight.scale.shape == (len(weight.qdata), 1)
        and weight.scale.is_contiguous()
    ):
        return weight.qdata, weight.scale.float()
    return None, None
