"""Turns the arguments of a forward pass into steps."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_cuda import _device, ops
from sfi_cuda._chain import Chain
from sfi_cuda._controller import Controller
from sfi_cuda._method import Tokens
from sfi_cuda._prefill import Prefill
from sfi_cuda._steps import Decode, Step
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers import _masks
from sfi_cuda.integrations.transformers._adopt import adopt, context_of, layers_of
from sfi_cuda.integrations.transformers._generate import generation_of
from sfi_cuda.integrations.transformers._layer import PagedLayer


class Inputs(NamedTuple):
    cache: Any
    tokens: Tensor
    """[batch, n]; only its shape and device count."""
    ids: Tensor | None
    kwargs: dict[str, Any]


class Planner:
    def __init__(
        self, decoder: Any, config: Config, boundaries: Tensor | None, latent: bool
    ) -> None:
        self._decoder, self._config = decoder, config
        self._boundaries, self._latent = boundaries, latent

    def is_static(self, controller: Controller, inputs: Inputs) -> bool:
        if not controller.capacity or inputs.tokens.shape != (controller.batch, 1):
            return False
        if controller.config is not self._config or controller.broken:
            return False
        generation = (
            None if torch.compiler.is_compiling() else generation_of(self._decoder, inputs.cache)
        )
        return generation is None or not generation.reading

    def static(self, c: Controller, inputs: Inputs) -> Step:
        """Tensor operations only, so that the whole step is one graph."""
        given = inputs.kwargs.get("attention_mask")
        mask = _masks.static_padding(given, c.position, c.batch, c.capacity)
        new = mask.index_select(1, c.position[None])
        step = Decode(c, c.state, mask, new, self._tokens(inputs.ids, 0))
        step.spoil((mask != c.state.mask.index_copy(1, c.position[None], new)).any(1))
        return step

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def dynamic(self, inputs: Inputs) -> tuple[list[Any], list[PagedLayer], Step | Chain]:
        if _device.capturing(inputs.tokens):
            raise ValueError("only a decode step with a StaticCache can be captured as a graph")
        layers, numbers = layers_of(inputs.cache, self._decoder.config)
        width, given = int(layers[numbers[0]].get_seq_length()), inputs.kwargs.get("attention_mask")
        mask = _masks.padding(given, inputs.tokens, width)
        if isinstance(given, _masks.LazyMask) or (isinstance(given, Tensor) and given.dim() == 4):
            if isinstance(given, _masks.LazyMask) and not given.is_causal:
                raise ValueError(_masks.MORE_THAN_CAUSAL)
            inputs.kwargs["attention_mask"] = mask
        full, context = {n: layers[n] for n in numbers}, context_of(self._decoder.config)
        paged = adopt(full, self._config, mask[:, :width], context, self._latent)
        for layer in paged:
            layers[layer.number] = layer
        return layers, paged, self._steps(paged[0].controller, mask, inputs)

    def _steps(self, c: Controller, mask: Tensor, inputs: Inputs) -> Step | Chain:
        width, end, ids = c.width, mask.shape[1], inputs.ids
        if c.broken:
            raise ValueError(
                "a reordering of the cache failed halfway, or a step that its linear or static "
                "sliding-window layers cannot take back: reset the cache"
            )
        if len(mask) != c.batch:
            raise ValueError(f"the input has {len(mask)} rows, but the cache has {c.batch}")
        if 0 < c.capacity < end:
            raise ValueError(
                f"the input needs {end} tokens, but the StaticCache holds {c.capacity}"
            )
        generation = generation_of(self._decoder, inputs.cache)
        if generation is None or (ids is None and end - width > 1):
            prompt_end = end if end - width > 1 or not width else width
        else:
            prompt_end = min(max(generation.prompt_width, width), end)
        if generation is not None:
            generation.reading = end < generation.prompt_width
        changed = (mask[:, :width] != c.current().mask).any(1)
        blind = prompt_end == width and _device.runs_ahead(mask)  # such a step may not look
        if not blind:
            ops.check_faults()
            if changed.any():
                raise ValueError(
                    "attention_mask marks other padding than the cache was filled with"
                )
        columns = [self._tokens(ids, j - width) for j in range(prompt_end, end)]

        c.configure(self._config)
        steps: list[Step] = []
        if prompt_end > width:
            steps.append(Prefill(c, c.current(), mask[:, :prompt_end]))
            c.tally.reset()
        for j, tokens in enumerate(columns, prompt_end):
            before = steps[-1].after if steps else c.current()
            steps.append(step := Decode(c, before, mask[:, : j + 1], mask[:, j : j + 1], tokens))
            if blind:
                step.spoil(changed)
        return steps[0] if len(steps) == 1 else Chain(steps)

    def _tokens(self, ids: Tensor | None, column: int) -> Tokens | None:
        if self._boundaries is None:
            return None
        if ids is None:
            raise ValueError("a decode step needs input_ids: inputs_embeds show no sentence ends")
        if self._boundaries.device != ids.device:
            self._boundaries = self._boundaries.to(ids.device)
        return Tokens(ids[:, column].int(), self._boundaries)
