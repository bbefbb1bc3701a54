"""The stock model as a fair baseline: without 16-bit instructions, torch is faster in fp32."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sfi_cuda._core.free_memory import require_room
from sfi_cuda._tools.bench.timing import wall_time

_TIMED_TOKENS = 64
_TIMED_STEPS = 3


def fastest_stock(model: Any, prompt_tokens: int, new_tokens: int) -> Any:
    """The unpatched `model` or its fp32 copy, whichever is faster for a request of this size."""
    if model.device.type != "cpu" or model.dtype is torch.float32:
        return model
    try:
        require_room(4 * model.num_parameters(), model.device)
    except MemoryError:
        return model
    wide = copy.deepcopy(model).float()
    return min(model, wide, key=partial(_estimate, prompt_tokens, new_tokens))


def stock_cache(cache: Any, dtype: torch.dtype) -> Any:
    """Gives it transformers' own layers, whose tensors have at least this precision."""

    def widened(x: Tensor) -> Tensor:
        return x.to(torch.promote_types(x.dtype, dtype)) if x.is_floating_point() else x

    cache.layers[:] = map(copy.copy, cache.layers)
    for layer in cache.layers:
        vars(layer).update(tree_map_only(Tensor, widened, vars(layer)))
    return cache


@torch.no_grad()
def _estimate(prompt_tokens: int, new_tokens: int, model: Any) -> float:
    """Seconds, from a few passes without a context."""

    def seconds(run: Any, tokens: int) -> float:
        ids = torch.arange(1, tokens + 1, device=model.device)[None]
        return wall_time(partial(run, ids), model.device)

    total = new_tokens * min(seconds(model, 1) for _ in range(_TIMED_STEPS))
    if prompt_tokens:
        total += prompt_tokens / _TIMED_TOKENS * seconds(model.base_model, _TIMED_TOKENS)
    return total
