"""The attention function that a patched model calls."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sfi_cuda._core.layer import AttentionOptions
from sfi_cuda._local.steps import Decode
from sfi_cuda.integrations.transformers._layer import PagedLayer
from sfi_cuda.integrations.transformers._masks import MORE_THAN_CAUSAL, LazyMask, make_mask
from sfi_cuda.integrations.transformers._mla import KeepLatent

# The names of the implementation. With the second, the stock layers keep eager attention.
NAMES = ("sfi", "sfi_eager")

# Keywords that the kernels apply, that the mask covers, or that cannot change the result.
_UNDERSTOOD = {"softcap", "s_aux", "sliding_window", "is_causal", "use_cache", "position_ids"}
_UNDERSTOOD |= {"cache_position", "position_embeddings", "output_attentions", "return_dict"}
_UNDERSTOOD |= {"output_hidden_states", "output_router_logits", "encoder_hidden_states"}


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sfi_eager: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    mla = module.__dict__.get("expand_kv")  # A module is slow to say that it lacks an attribute.
    if type(mla) is not KeepLatent:
        mla = None
    destination = getattr(key, "sfi_destination", None)
    # A layer that reads another's keys is given the very tensors that the other has attended to.
    label: Any = getattr(key, "sfi_source", ((), None))
    readable, source = label
    if destination is None and source not in readable:
        key, value = (key, value) if mla is None else mla.stock(key, value)
        options = kwargs | {"dropout": dropout, "scaling": scaling}
        return _stock(module, query, key, value, attention_mask, sfi_eager, options), None

    if destination is not None:
        layer, cached_value = destination
        shared, number, is_whole = layer.shared, layer.number, cached_value is value
        # Autograd may keep the key for long, so its labels must not keep the cache alive.
        key.sfi_destination = None  # type: ignore[attr-defined]
        key.sfi_source = value.sfi_source = (shared.readable, number)  # type: ignore[attr-defined]
        shared.readable[number] = layer
    else:
        layer = readable[source]
        shared, is_whole = layer.shared, getattr(value, "sfi_source", (0, None))[1] == source
        # It has no place in the cache, so it is known by its place in the pass.
        number = len(readable) - len(shared.attended) - 1
    if not is_whole or (destination is None and mla is not None):
        raise _refusal(module, "attends to something other than the keys and values it caches")
    if number in shared.attended:
        raise _refusal(module, "caches its keys more than once")
    for keyword, setting in kwargs.items():
        if keyword not in _UNDERSTOOD and setting is not None and keyword not in shared.keywords:
            raise _refusal(module, f"uses {keyword}, which sfi_cuda does not support")
    if dropout:
        raise _refusal(module, "applies dropout while decoding: call model.eval()")
    # The mask of one token in a static cache is a tensor, which the step has taken its own from.
    if not (layer.is_compileable and query.shape[2] == 1):
        causal = kwargs.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        if not (causal and type(attention_mask) is LazyMask and attention_mask.is_causal):
            raise _refusal(module, f"has a mask of its own: {MORE_THAN_CAUSAL}")
    # The kernels would refuse this too, but less clearly. `patch` runs a prefill, so it gets here.
    if type(layer.owner.step) is not Decode and key.shape[:3] != value.shape[:3]:
        raise _refusal(module, "has different numbers of keys and values")
    shared.attended.add(number)

    softcap, sinks = kwargs.get("softcap") or 0.0, kwargs.get("s_aux")
    scale = scaling or query.shape[3] ** -0.5
    declared = AttentionOptions(scale, softcap, None if sinks is None else sinks.float())
    # A cache that grows is bookkeeping on the host, which the compiler should not trace.
    run = _paged_uncompiled if not shared.is_static_step and is_compiling() else _paged
    return run(layer, number, mla, query, key, value, declared), None


def _paged(
    layer: PagedLayer,
    number: int,
    mla: KeepLatent | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
) -> Tensor:
    dtype, step = v.dtype, layer.owner.step
    assert step is not None
    if (
        q.dtype is not dtype or k.dtype is not dtype
    ):  # Under autocast, rotary embedding widens them.
        q, k = q.to(dtype), k.to(dtype)
    if mla is not None:
        return mla.attend(layer, q, k, v, options).contiguous()
    if number < 0 and number not in layer.owner.layers.sources:
        layer.owner.layers.add_reader(number, layer.number)
    # A reader stores the same tokens again. That costs little, and in a pass of several steps it
    # leaves the sketch as each of them would see it alone.
    return step.attend(number, q, k, v, options)


_paged_uncompiled = torch.compiler.disable(_paged)


def _refusal(module: nn.Module, cause: str) -> ValueError:
    return ValueError(f"{type(module).__name__} {cause}")


def _stock(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    eager: bool,
    options: dict[str, Any],
) -> Any:
    """Sliding-window layers, and passes without a paged cache."""
    eager = eager or options.get("softcap") is not None or options.get("s_aux") is not None
    if isinstance(mask, LazyMask):
        if mask.is_sliding and k.shape[2] > mask.keys:
            # While it drafts, transformers 5.17 hands over keys that have left the window too.
            k, v = k[:, :, -mask.keys :], v[:, :, -mask.keys :]
        if mask.keys != k.shape[2]:
            raise _refusal(
                module, "reads a copy of another layer's keys, as it does on another device"
            )
        mask = mask.tensor if eager else mask.tensor_if_needed
    elif mask is not None and k.shape[2] == 1 < mask.shape[-1]:
        raise _refusal(
            module, "reads a copy of another layer's keys, as it does if transformers 5.17 compiles"
        )
    if not eager:
        return sdpa_attention_forward(module, q, k, v, mask, **options)[0]
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(q.dtype).min)
    attend = sys.modules[type(module).__module__].eager_attention_forward
    return attend(module, q, k, v, mask, **options)[0]


AttentionInterface.register(NAMES[0], _attention)
AttentionInterface.register(NAMES[1], partial(_attention, sfi_eager=True))
for _name in NAMES:
    AttentionMaskInterface.register(_name, make_mask)
