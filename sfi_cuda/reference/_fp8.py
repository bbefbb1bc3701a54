"""The fp8 cache. Every op over one is that op over `dequantize`'s result."""

from __future__ import annotations

import torch
from torch import Tensor

__all__ = ["dequantize", "quantize"]

# csrc/common/fp8.h and csrc/common/exact.h have the same constants, and explain them.
LARGEST, LEAST_NORMAL, LEAST_SCALE = 448, 2**-6, 2**-100
ROUNDING_SHARE, ROUNDING_FLOOR = 1 / 15, 2 * LEAST_NORMAL
EXACT_TOKENS = 32


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of [..., dim] give their e4m3 codes, and their scales as [...] fp32."""
    x = x.float()
    scale = (x.abs().amax(-1) / x.new_tensor(LARGEST)).clamp(min=LEAST_SCALE) + (x * 0).sum(-1)
    scaled = x * (1 / scale)[..., None]
    return scaled.where(scaled.abs() >= LEAST_NORMAL, 0).to(torch.float8_e4m3fn), scale


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """In the dtype of `scales`."""
    return codes.to(scales.dtype) * scales[..., None]


def exact_or_held(exact: Tensor, held: Tensor, scales: Tensor) -> Tensor:
    """Each row of `exact` that the cache's dequantized row is a rounding of, or else the latter."""
    bound = held.abs() * ROUNDING_SHARE + scales[..., None] * ROUNDING_FLOOR
    return exact.to(held.dtype).where(((exact - held).abs() <= bound).all(-1, keepdim=True), held)
