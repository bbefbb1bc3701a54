"""Splits a long prompt into chunks, which bounds its memory and keeps it in the CPU's cache."""

from __future__ import annotations

import sys
from typing import Any

import torch

from sfi_cuda._native import device as _device
from sfi_cuda.integrations.transformers import shortcuts
from sfi_cuda.integrations.transformers.cache.unpaged import can_roll_back
from sfi_cuda.integrations.transformers.passes import Inputs, Setup

# Over all rows. Each row has at least a quarter of that in a chunk.
CPU_TOKENS, CUDA_TOKENS = 1152, 16384
_TOKEN_DIMS = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1}
Chunk = tuple[Inputs, int]  # with the number of tokens after it


@torch.compiler.disable  # type: ignore[untyped-decorator]
def chunks(decoder: Any, setup: Setup, inputs: Inputs) -> tuple[list[Chunk], str | None]:
    """Also returns the reason if a long prompt stays whole."""
    count, parts = inputs.tokens.shape[1], []
    starts = chunk_starts(inputs.tokens)
    reason = _why_whole(decoder, setup, inputs) if len(starts) > 1 else None
    if reason or len(starts) < 2:
        return [(inputs, 0)], reason
    for first, end in zip(starts, [*starts[1:], count], strict=True):
        kwargs = dict(inputs.kwargs)
        for name, dim in _TOKEN_DIMS.items():
            if kwargs.get(name) is not None:
                kwargs[name] = kwargs[name].narrow(dim, first, end - first)
        if (mask := kwargs.get("attention_mask")) is not None:
            kwargs["attention_mask"] = mask[:, : mask.shape[1] - count + end]
        ids = None if inputs.ids is None else inputs.ids[:, first:end]
        parts.append((Inputs(inputs.cache, inputs.tokens[:, first:end], ids, kwargs), count - end))
    return parts, None


def chunk_starts(tokens: torch.Tensor) -> range:
    """The last chunk takes up a short rest."""
    size = (CUDA_TOKENS if _device.is_async_device(tokens) else CPU_TOKENS) // min(len(tokens), 4)
    return range(0, tokens.shape[1] - size // 2, size)


def why_whole_is_better(setup: Setup) -> str | None:
    if setup.is_latent:
        return "MLA is slower in chunks"
    return None if setup.config.cache_dtype is None else "chunks would read fp8 keys"


def _why_whole(decoder: Any, setup: Setup, inputs: Inputs) -> str | None:
    if reason := why_whole_is_better(setup):
        return reason
    if not can_roll_back(inputs.cache.layers):
        return "its linear layers or static windows could not undo a chunk"
    if not shortcuts.rotates_alike(decoder.config, 1, sys.maxsize):
        return "the rotary embedding depends on the length"
    if inputs.kwargs.get("return_dict", decoder.config.return_dict) is False:
        return "the call has return_dict=False"
    shapes = {name: x.shape for name, x in inputs.kwargs.items() if torch.is_tensor(x)}
    lengths = {name: shapes[name][dim] for name, dim in _TOKEN_DIMS.items() if name in shapes}
    known = [name for name, length in lengths.items() if length == inputs.tokens.shape[1]]
    known += shapes.keys() & {"attention_mask"}
    reason = shortcuts.why_not_split(decoder, inputs.kwargs, known)
    return reason or shortcuts.why_not_skip(decoder, inputs.cache, is_decoder=True)
