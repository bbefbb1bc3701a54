"""Turns the arguments of a forward pass into steps."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_cuda import ops
from sfi_cuda._core.plan import DecodeTokens
from sfi_cuda._local.cache import LocalCache
from sfi_cuda._local.steps import Chain, Step
from sfi_cuda._native import device as _device
from sfi_cuda._native.faults import CHANGED_MASK, STEP_CAUSES
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers import _masks
from sfi_cuda.integrations.transformers._adopt import Adopted, adopt, layers_of
from sfi_cuda.integrations.transformers._generate import (
    Generation,
    generation_of,
    refuse_lost_context,
)
from sfi_cuda.integrations.transformers._layer import PagedLayer, Shared


class Inputs(NamedTuple):
    cache: Any
    tokens: Tensor
    """[batch, n]. Only its shape and device count."""
    ids: Tensor | None
    kwargs: dict[str, Any]


class Pass(NamedTuple):
    """A forward pass that is planned, and has not begun."""

    shared: Shared
    step: Step | Chain
    layers: list[Any]
    """What the cache is to hold."""
    stock_layers: list[Any]
    """Those among them that are not paged."""


class Planner:
    def __init__(
        self, decoder: Any, config: Config, boundaries: Tensor | None, latent: bool
    ) -> None:
        self._decoder, self._config = decoder, config
        self._boundaries, self._latent = boundaries, latent

    def static(self, inputs: Inputs, found: Adopted) -> Pass | None:
        """Plans a static cache's decode step in tensor operations only, so that it is one graph."""
        shared, stock_layers = found
        owner = shared.owner
        if not owner.capacity or inputs.tokens.shape != (owner.batch, 1):
            return None
        if owner.config is not self._config or not (owner.is_whole and owner.layers.is_ready):
            return None
        if shared.is_reading:
            return None
        given = inputs.kwargs.get("attention_mask")
        mask = _masks.static_padding(given, owner.position, owner.batch, owner.capacity)
        step = owner.plan_static(mask, self._tokens(inputs.ids, 0))
        return Pass(shared, step, inputs.cache.layers, stock_layers)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def dynamic(self, inputs: Inputs, found: Adopted | None) -> Pass:
        if _device.is_capturing(inputs.tokens):
            raise ValueError("only a decode step with a StaticCache can be captured as a graph")
        generation = generation_of(self._decoder, inputs.cache)
        width = 0 if found is None else found.shared.owner.width
        if found is not None:
            found.shared.owner.require_whole()
        if found is not None and (width or found.shared.owner.batch == len(inputs.tokens)):
            (shared, stock_layers), layers = found, inputs.cache.layers
            mask = self._mask(inputs, width, generation)
        else:
            layers, numbers = layers_of(inputs.cache, self._decoder.config)
            width = int(layers[numbers[0]].get_seq_length())
            if not width:
                refuse_lost_context(self._decoder, inputs.cache, inputs.tokens)
            mask = self._mask(inputs, width, generation)
            shared = adopt(layers, numbers, mask[:, :width], self._latent)
            stock_layers = [layer for layer in layers if type(layer) is not PagedLayer]
        step = self._steps(shared.owner, mask, width, inputs.ids, generation)
        shared.is_reading = generation is not None and generation.reading
        return Pass(shared, step, layers, stock_layers)

    def _mask(self, inputs: Inputs, width: int, generation: Generation | None) -> Tensor:
        if generation is not None:
            generation.refuse_second_reading(width, inputs.tokens.shape[1])
        given = inputs.kwargs.get("attention_mask")
        mask = _masks.padding(given, inputs.tokens, width)
        if isinstance(given, _masks.LazyMask) and not given.is_causal:
            raise ValueError(_masks.MORE_THAN_CAUSAL)
        if isinstance(given, _masks.LazyMask) or (isinstance(given, Tensor) and given.dim() == 4):
            inputs.kwargs["attention_mask"] = mask
        return mask

    def _steps(
        self,
        owner: LocalCache,
        mask: Tensor,
        width: int,
        ids: Tensor | None,
        generation: Generation | None,
    ) -> Step | Chain:
        batch, end = mask.shape
        if batch != owner.batch:
            raise ValueError(f"the input has {batch} rows, but the cache has {owner.batch}")
        if 0 < owner.capacity < end:
            raise ValueError(
                f"the input needs {end} tokens, but the StaticCache holds {owner.capacity}: give "
                "it a larger max_cache_len"
            )
        if generation is None or (ids is None and end - width > 1):
            prompt_end = end if end - width > 1 or not width else width
        else:
            prompt_end = min(max(generation.prompt_width, width), end)
        if generation is not None:
            if generation.cache is None and (width or batch % generation.copies):
                generation.copies = 1  # The rows of a cache that was given may differ.
            generation.reading = end < generation.prompt_width

        # On CUDA, comparing the masks on the host would make a decode step wait.
        faults = None
        if prompt_end == width and _device.is_async_device(mask):
            faults = (mask[:, :width] != owner.mask).any(1).int() * CHANGED_MASK
        else:
            ops.check_faults()
            if not torch.equal(mask[:, :width], owner.mask):
                raise ValueError(STEP_CAUSES[CHANGED_MASK])
        tokens = [self._tokens(ids, column - width) for column in range(prompt_end, end)]
        owner.configure(self._config)
        return owner.plan(mask, prompt_end, tokens, faults, generation.copies if generation else 1)

    def _tokens(self, ids: Tensor | None, column: int) -> DecodeTokens | None:
        if self._boundaries is None:
            return None
        if ids is None:
            raise ValueError("a decode step needs input_ids: inputs_embeds show no sentence ends")
        if self._boundaries.device != ids.device:
            self._boundaries = self._boundaries.to(ids.device)
        return DecodeTokens(ids[:, column].int(), self._boundaries)
