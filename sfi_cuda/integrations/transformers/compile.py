"""A static cache's decode step, which torch.compile can trace as one graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sfi_cuda._core.plan import DecodeTokens
from sfi_cuda._local.cache import LocalCache
from sfi_cuda._local.steps import Decode
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers import masks
from sfi_cuda.integrations.transformers.cache.paged import CacheState, states_of
from sfi_cuda.integrations.transformers.override import Override
from sfi_cuda.integrations.transformers.passes import Inputs


def is_static_step(inputs: Inputs, state: CacheState, config: Config) -> bool:
    """Whether the pass is a decode step for which the cache needs nothing from the host."""
    kv = state.kv
    if not kv.capacity or inputs.tokens.shape != (kv.batch, 1):
        return False
    if not kv.is_whole:
        kv.require_whole()
    return kv.follows(config) and kv.layers.is_ready and not state.in_prompt


def plan_static(inputs: Inputs, kv: LocalCache, tokens: DecodeTokens | None) -> Decode:
    """Plans the step in tensor operations only."""
    so_far = (torch.arange(kv.capacity, device=kv.position.device) <= kv.position)[None]
    given: Tensor | None = inputs.kwargs.get("attention_mask")
    return kv.plan_static(masks.static_padding(given, so_far.expand(kv.batch, -1)), tokens)


class CompileOnlyDecoding(Override):
    """With a static cache, `generate` would compile the chunks of a prompt too."""

    def call(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        compiled = self.stock(*args, **kwargs)

        def choose(*inputs: Any, **keywords: Any) -> Any:
            states = states_of(keywords.get("cache"), keywords.get("past_key_values"))
            is_decoding = states and not any(state.in_prompt for state in states)
            return (compiled if is_decoding else self.owner)(*inputs, **keywords)

        return choose
