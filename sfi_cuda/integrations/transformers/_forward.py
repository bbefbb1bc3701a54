"""What happens around the decoder's forward pass."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from sfi_cuda._chain import Chain
from sfi_cuda._stats import Tally
from sfi_cuda._steps import Step
from sfi_cuda.integrations.transformers._adopt import can_roll_back
from sfi_cuda.integrations.transformers._attention import NAME, Pass, current_pass
from sfi_cuda.integrations.transformers._generate import generation_of, is_generating, rereads
from sfi_cuda.integrations.transformers._layer import PagedLayer
from sfi_cuda.integrations.transformers._override import Override
from sfi_cuda.integrations.transformers._planner import Inputs, Planner


class Forward(Override):
    """Has a step planned, runs the decoder, and commits. A sequence's state lives on its cache."""

    def __init__(self, decoder: nn.Module, planner: Planner) -> None:
        super().__init__(decoder, "forward")
        self._planner = planner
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
        inputs = Inputs(cache, tokens, sfi_ids if ids is None else ids, kwargs)
        paged = [layer for layer in getattr(cache, "layers", ()) if isinstance(layer, PagedLayer)]
        if paged and self._planner.is_static(paged[0].controller, inputs):
            return self._run(inputs, paged, self._planner.static(paged[0].controller, inputs), True)
        return self._run_dynamic(inputs)

    def _run(
        self, inputs: Inputs, paged: list[PagedLayer], step: Step | Chain, static: bool
    ) -> Any:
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

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _run_dynamic(self, inputs: Inputs) -> Any:
        own_cache = inputs.cache is None
        if own_cache:
            inputs = inputs._replace(cache=DynamicCache(config=self.owner.config))
        layers, paged, step = self._planner.dynamic(inputs)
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
        if own_cache and self.tally and rereads(self.owner, inputs.tokens.shape[1]):
            step.controller.tally = self.tally
        if generation := generation_of(self.owner, cache):
            generation.cache = cache
        if generation or not (own_cache or is_generating()):
            self.tally = step.controller.tally
        return output


def _option(kwargs: dict[str, Any], model_config: Any, name: str) -> Any:
    value = kwargs.get(name)
    return getattr(model_config, name, None) if value is None else value
