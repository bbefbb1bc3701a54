"""Reads a long prompt in chunks, which bounds its memory and keeps it in the processor's cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sfi_cuda._native import device as _device
from sfi_cuda.integrations.transformers.cache.convert import Adopted
from sfi_cuda.integrations.transformers.cache.unpaged import can_roll_back
from sfi_cuda.integrations.transformers.planner import Inputs, Planner
from sfi_cuda.integrations.transformers.shortcuts import users_code_in

# Over all rows. Each row has at least a quarter of that in a chunk.
CPU_TOKENS, CUDA_TOKENS = 1152, 16384

_BY_TOKEN = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1}  # the tokens' dimension
_SWITCHES = ("use_cache", "return_dict")


def chunks_of(
    decoder: Any, planner: Planner, inputs: Inputs, found: Adopted, mask: Tensor
) -> Iterator[tuple[Inputs, int]]:
    """Each comes with the column of `mask` at which it ends."""
    (batch, count), end = inputs.tokens.shape, mask.shape[1]
    tokens = CUDA_TOKENS if _device.is_async_device(mask) else CPU_TOKENS
    size = tokens // min(batch, 4)
    if count <= size * 3 // 2 or not _is_exact_in_chunks(decoder, planner, inputs, found):
        yield inputs, end
        return
    for first in range(0, count - size // 2, size):
        # The last chunk takes up a short rest.
        length = size if first + size < count - size // 2 else count - first
        kwargs, own_end = dict(inputs.kwargs), end - count + first + length
        for name, dim in _BY_TOKEN.items():
            if kwargs.get(name) is not None:
                kwargs[name] = kwargs[name].narrow(dim, first, length)
        if kwargs.get("attention_mask") is not None:
            kwargs["attention_mask"] = kwargs["attention_mask"][:, :own_end]
        part = slice(first, first + length)
        ids = None if inputs.ids is None else inputs.ids[:, part]
        yield Inputs(inputs.cache, inputs.tokens[:, part], ids, kwargs), own_end


def _is_exact_in_chunks(decoder: Any, planner: Planner, inputs: Inputs, found: Adopted) -> bool:
    """Whether chunks change nothing but rounding, and cost no more arithmetic."""
    config, kwargs, count = decoder.config, inputs.kwargs, inputs.tokens.shape[1]
    for name, value in kwargs.items():
        if name in _BY_TOKEN and isinstance(value, Tensor):
            is_known = value.shape[_BY_TOKEN[name]] == count
        else:
            is_known = value is None or value is False or name in _SWITCHES
            is_known |= name == "attention_mask" and isinstance(value, Tensor)
        if not is_known:
            return False
    # These rotary embeddings depend on the last position of the pass.
    rope = str(getattr(config, "rope_parameters", None))
    # RoBERTa and its like count positions by the tokens that are no padding.
    pad = getattr(config, "pad_token_id", None) if kwargs.get("position_ids") is None else None
    return not (
        torch.is_grad_enabled()
        or planner.is_latent
        or planner.config.cache_dtype is not None  # Later chunks would read rounded keys.
        or any(word in rope for word in ("dynamic", "longrope", "long_mscale"))
        or (pad is not None and inputs.ids is not None and pad in inputs.ids)
        or kwargs.get("return_dict", config.return_dict) is False
        or any(x is True for name, x in vars(config).items() if name.startswith("output_"))
        or not getattr(config, "is_causal", True)
        or getattr(config, "use_bidirectional_attention", None) in (True, "all")
        or not can_roll_back(found.host_layers)
        or users_code_in(decoder, inputs.cache)
    )
