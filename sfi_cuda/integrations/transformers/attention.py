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
from sfi_cuda.integrations.transformers.masks import MORE_THAN_CAUSAL, LazyMask, make_mask
from sfi_cuda.integrations.transformers.models.mla import KeepLatent
from sfi_cuda.integrations.transformers.passes import Pass, this_thread

# The names of the implementation. With the second, the stock layers keep eager attention.
NAMES = ("sfi", "sfi_eager")
Qkv = tuple[Tensor, Tensor, Tensor]

# Keywords that the kernels apply, that the mask covers, or that cannot change the result.
_UNDERSTOOD = {"softcap", "s_aux", "sliding_window", "is_causal", "use_cache", "position_ids"}
_UNDERSTOOD |= {"cache_position", "position_embeddings", "output_attentions", "return_dict"}
_UNDERSTOOD |= {"output_hidden_states", "output_router_logits", "encoder_hidden_states"}
_UNDERSTOOD |= {"scaling", "dropout"}


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: LazyMask | Tensor | None = None,
    sfi_eager: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    mla = module.__dict__.get("expand_kv")  # A module is slow to say that it lacks an attribute.
    if not (type(mla) is KeepLatent and mla.is_active):
        mla = None
    running = this_thread.running
    if running is None or (layer := running.layer_of(k, v)) is None:
        k, v = (k, v) if mla is None else mla.stock(k, v)
        return _stock(module, (q, k, v), attention_mask, sfi_eager, kwargs), None

    _require_supported(module, running, attention_mask, kwargs)
    # The kernels would refuse this too, but less clearly. `patch` runs a prefill, so it gets here.
    if type(running.step) is not Decode and k.shape[:3] != v.shape[:3]:
        raise _refusal(module, "has different numbers of keys and values")
    softcap, sinks = kwargs.get("softcap") or 0.0, kwargs.get("s_aux")
    scale = kwargs.get("scaling") or q.shape[3] ** -0.5
    options = AttentionOptions(scale, softcap, None if sinks is None else sinks.float())
    # A cache that grows is bookkeeping on the host, which the compiler should not trace.
    run = _paged_uncompiled if not running.is_static and is_compiling() else _paged
    out = run(running, layer, mla, (q, k, v), options)

    if type(attention_mask) is LazyMask and (exceptions := attention_mask.exceptions()):
        # Such as an image's tokens, which see each other. These queries are computed again.
        if (earlier := running.kv.read(layer)) is not None and running.kv.width:
            pairs = zip(earlier, (k, v), strict=True)
            k, v = (torch.cat([old[:, :, : running.kv.width], new], 2) for old, new in pairs)
        k, v = (k, v) if mla is None else mla.stock(k, v)
        for queries, mask in exceptions:
            own = (q[:, :, queries], k, v), mask[..., : k.shape[2]]
            out = out.index_copy(1, queries, _stock(module, *own, sfi_eager, kwargs).to(out.dtype))
    return out, None


def _require_supported(module: nn.Module, running: Pass, mask: Any, kwargs: dict[str, Any]) -> None:
    for keyword, setting in kwargs.items():
        if keyword not in _UNDERSTOOD and setting is not None and keyword not in running.keywords:
            raise _refusal(module, f"uses {keyword}, which sfi_cuda does not support")
    if kwargs.get("dropout"):
        raise _refusal(module, "applies dropout while decoding: call model.eval()")
    # A static cache's step has taken its padding from the very tensor that is its mask.
    if not (running.is_static or (running.step.layers.is_static and type(mask) is Tensor)):
        causal = kwargs.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        if not (causal and type(mask) is LazyMask):
            raise _refusal(module, f"has a mask of its own: {MORE_THAN_CAUSAL}")


def _paged(
    running: Pass, layer: int, mla: KeepLatent | None, qkv: Qkv, options: AttentionOptions
) -> Tensor:
    (q, k, v), number = qkv, running.attend_to(layer)
    dtype = v.dtype
    if q.dtype is not dtype or k.dtype is not dtype:  # Under autocast, RoPE widens them.
        q, k = q.to(dtype), k.to(dtype)
    if number < 0 and number not in running.kv.layers.sources:
        running.kv.layers.add_reader(number, layer)
    if mla is not None:
        return mla.attend(running.step, number, q, k, v, options).contiguous()
    # A reader stores the same tokens again. That costs little, and in a pass of several steps it
    # leaves the sketch as each of them would see it alone.
    return running.step.attend(number, q, k, v, options)


_paged_uncompiled = torch.compiler.disable(_paged)


def _refusal(module: nn.Module, cause: str) -> ValueError:
    return ValueError(f"{type(module).__name__} {cause}")


def _stock(module: nn.Module, qkv: Qkv, mask: Any, eager: bool, options: dict[str, Any]) -> Any:
    """Sliding-window layers, and passes without a paged cache."""
    q, k, v = qkv
    eager = eager or options.get("softcap") is not None or options.get("s_aux") is not None
    if isinstance(mask, LazyMask):
        if mask.is_sliding and k.shape[2] > mask.keys:
            # While it drafts, transformers 5.17 hands over keys that have left the window too.
            k, v = k[:, :, -mask.keys :], v[:, :, -mask.keys :]
        if mask.keys != k.shape[2]:
            raise _refusal(module, "attends to something other than the keys that it caches")
        mask = mask.tensor if eager and q.shape[2] > 1 else mask.tensor_if_needed
    elif mask is not None and k.shape[2] == 1 < mask.shape[-1]:
        raise _refusal(module, "reads a copy of another layer's keys")
    if not eager:
        return sdpa_attention_forward(module, q, k, v, mask, **options)[0]
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(q.dtype).min)
    attend = sys.modules[type(module).__module__].eager_attention_forward
    return attend(module, q, k, v, mask, **{"scaling": None} | options)[0]


AttentionInterface.register(NAMES[0], _attention)
AttentionInterface.register(NAMES[1], partial(_attention, sfi_eager=True))
for _name in NAMES:
    AttentionMaskInterface.register(_name, make_mask)
