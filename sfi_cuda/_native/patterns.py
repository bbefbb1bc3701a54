"""The runs of small ops that one or two kernels can replace: norms, rotations and activations.

Each pattern is found from its last op's result. The kernels round less often than the ops did.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_cuda._native import kernels
from sfi_cuda._native.dataflow import Value

_aten = torch.ops.aten
_FLOATS = {torch.float32, torch.bfloat16, torch.float16}
_WIDEST_HEAD = 512
_GELU = math.sqrt(8 / math.pi)

Tensors = dict[Hashable, Tensor]
"""The tensor of each input, and whatever a replacement keeps for the later ones of its step."""


class Replacement(NamedTuple):
    inputs: list[Value]
    run: Callable[[Tensors], Tensor]


def replacement_for(result: Value) -> Replacement | None:
    if result.dtype not in _FLOATS or not (result.is_contiguous and result.shape):
        return None
    return _rms_norm(result) or _rotation(result) or _gated_activation(result)


def _arguments(x: Any, op: Any, **kwargs: Any) -> list[Any]:
    """Those with which this op made `x`, or none."""
    maker = x.maker if isinstance(x, Value) else None
    return maker.args if maker and maker.function is op and maker.kwargs == kwargs else []


def _factors(x: Value) -> list[tuple[Value, Value]]:
    """Of a product of two tensors, in both orders."""
    match _arguments(x, _aten.mul.Tensor):
        case [Value() as a, Value() as b]:
            return [(a, b), (b, a)]
    return []


def _before_cast(x: Value) -> Value:
    place = {"layout": torch.strided, "device": x.device}  # as `type_as` gives it
    for others in ({}, place):
        match _arguments(x, _aten._to_copy.default, dtype=x.dtype, **others):
            case [Value() as source] if {source.dtype, x.dtype} <= _FLOATS:
                return source if source.device == x.device else x
    return x


def _in_dtype(x: Value, dtype: torch.dtype) -> Value | None:
    return next((own for own in (x, _before_cast(x)) if own.dtype == dtype), None)


def _rms_norm(result: Value) -> Replacement | None:
    """`x * rsqrt(mean(x^2) + eps)`, perhaps times `weight` or `1 + weight`, with casts between."""
    product, width = _before_cast(result), result.shape[-1]
    for normed, scale in [(product, None), *_factors(product)]:
        found = _normed(_before_cast(normed))
        if not (found and (x := _in_dtype(found[0], result.dtype)) and x.shape == result.shape):
            continue
        addends = _arguments(scale, _aten.add.Tensor)
        adds_one = addends[1:] == [1] and addends[0] is not None
        weight = scale and _in_dtype(addends[0] if adds_one else scale, result.dtype)
        if scale is None or (weight and weight.shape == (width,)):
            return _norm_of(x, found[1], weight, adds_one)
    return None


def _normed(product: Value) -> tuple[Value, float] | None:
    """Its `x` and its `eps`."""
    for x, inverse in _factors(product):
        power = _arguments(inverse, _aten.pow.Tensor_Scalar)
        root = power[:1] if power[1:] == [-0.5] else _arguments(inverse, _aten.rsqrt.default)
        match _arguments(next(iter(root), None), _aten.add.Tensor):
            case [variance, float(eps)]:
                mean = _arguments(variance, _aten.mean.dim)
                is_last = mean[1:] == [[-1], True]
                if is_last and _arguments(mean[0], _aten.pow.Tensor_Scalar) == [x, 2]:
                    return x, eps
    return None


def _norm_of(x: Value, eps: float, weight: Value | None, adds_one: bool) -> Replacement:
    def run(tensors: Tensors) -> Tensor:
        factor = None if weight is None or adds_one else tensors[weight]
        normed = torch.rms_norm(tensors[x].contiguous(), x.shape[-1:], factor, eps)
        # In 16 bits, 1 + weight would lose most of a small weight's digits.
        return normed.addcmul(normed, tensors[weight]) if adds_one else normed

    return Replacement([x, *filter(None, [weight])], run)


def _rotation(result: Value) -> Replacement | None:
    """A rotary embedding multiplies each head by a matrix that all heads and layers share.

    Running its ops on the identity gives that matrix, whichever channels a model pairs.
    """
    if len(result.shape) != 4 or result.shape[2] != 1:
        return None
    sources: set[Value] = set()
    coefficients: list[Value] = []
    formula = _formula(result, sources, coefficients)
    x, *others = sources
    batch, width = result.shape[0], x.shape[3]
    if others or len(coefficients) < 2 or width > _WIDEST_HEAD:
        return None

    def run(tensors: Tensors) -> Tensor:
        if (formula, batch) not in tensors:
            identity = torch.eye(width, dtype=x.dtype, device=x.device).expand(batch, 1, -1, -1)
            given = {x: identity} | {own: tensors[own] for own in coefficients}
            tensors[formula, batch] = _run_again(result, given)[:, 0]
        return torch.bmm(tensors[x][:, :, 0], tensors[formula, batch])

    return Replacement([x, *coefficients], run)


def _formula(x: Value, sources: set[Value], coefficients: list[Value]) -> Hashable:
    """Follows ops that are linear in a head's channels, and collects what they start from."""
    parts: list[Any] = []
    constants: Hashable = None
    op = x.maker if x.maker and not x.maker.kwargs else None
    match op and (op.function, *op.args):
        case (_aten.neg.default | _aten.add.Tensor | _aten.sub.Tensor, *terms):
            parts = terms
        case (_aten.cat.default, terms, 3 | -1):
            parts = terms
        case (_aten.slice.Tensor, whole, 3 | -1, *span):
            parts, constants = [whole], tuple(span)
        case (_aten.mul.Tensor, term, Value() as factor):
            if factor.shape[1:] == (1, 1, x.shape[3]) and factor.dtype == x.dtype:
                parts, constants = [term], factor
    is_alike = (isinstance(own, Value) and _has_same_heads(own, x) for own in parts)
    if not (op and parts and all(is_alike)):
        sources.add(x)
        return x.shape[3]
    if isinstance(constants, Value):
        coefficients.append(constants)
        constants = constants.memory
    return op.function, constants, *(_formula(own, sources, coefficients) for own in parts)


