"""The attention function that a patched model calls."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sfi_cuda._chain import Chain
from sfi_cuda._method import Options
from sfi_cuda._steps import Step
from sfi_cuda.integrations.transformers._masks import MORE_THAN_CAUSAL, LazyMask, make_mask
from sfi_cuda.integrations.transformers._mla import KeepLatent

NAME = "sfi"

# Keywords that the controller applies, that the mask covers, or that cannot change the result.
_UNDERSTOOD = {"softcap", "s_aux", "sliding_window", "is_causal", "use_cache", "position_ids"}
_UNDERSTOOD |= {"cache_position", "position_embeddings", "output_attentions", "return_dict"}
_UNDERSTOOD |= {"output_hidden_states", "output_router_logits", "encoder_hidden_states"}


class Pass:
    """Reaches each attention call as the keyword `sfi_pass`. Without a step, all are stock."""

    def __init__(
        self, step: Step | Chain | None, given: list[str], eager: bool, static: bool = False
    ) -> None:
        self.step, self.eager, self.static = step, eager, static
        self.given = given
        """The caller's own keywords, which models hand on to every layer."""
        self.arrivals: list[tuple[int, Tensor, Tensor]] = []
        self.attended: list[int] = []


# For the models that do not hand keywords on to their layers. It does not survive compilation.
current_pass: ContextVar[Pass | None] = ContextVar("sfi_pass", default=None)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sfi_pass: Pass | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    name = type(module).__name__
    sfi_pass = sfi_pass or current_pass.get()
    if sfi_pass is None:
        raise ValueError(f"{name} is not patched, but shares its config with a model that is")
    mla = vars(module).get("expand_kv")  # a module is slow to say that it lacks an attribute
    mla = mla if isinstance(mla, KeepLatent) else None
    if sfi_pass.step is None or not sfi_pass.arrivals:
        key, value = (key, value) if mla is None else mla.stock(key, value)
        options = kwargs | {"dropout": dropout, "scaling": scaling}
        return _stock(module, query, key, value, attention_mask, sfi_pass.eager, options), None

    number, k, v = sfi_pass.arrivals.pop()
    if k is not key or v is not value:
        raise ValueError(f"{name} attends to something other than the keys and values it caches")
    for keyword, setting in kwargs.items():
        if setting is not None and keyword not in _UNDERSTOOD and keyword not in sfi_pass.given:
            raise ValueError(f"{name} uses {keyword}, which sfi_cuda does not support")
    if dropout:
        raise ValueError(f"{name} applies dropout while decoding: call model.eval()")
    # The mask of one token in a static cache is a tensor, which the step has taken its own from.
    if not (sfi_pass.step.controller.capacity and query.shape[2] == 1):
        causal = kwargs.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        if not (causal and isinstance(attention_mask, LazyMask) and attention_mask.is_causal):
            raise ValueError(f"{name} has a mask of its own: {MORE_THAN_CAUSAL}")
    if mla is None and key.shape != value.shape:
        raise ValueError(f"{name} has keys and values of different sizes")

    sfi_pass.attended.append(number)
    declared = Options(scaling, kwargs.get("softcap"), kwargs.get("s_aux"))
    run = _paged if sfi_pass.static else _paged_eagerly
    return run(sfi_pass.step, number, mla, (query, key, value), declared), None


def _paged(
    step: Step | Chain,
    number: int,
    mla: KeepLatent | None,
    qkv: tuple[Tensor, ...],
    options: Options,
) -> Tensor:
    q, k, v = (_tokens_first(x, qkv[2].dtype) for x in qkv)
    if mla is not None:
        return mla.attend(step, number, q, k, v, options).contiguous()
    return step.attend(number, q, k, v, options).contiguous()


def _paged_eagerly(*args: Any) -> Any:
    """A cache that grows is bookkeeping on the host, which the compiler should not trace."""
    return (_paged_uncompiled if torch.compiler.is_compiling() else _paged)(*args)


_paged_uncompiled = torch.compiler.disable(_paged)


def _tokens_first(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype != dtype:  # under autocast, rotary embedding widens q and k
        x = x.to(dtype)
    return (x if x.stride(3) == 1 else x.contiguous()).transpose(1, 2)


def _stock(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    eager: bool,
    options: dict[str, Any],
) -> Any:
    """Sliding-window layers, and passes without a cache."""
    eager = eager or options.get("softcap") is not None or options.get("s_aux") is not None
    if isinstance(mask, LazyMask):
        if mask.keys != k.shape[2]:
            raise ValueError(f"{type(module).__name__} reads the keys of another layer")
        mask = mask.tensor if eager else mask.tensor_if_needed
    if not eager:
        return sdpa_attention_forward(module, q, k, v, mask, **options)[0]
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(q.dtype).min)
    attend = sys.modules[type(module).__module__].eager_attention_forward
    return attend(module, q, k, v, mask, **options)[0]


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, make_mask)
