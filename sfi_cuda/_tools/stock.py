"""The stock model as a fair baseline: without 16-bit instructions, torch is faster in fp32."""

from __future__ import annotations

import copy
import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import DynamicCache, DynamicLayer

from sfi_cuda._core.free_memory import require_room
from sfi_cuda._tools.bench.timing import wall_time

_TIMED_TOKENS = 64
_TIMED_STEPS = 3


def fastest_stock(model: Any, prompt_tokens: int, new_tokens: int, cached: int = 0) -> Any:
    """The unpatched `model` or its fp32 copy, whichever is faster for a request of this size."""
    is_quantized = getattr(model, "is_quantized", False)  # It cannot change its dtype.
    if model.device.type != "cpu" or model.dtype is torch.float32 or is_quantized:
        return model
    try:
        require_room(4 * model.num_parameters(), model.device)
    except MemoryError:
        return model
    wide = copy.deepcopy(model).float()
    return min(model, wide, key=partial(_estimate, prompt_tokens, new_tokens, cached))


def stock_cache(cache: Any, dtype: torch.dtype) -> Any:
    """Gives it transformers' own layers, whose tensors have at least this precision."""

    def widened(x: Tensor) -> Tensor:
        return x.to(torch.promote_types(x.dtype, dtype)) if x.is_floating_point() else x

    cache.layers[:] = map(copy.copy, cache.layers)
    for layer in cache.layers:
        vars(layer).update(tree_map_only(Tensor, widened, vars(layer)))
    return cache


@torch.no_grad()
def _estimate(prompt_tokens: int, new_tokens: int, cached: int, model: Any) -> float:
    """Seconds, from a short prompt, and from a few steps over a made-up context of full length."""
    ids = torch.arange(1, _TIMED_TOKENS + 1, device=model.device)[None]
    options = {
        "use_cache": True,
        cache_keyword(model): (cache := DynamicCache(config=model.config)),
    }
    model(ids[:, :1], **options)
    context = max(cached + prompt_tokens - _TIMED_STEPS - 1, 0)
    for layer in (x for x in cache.layers if type(x) is DynamicLayer and x.keys is not None):
        layer.update(*(x.expand(-1, -1, context, -1) for x in (layer.keys, layer.values)))
    step = partial(model, ids[:, :1], **options)
    total = new_tokens * min(wall_time(step, model.device) for _ in range(_TIMED_STEPS))
    if prompt_tokens:
        prompt = wall_time(partial(model.base_model, ids), model.device)
        total += prompt_tokens / _TIMED_TOKENS * prompt
    return total


def cache_keyword(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
