"""What happens around the decoder's forward pass."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from sfi_cuda import _device, ops
from sfi_cuda._controller import Controller
from sfi_cuda._prefill import Prefill
from sfi_cuda._stats import Tally
from sfi_cuda._steps import Chain, Decode, Step
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers import _masks
from sfi_cuda.integrations.transformers._adopt import adopt, can_roll_back, context_of, layers_of
from sfi_cuda.integrations.transformers._attention import NAME, Pass, current_pass
from sfi_cuda.integrations.transformers._generate import generation_of, is_generating
from sfi_cuda.integrations.transformers._layer import PagedLayer
from sfi_cuda.integrations.transformers._override import Override


class _Inputs(NamedTuple):
    cache: Any
    tokens: Tensor
    """[batch, n]; only its shape and device count."""
    ids: Tensor | None
    kwargs: dict[str, Any]


class Forward(Override):
    """Plans a step, runs the decoder, and commits. A sequence's state lives on its cache."""

    def __init__(
        self, decoder: nn.Module, config: Config, boundaries: Tensor | None, latent: bool
    ) -> None:
        super().__init__(decoder, "forward")
        self.config, self._boundaries, self._latent = config, boundaries, latent
        self.tally: Tally | None = None
        self._eager = self.owner.config._attn_implementation == "eager"
        self._names = list(inspect.signature(self.__wrapped__).parameters)
        self._cache_name = "cache" if "cache" in self._names else "past_key_values"

    def __call__(self, *args: Any, sfi_ids: Tensor | None = None, **kwargs: Any) -> Any:
        kwargs.update(zip(self._names[: len(args)], args, strict=True))
        model_config = self.owner.config
        if model_config._attn_implementation != NAME:
            raise ValueError(
                f"the attention implementation changed to {model_config._attn_implementation!r} "
                "after sfi_cuda.patch: patch or unpatch the model"
            )
        if _option(kwargs, model_config, "output_attentions"):
            raise ValueError("a patched model cannot return output_attentions")
        given = [kwargs.pop(name, None) for name in ("cache", "past_key_values")]
        cache = given[0] if given[0] is not None else given[1]
        training = self.owner.training and torch.is_grad_enabled()
        if cache is None and (training or not _option(kwargs, model_config, "use_cache")):
            if not torch.compiler.is_compiling() and generation_of(self.owner, None):
                raise ValueError("sfi_cuda needs the KV cache: generate with use_cache=True")
            return self._decode(Pass(None, [], self._eager), kwargs)

        ids, embeds = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        tokens = ids if embeds is None else embeds[..., 0]
        if tokens is None:
            raise ValueError("input_ids and inputs_embeds are both missing")
        if tokens.dim() != 2 or not tokens.numel():
            raise ValueError(f"input_ids has shape {list(tokens.shape)}, but must be [batch, n]")
        inputs = _Inputs(cache, tokens, sfi_ids if ids is None else ids, kwargs)
        paged = [layer for layer in getattr(cache, "layers", ()) if isinstance(layer, PagedLayer)]
        if paged and self._is_static(paged[0].controller, inputs):
            return self._run(inputs, paged, self._plan_static(paged[0].controller, inputs), True)
        return self._run_dynamic(inputs)

    def _run(self, inputs: _Inputs, paged: list[PagedLayer], step: Step, static: bool) -> Any:
        state = Pass(step, list(inputs.kwargs), self._eager, static)
        try:
            for layer in paged:
                layer.arrivals = state.arrivals
            output = self._decode(state, inputs.kwargs | {self._cache_name: inputs.cache})
            if sorted(state.attended) != [layer.number for layer in paged]:
                raise ValueError(
                    f"{type(self.owner).__name__} does not call its attention function once for "
                    "each full-attention layer of its cache"
                )
        except BaseException as error:
            step.abort()
            refused_token = (
                isinstance(error, IndexError) and not step.layers
            )  # before any layer ran
            step.controller.broken = not (refused_token or can_roll_back(inputs.cache))
            raise
        finally:
            for layer in paged:
                layer.arrivals = None
        step.commit()
        return output

    def _decode(self, state: Pass, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return self.stock(**kwargs, sfi_pass=state)
        token = current_pass.set(state)
        try:
            return self.stock(**kwargs, sfi_pass=state)
        finally:
            current_pass.reset(token)

    def _is_static(self, controller: Controller, inputs: _Inputs) -> bool:
        if not controller.capacity or inputs.tokens.shape != (controller.batch, 1):
            return False
        if controller.config is not self.config or controller.broken:
            return False
        generation = (
            None if torch.compiler.is_compiling() else generation_of(self.owner, inputs.cache)
        )
        return generation is None or not generation.reading

    def _plan_static(self, c: Controller, inputs: _Inputs) -> Step:
        """Tensor operations only, so that the whole step is one graph."""
        given = inputs.kwargs.get("attention_mask")
        mask = _masks.static_padding(given, c.position, c.batch, c.capacity)
        new = mask.index_select(1, c.position[None])
        step = Decode(c, c.state, mask, new, self._at_boundary(inputs.ids, 0))
        step.spoil((mask != c.state.mask.index_copy(1, c.position[None], new)).any(1))
        return step

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _run_dynamic(self, inputs: _Inputs) -> Any:
        own_cache = inputs.cache is None
        if own_cache:
            inputs = inputs._replace(cache=DynamicCache(config=self.owner.config))
        layers, paged, step = self._plan_dynamic(inputs)
        cache, before = inputs.cache, list(inputs.cache.layers)
        # Sliding-window layers replace their tensors, so their attributes are enough to restore.
        sliding = [
            (layer, dict(vars(layer))) for layer in layers if getattr(layer, "is_sliding", 0)
        ]
        try:
            cache.layers[:] = layers
            output = self._run(inputs, paged, step, False)
        except BaseException:
            cache.layers[:] = before
            for layer, attributes in sliding:
                layer.__dict__ = attributes
            raise
        if generation := generation_of(self.owner, cache):
            generation.cache = cache
        if generation or not (own_cache or is_generating()):
            self.tally = step.controller.tally
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _plan_dynamic(self, inputs: _Inputs) -> tuple[list[Any], list[PagedLayer], Step]:
        if _device.capturing(inputs.tokens):
            raise ValueError("only a decode step with a StaticCache can be captured as a graph")
        layers, numbers = layers_of(inputs.cache, self.owner.config)
        width, given = int(layers[numbers[0]].get_seq_length()), inputs.kwargs.get("attention_mask")
        mask = _masks.padding(given, inputs.tokens, width)
        if isinstance(given, _masks.LazyMask) or (isinstance(given, Tensor) and given.dim() == 4):
            if isinstance(given, _masks.LazyMask) and not given.is_causal:
                raise ValueError(_masks.MORE_THAN_CAUSAL)
            inputs.kwargs["attention_mask"] = mask
        full, context = {n: layers[n] for n in numbers}, context_of(self.owner.config)
        paged = adopt(full, self.config, mask[:, :width], context, self._latent)
        for layer in paged:
            layers[layer.number] = layer
        return layers, paged, self._steps(paged[0].controller, mask, inputs)

    def _steps(self, c: Controller, mask: Tensor, inputs: _Inputs) -> Step:
        width, end, ids = c.width, mask.shape[1], inputs.ids
        if c.broken:
            raise ValueError(
                "a step failed halfway, and the cache's linear or static sliding-window layers "
                "cannot take it back: reset the cache"
            )
        if len(mask) != c.batch:
            raise ValueError(f"the input has {len(mask)} rows, but the cache has {c.batch}")
        if 0 < c.capacity < end:
            raise ValueError(
                f"the input needs {end} tokens, but the StaticCache holds {c.capacity}"
            )
        generation = generation_of(self.owner, inputs.cache)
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
        boundaries = [self._at_boundary(ids, j - width) for j in range(prompt_end, end)]

        c.configure(self.config)
        steps: list[Step] = []
        if prompt_end > width:
            steps.append(Prefill(c, c.current(), mask[:, :prompt_end]))
            c.tally.reset()
        for j, boundary in enumerate(boundaries, prompt_end):
            before = steps[-1].after if steps else c.current()
            steps.append(step := Decode(c, before, mask[:, : j + 1], mask[:, j : j + 1], boundary))
            if blind:
                step.spoil(changed)
        return steps[0] if len(steps) == 1 else Chain(steps)

    def _at_boundary(self, ids: Tensor | None, column: int) -> Tensor | None:
        if self._boundaries is None:
            return None
        if ids is None:
            raise ValueError("a decode step needs input_ids: inputs_embeds show no sentence ends")
        if self._boundaries.device != ids.device:
            self._boundaries = self._boundaries.to(ids.device)
        # An id beyond the table is for the embedding to refuse, or was added after the patch.
        known = ids[:, column].clamp(0, len(self._boundaries) - 1)
        return self._boundaries[known] & (known == ids[:, column])


def _option(kwargs: dict[str, Any], model_config: Any, name: str) -> Any:
    value = kwargs.get(name)
    return getattr(model_config, name, None) if value is None else value
