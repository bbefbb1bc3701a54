"""Linear layers of a decode step on the CPU, where torch reads weights far below bandwidth."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sfi_cuda._native import kernels
from sfi_cuda.integrations.transformers._override import Override

# Beyond this, arithmetic is the limit, and torch's matrix products do it better.
_MOST_ROWS = 16
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Place = tuple[nn.Module, str]
"""A module's parent, and its name there."""


class _Running(threading.local):
    linears: weakref.ref[Linears] | None = None
    """Those of the model whose decode step this thread runs."""


_running = _Running()


class Linears:
    """A model's plain linear layers. They use the kernel from `begin` until `end`, or its head."""

    def __init__(self, model: Any, decoder: nn.Module) -> None:
        head = model.get_output_embeddings()
        inside = {*decoder.modules(), head}
        self.places = {x: place for x, place in _plain_linears(model) if x in inside}
        self.overrides = [StreamWeights(x, x is head) for x in self.places]

    def begin(self) -> None:
        _running.linears = None if torch.is_autocast_enabled("cpu") else weakref.ref(self)

    @staticmethod
    def end() -> None:
        _running.linears = None


def _plain_linears(parent: nn.Module) -> Iterator[tuple[nn.Module, Place]]:
    if hasattr(parent, "base_layer"):  # This is one of PEFT's adapters.
        return
    for name, child in parent.named_children():
        if type(child) is not nn.Linear:
            yield from _plain_linears(child)
        elif "forward" not in vars(child):
            yield child, (parent, name)


class StreamWeights(Override):
    """A layer can be hooked, adapted, quantized or moved at any time, so each call checks again."""

    def __init__(self, linear: nn.Module, is_head: bool) -> None:
        super().__init__(linear, "forward")
        self._is_head = is_head

    def __call__(self, input: Tensor) -> Any:
        if torch.compiler.is_compiling() or not (
            linears := _running.linears and _running.linears()
        ):
            return self.stock(input)
        if self._is_head:
            _running.linears = None
        layer, state = self.owner, vars(self.owner)
        parent, name = linears.places.get(layer, (layer, ""))
        weight, bias = state["_parameters"].get("weight"), state["_parameters"].get("bias")
        scale = None
        if type(weight) is not nn.Parameter:
            weight, scale = _int8_weights(weight)
        if (
            weight is not None
            and type(layer) is nn.Linear
            and parent._modules.get(name) is layer
            and state.get("forward") is self
            and not (state["_forward_hooks"] or state["_forward_pre_hooks"])
            and type(input) is Tensor
            and input.is_cpu
            and (dtype := input.dtype) in _DTYPES
            and 0 < input.numel() <= _MOST_ROWS * input.size(-1)
            and (weight.dtype is dtype or scale is not None)
            and weight.is_cpu
            and weight.is_contiguous()
            and (
                "bias" in state["_parameters"]
                if bias is None
                else type(bias) is nn.Parameter and bias.dtype is dtype and bias.is_contiguous()
            )
            and not (
                torch.is_grad_enabled()
                and any(x.requires_grad for x in (input, *layer.parameters()))
            )
        ):
            return kernels._linear(input, weight, bias, scale)
        return self.stock(input)

    def remove(self) -> None:
        # accelerate's hooks wrap the `forward` that they find, and must stay.
        if vars(self.owner).get("forward") is self:
            super().remove()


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
