"""cuDNN's attention, which stock torch prefers to its own flash kernel on Hopper and Blackwell."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

# cuDNN plans anew for each shape. Stock has one for a prompt, so a short one gets no second.
_FEWEST_QUERIES = 1024
# A row of a ragged batch has shapes of its own. It takes so many logits to pay for their plans.
_FEWEST_LOGITS = 16384**2


def is_chosen(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, is_ragged: bool) -> bool:
    """Whether stock torch would take it, under the user's settings. It is checked at first use."""
    if not (is_causal or q.shape[2] >= _FEWEST_QUERIES):
        return False
    if is_ragged and q.shape[2] * k.shape[2] < _FEWEST_LOGITS:
        return False
    is_grouped = k.shape[1] < q.shape[1]
    choice = torch._fused_sdp_choice(q, k, v, is_causal=is_causal, enable_gqa=is_grouped)
    if choice != SDPBackend.CUDNN_ATTENTION.value:
        return False
    _check(q.device, q.dtype, q.shape[1] // k.shape[1], q.shape[3], v.shape[3], is_causal)
    return True


def attend(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Also returns the log-sum-exp, [batch, heads, n]."""
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        q, k, v, None, True, is_causal=is_causal, scale=scale
    )
    return out, lse.flatten(2)


@cache
def _check(
    device: torch.device, dtype: torch.dtype, group: int, dim: int, v_dim: int, is_causal: bool
) -> None:
    """Stock never reads the log-sum-exp, so nothing else would show a wrong one."""
    random, queries, scale = torch.Generator().manual_seed(0), 136, 2 * dim**-0.5
    keys = queries if is_causal else 200
    shapes = ((1, queries, 2 * group, dim), (1, keys, 2, dim), (1, keys, 2, v_dim))
    inputs = [torch.randn(x, generator=random, device="cpu").to(dtype) for x in shapes]
    q, k, v = (x.transpose(1, 2) for x in inputs)
    out, lse = (x.cpu() for x in attend(q.to(device), k.to(device), v.to(device), is_causal, scale))
    k, v = (x.double().repeat_interleave(group, 1) for x in (k, v))
    logits = q.double() @ k.mT * scale
    if is_causal:
        logits += torch.full_like(logits, -torch.inf).triu(1)
    exact = logits.softmax(3) @ v
    is_right = (out - exact).norm() < max(2 * torch.finfo(dtype).eps, 1e-5) * exact.norm()
    if not (is_right and (lse - logits.logsumexp(3)).abs().max() < 0.01):
        raise RuntimeError(
            f"cuDNN's attention gives a wrong result on {device} for {dtype} heads of {dim}: "
            "call torch.backends.cuda.enable_cudnn_sdp(False), and please report this"
        )
