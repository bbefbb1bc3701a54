"""The cache and the kernels keep no gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor | None) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            "sfi_cuda's KV cache keeps no gradients, so this pass cannot be differentiated: "
            "run the whole sequence in one pass with no prompt_budget, or unpatch the model"
        )


def without_gradient(out: Tensor, *inputs: Tensor | None) -> Tensor:
    """Makes a backward pass from `out` to these inputs fail, which would be silently incomplete."""
    if not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)):
        return out
    result: Tensor = _NoGradient.apply(out.detach(), *inputs)  # type: ignore[no-untyped-call]
    return result
