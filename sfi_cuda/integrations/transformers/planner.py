"""Turns the arguments of a forward pass into steps."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sfi_cuda import ops
from sfi_cuda._core.plan import DecodeTokens
from sfi_cuda._local.steps import Chain, Decode, Step
from sfi_cuda._native import device as _device
from sfi_cuda._native.faults import CHANGED_MASK, STEP_CAUSES
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers import masks as _masks
from sfi_cuda.integrations.transformers.cache.convert import (
    Adopted,
    adopt,
    host_layers_of,
    layers_of,
)
from sfi_cuda.integrations.transformers.cache.paged import Shared
from sfi_cuda.integrations.transformers.generation import generation_of, refuse_lost_context


class Inputs(NamedTuple):
    cache: Any
    tokens: Tensor
    """[batch, n]. Only its shape and device count."""
    ids: Tensor | None
    kwargs: dict[str, Any]


class Planner:
    def __init__(
        self, decoder: Any, config: Config, boundaries: Tensor | None, is_latent: bool
    ) -> None:
        self._decoder, self.config = decoder, config
        self._boundaries, self.is_latent = boundaries, is_latent
        self.too_wide: set[int] = set()
        """The layers whose keys fp8 cannot hold, as `patch` has found them."""

    def static(self, inputs: Inputs, found: Adopted) -> Decode | None:
        """Plans a static cache's decode step in tensor operations only, so that it is one graph."""
        owner = found.shared.owner
        if not owner.capacity or inputs.tokens.shape != (owner.batch, 1):
            return None
        if not owner.is_whole:
            owner.require_whole()
        if owner.given is not self.config or not owner.layers.is_ready or found.shared.is_reading:
            return None
        if not torch.compiler.is_compiling():
            _require_usable(found.shared)
        given = inputs.kwargs.get("attention_mask")
        mask = _masks.static_padding(given, owner.position, owner.batch, owner.capacity)
        return owner.plan_static(mask, self._tokens(inputs.ids, 0))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def adopt(self, inputs: Inputs, found: Adopted | None) -> tuple[Adopted, list[Any], Tensor]:
        """Also gives the layers that the cache is to hold, and the padding of all its tokens."""
        if _device.is_capturing(inputs.tokens):
            raise ValueError("only a decode step with a StaticCache can be captured as a graph")
        width, layers = 0, inputs.cache.layers if found else []
        if found is not None:
            found.shared.owner.require_whole()
            width = found.shared.owner.width
        if found is not None and (width or found.shared.owner.batch == len(inputs.tokens)):
            mask = self._mask(inputs, width)
        else:
            layers, numbers = layers_of(inputs.cache, self._decoder.config)
            if not (width := int(layers[numbers[0]].get_seq_length())):
                refuse_lost_context(self._decoder, inputs.cache, inputs.tokens)
            mask = self._mask(inputs, width)
            shared = adopt(layers, numbers, mask[:, :width], self.is_latent)
            found = Adopted(shared, host_layers_of(layers))
        owner, (batch, end) = found.shared.owner, mask.shape
        if batch != owner.batch:
            raise ValueError(f"the input has {batch} rows, but the cache has {owner.batch}")
        owner.require_capacity(end)
        if width:
            _require_usable(found.shared)
        return found, layers, mask

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def growing(self, inputs: Inputs, shared: Shared, mask: Tensor, later: int) -> Step | Chain:
        """`mask` covers the cached tokens and the new ones. The pass has `later` more in chunks."""
        owner, generation = shared.owner, generation_of(self._decoder, inputs.cache)
        end = mask.shape[1]
        width = end - inputs.tokens.shape[1]
        if generation is None or (
            end - width > 1 and not (generation.splits_passes and inputs.ids is not None)
        ):
            prompt_end = end if end - width > 1 or not width else width
        else:
            prompt_end = min(max(generation.prompt_width, width), end)
        if generation is not None:
            generation.reading = end < generation.prompt_width
        shared.is_reading = generation is not None and generation.reading

        # On CUDA, comparing the masks on the host would make a decode step wait.
        faults = None
        if prompt_end == width and _device.is_async_device(mask):
            faults = (mask[:, :width] != owner.mask).any(1).int() * CHANGED_MASK
        else:
            ops.check_faults()
            if not torch.equal(mask[:, :width], owner.mask):
                raise ValueError(STEP_CAUSES[CHANGED_MASK])
        tokens = [self._tokens(inputs.ids, column - width) for column in range(prompt_end, end)]
        owner.configure(self.config, self.too_wide)
        selects = not later or bool(tokens)
        if generation is not None:
            later = max(later, generation.prompt_width - end)
        return owner.plan(mask, prompt_end, tokens, faults, later, selects)

    def _mask(self, inputs: Inputs, width: int) -> Tensor:
        if (generation := generation_of(self._decoder, inputs.cache)) is not None:
            generation.refuse_second_reading(width, inputs.tokens.shape[1])
        given = inputs.kwargs.get("attention_mask")
        mask = _masks.padding(given, inputs.tokens, width)
        if given is not None:
            inputs.kwargs["attention_mask"] = _masks.for_paged_layers(given, mask)
        return mask

    def _tokens(self, ids: Tensor | None, column: int) -> DecodeTokens | None:
        if self._boundaries is None:
            return None
        if ids is None:
            raise ValueError("a decode step needs input_ids: inputs_embeds show no sentence ends")
        if self._boundaries.device != ids.device:
            self._boundaries = self._boundaries.to(ids.device)
        return DecodeTokens(ids[:, column].int(), self._boundaries)


def _require_usable(shared: Shared) -> None:
    """For a pass that reads cached tokens."""
    shared.require_no_late_edit()
    if forward_ad._current_level >= 0:
        raise ValueError(
            "sfi_cuda's KV cache keeps no tangents, so forward-mode differentiation cannot go on "
            "from it: run the whole sequence in one pass, or unpatch the model"
        )
