"""Checks and conversions of arguments that the ops share."""

from __future__ import annotations

import torch
from torch import Tensor

from sfi_cuda.config import Config


def values_of(v_cache: Tensor | int) -> Tensor | None:
    if isinstance(v_cache, Tensor):
        return v_cache
    if not isinstance(v_cache, int) or v_cache < 1:
        raise ValueError(
            f"v_cache is {v_cache!r}, but must be a tensor, or for MLA a positive v_dim"
        )
    return None


def value_width(v_cache: Tensor | int) -> int:
    return shape_of("v_cache", v_cache, 4)[3] if isinstance(v_cache, Tensor) else v_cache


def shape_of(name: str, tensor: Tensor, dims: int) -> torch.Size:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor")
    if tensor.dim() != dims:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have {dims} dimensions")
    return tensor.shape


def refuse_gradients(**tensors: object) -> None:
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                raise ValueError(f"{name} requires a gradient, but this op has none: detach it")


def selector_settings(c: Config) -> tuple[float, ...]:
    """In the order of the ops' schemas."""
    prior = (c.gamma, c.beta, c.power, c.eta, c.lambda_clip)
    return (c.block_size, c.radius, *prior, c.alpha_soft, c.alpha_cross, c.temperature, c.eps)
