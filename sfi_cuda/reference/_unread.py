"""The extra key that stands for a fast step's unread tokens. docs/method.md gives the rule."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_cuda.config import Config
from sfi_cuda.ops import SKETCH_TOKENS

# csrc/common/unread.h has the same constants, and explains them.
FIT_SAMPLES = 512
UNREAD_BOOST = 0.5
SLOPE_SHARE = 0.7
MEAN_ONLY_SHARE = 0.6
MEAN_ROUNDING = 1 / 256


def fit_values(k: Tensor, v: Tensor | None, c: Config) -> Tensor:
    """A row's K and V, [kv_heads, length, head_dim], give its `value_fit`."""
    span = k.shape[1] - c.recent - c.sink
    count = min(span, FIT_SAMPLES)
    j = c.sink + torch.arange(count, device=k.device) * span // count
    wide = torch.promote_types(k.dtype, torch.float32)
    keys, values = (x[:, j].to(wide) for x in (k, k if v is None else v))
    mean = values.mean(1, keepdim=True)
    rows = [mean, keys.square().mean(1, keepdim=True).sqrt()]
    if v is not None:
        slope = (keys - keys.mean(1, keepdim=True)).mT @ (values - mean) / count
        rows += [values.std(1, correction=0, keepdim=True), slope]
    width = max(x.shape[2] for x in rows)  # Kernels leave the ends of shorter rows unwritten.
    return torch.cat([F.pad(x, (0, width - x.shape[2]), value=torch.nan) for x in rows], 1)


def extra_key(
    q: Tensor, means: Tensor, is_unread: Tensor, fit: Tensor, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Each query head's logit and value.

    `q` is [kv_heads, queries, head_dim] and scaled, `means` is [kv_heads, groups, head_dim], and
    `is_unread` is [kv_heads, recent_start].
    """
    q, means = q.to(fit.dtype), means.to(fit.dtype)
    padded = F.pad(is_unread, (0, -is_unread.shape[1] % SKETCH_TOKENS))
    counts = padded.unflatten(1, (-1, SKETCH_TOKENS)).sum(2).to(q.dtype)
    mean, key_size, deviation, slope = fit.tensor_split([1, 2, 3], 1)
    logits = q @ means.mT - MEAN_ROUNDING * q.abs() @ key_size[..., : q.shape[2]].mT
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    logit = (logits + counts.log()[:, None]).logsumexp(2) + UNREAD_BOOST
    value = mean.expand(-1, q.shape[1], -1)
    if slope.numel():
        value = value + (SLOPE_SHARE * q @ slope).clamp(-deviation, deviation)
    return logit.flatten(), value.flatten(0, 1)


def add_key(
    out: Tensor, lse: Tensor, logit: Tensor, value: Tensor, is_mla: bool
) -> tuple[Tensor, Tensor]:
    """`out` is [1, 1, q_heads, v_dim], and `lse` is [1, q_heads, 1]."""
    total = torch.logaddexp(lse.flatten().to(logit.dtype), logit)
    share = (logit - total).exp()[:, None] * (MEAN_ONLY_SHARE if is_mla else 1)
    mixed = out * (1 - share) + value[:, : out.shape[3]] * share
    return mixed.to(out.dtype), total.view_as(lse)
