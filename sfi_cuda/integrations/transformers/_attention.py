"""The attention and mask functions that a patched model calls."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from sfi_cuda._steps import Step

NAME = "sfi"

# Keywords that change the result, and that the controller does not apply.
_UNSUPPORTED = {
    "softcap": "logit soft-capping",
    "s_aux": "learned attention sinks",
    "sliding_window": "sliding-window attention",
    "position_bias": "a position bias",
    "alibi": "ALiBi",
    "head_mask": "a head mask",
}


class Pass:
    """Reaches each attention call as the keyword `sfi_pass`. Without a step it is stock SDPA."""

    def __init__(self, step: Step | None) -> None:
        self.step = step
        self.arrivals: list[tuple[int, Tensor, Tensor]] = []
        self.attended: list[int] = []


class _Mask:
    """A mask that is built only if stock attention needs it: it is quadratic in the prompt."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self.is_causal = arguments.get("mask_function") is causal_mask_function

    @cached_property
    def tensor(self) -> Tensor | None:
        mask: Tensor | None = sdpa_mask(**self._arguments)
        return mask


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sfi_pass: Pass | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    name = type(module).__name__
    if sfi_pass is None:
        raise ValueError(
            f"{name} ran outside a patched forward pass. Either its model does not pass keywords "
            "on to its layers, or it shares its config with a patched model."
        )
    for keyword, feature in _UNSUPPORTED.items():
        if kwargs.get(keyword) is not None:
            raise ValueError(f"{name} uses {feature}, which sfi_cuda does not support")
    if sfi_pass.step is None:
        mask = attention_mask.tensor if isinstance(attention_mask, _Mask) else attention_mask
        out, _ = sdpa_attention_forward(module, query, key, value, mask, dropout, scaling, **kwargs)
        return out, None

    causal = kwargs.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if not (causal and isinstance(attention_mask, _Mask) and attention_mask.is_causal):
        raise ValueError(f"{name} has a mask that is more than causal plus padding")
    if dropout:
        raise ValueError(f"{name} applies dropout while decoding: call model.eval()")
    number, k, v = sfi_pass.arrivals.pop() if sfi_pass.arrivals else (0, None, None)
    if k is not key or v is not value:
        raise ValueError(f"{name} attends to something other than the keys and values it caches")
    sfi_pass.attended.append(number)
    q, k, v = (_tokens_first(x, value) for x in (query, key, value))
    return sfi_pass.step.attend(number, q, k, v, scaling).contiguous(), None


def _tokens_first(x: Tensor, value: Tensor) -> Tensor:
    if x.dtype != value.dtype:  # under autocast, rotary embedding widens q and k
        x = x.to(value.dtype)
    return (x if x.stride(3) == 1 else x.contiguous()).transpose(1, 2)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _Mask)
