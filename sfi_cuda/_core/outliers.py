"""Finds the layers whose keys fp8 cannot hold."""

from __future__ import annotations

import torch
from torch import Tensor

_SAMPLE = 256  # the most tokens of each row
# A head's root mean square, over that of its median channel. Rounding to e4m3 is 2.6% of the first,
# and the second is what tells tokens apart.
_MOST_SKEW = 5
# Fewer tokens than this look skewed by chance, so a channel must then be large in itself too.
_FEW_TOKENS, _LARGE = 8, 48
# MLA's two parts share a scale, and a channel that is far below the largest rounds to zero.
_MOST_RANGE = 2000
_ROUNDING, _MOST_NATS = 0.026, 3


@torch.no_grad()
def has_huge_channels(
    k: Tensor, counted: Tensor, v_dim: int | None, scaled_q: Tensor | None = None
) -> bool:
    """`k` is [batch, kv_heads, n, dim], and `counted` [batch, n] says which tokens to judge by.

    `scaled_q` is [batch, q_heads, m, dim]. It shows channels that only their queries make huge.
    """
    step = k.shape[2] // _SAMPLE + 1
    keys = k[:, :, ::step].transpose(1, 2)[counted[:, ::step].to(k.device)].float()
    if not len(keys):
        return False
    power = keys.square().mean(0)
    largest = power.amax(1)
    found = torch.zeros_like(largest, dtype=torch.bool)
    for part in power.tensor_split([v_dim], 1) if v_dim else [power]:
        usual = part.median(1).values
        found |= (part.mean(1) > _MOST_SKEW**2 * usual) | (largest > _MOST_RANGE**2 * usual)
    if len(keys) < _FEW_TOKENS:
        found &= largest > _LARGE**2
    if scaled_q is not None:
        queries = scaled_q.float().square().mean((0, 2)).unflatten(0, (len(power), -1))
        found |= _ROUNDING * (queries * power[:, None]).sum(2).sqrt().amax(1) > _MOST_NATS
    return bool(found.any())