def _has_same_heads(a: Value, b: Value) -> bool:
    return len(a.shape) == 4 and a.shape[:3] == b.shape[:3] and a.dtype == b.dtype


def _run_again(x: Any, given: dict[Value, Tensor]) -> Any:
    if isinstance(x, list):
        return [_run_again(own, given) for own in x]
    if not isinstance(x, Value):
        return x
    if x in given:
        return given[x]
    assert x.maker is not None
    return x.maker.function(*_run_again(x.maker.args, given))


def _gated_activation(result: Value) -> Replacement | None:
    """`silu(gate) * up`, or the same with GELU."""
    for active, up in _factors(result):
        silu = _arguments(active, _aten.silu.default)
        (gate,) = silu or _arguments(active, _aten.gelu.default, approximate="tanh") or [None]
        is_alike = gate and all(
            (x.shape, x.dtype, x.stride[-1:]) == (result.shape, result.dtype, (1,))
            for x in (gate, up)
        )
        if is_alike and result.shape[-1] % 2 == 0:
            return _gated(gate, up, (1.0, 0.0) if silu else (_GELU, 0.044715 * _GELU))
    return None


def _gated(gate: Value, up: Value, polynomial: tuple[float, float]) -> Replacement:
    def run(tensors: Tensors) -> Tensor:
        rows = [tensors[x].reshape(-1, x.shape[-1]) for x in (gate, up)]
        kernels._gated_activation(*rows, *polynomial, out := rows[0].new_empty(rows[0].shape))
        return out

    return Replacement([gate, up], run)
