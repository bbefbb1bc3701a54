"""What happens around the decoder's forward pass."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from sfi_cuda import _device, ops
from sfi_cuda._controller import Controller
from sfi_cuda._stats import Tally
from sfi_cuda._steps import Decode, Prefill, Step
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers._attention import NAME, Pass
from sfi_cuda.integrations.transformers._layer import paged_layers


class Override:
    """Stands in for a method of one object. Unlike a closure, it follows a deep copy."""

    name: str

    def __init__(self, owner: nn.Module) -> None:
        self.owner: Any = owner
        self._own = vars(owner).get(self.name)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        method: Callable[..., Any] = self._own or getattr(type(self.owner), self.name).__get__(
            self.owner
        )
        return method

    def install(self) -> None:
        setattr(self.owner, self.name, self)

    def remove(self) -> None:
        if self._own is None:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self._own)


class PrepareInputs(Override):
    """Tells the decoder whether `generate` is still reading the prompt."""

    name = "prepare_inputs_for_generation"

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs = self.__wrapped__(*args, **kwargs)
        return {**inputs, "sfi_prompt": bool(kwargs.get("is_first_iteration"))}


class Generate(Override):
    """Its end is a chance to read the device's fault flag without delaying a step."""

    name = "generate"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.__wrapped__(*args, **kwargs)
        ops.check_faults()
        return output


class Forward(Override):
    """Plans a step, runs the decoder, and commits. A sequence's state lives on its cache."""

    name = "forward"

    def __init__(self, decoder: nn.Module, config: Config, boundaries: Tensor | None) -> None:
        super().__init__(decoder)
        self.config = config
        self.boundaries = boundaries
        self.tally = Tally()
        self._names = list(inspect.signature(self.__wrapped__).parameters)
        self._cache_name = "cache" if "cache" in self._names else "past_key_values"

    def __call__(self, *args: Any, sfi_prompt: bool | None = None, **kwargs: Any) -> Any:
        kwargs.update(zip(self._names, args, strict=False))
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
        if cache is None:
            training = self.owner.training and torch.is_grad_enabled()
            if training or not _option(kwargs, model_config, "use_cache"):
                if sfi_prompt is not None:
                    raise ValueError("sfi_cuda needs the KV cache: generate with use_cache=True")
                return self.__wrapped__(**kwargs, sfi_pass=Pass(None))
            cache = DynamicCache(config=model_config)
        return self._run(cache, kwargs, sfi_prompt)

    def _run(self, cache: Any, kwargs: dict[str, Any], prompt: bool | None) -> Any:
        ids, embeds = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        tokens = ids if embeds is None else embeds[..., 0]
        if tokens is None:
            raise ValueError("input_ids and inputs_embeds are both missing")
        if tokens.dim() != 2 or not tokens.numel():
            raise ValueError(f"input_ids has shape {list(tokens.shape)}, but must be [batch, n]")
        width = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0
        mask = _padding_mask(kwargs.get("attention_mask"), tokens, int(width))

        model_config = self.owner.config
        context = getattr(model_config, "max_position_embeddings", 0)
        count = model_config.num_hidden_layers
        layers = paged_layers(cache, count, self.config, mask[:, :width], context)
        step = self._plan(layers[0].controller, mask, ids, prompt)
        state, before = Pass(step), list(cache.layers)
        try:
            cache.layers[:] = layers
            for layer in layers:
                layer.arrivals = state.arrivals
            output = self.__wrapped__(**kwargs, **{self._cache_name: cache}, sfi_pass=state)
            if sorted(state.attended) != list(range(count)):
                raise ValueError(
                    f"{type(self.owner).__name__} does not call its attention function once in "
                    f"each of its {count} layers"
                )
        except BaseException:
            step.abort()
            cache.layers[:] = before
            raise
        finally:
            for layer in layers:
                layer.arrivals = None
        step.commit()
        if isinstance(step, Prefill):
            step.controller.tally = Tally()
        self.tally = step.controller.tally
        return output

    def _plan(
        self, controller: Controller, mask: Tensor, ids: Tensor | None, prompt: bool | None
    ) -> Step:
        if len(mask) != controller.batch:
            raise ValueError(
                f"the input has {len(mask)} rows, but the cache has {controller.batch}"
            )
        past, new = mask[:, : controller.width], mask[:, controller.width :]
        if prompt is False and new.shape[1] > 1:
            raise ValueError("sfi_cuda does not support assisted or prompt-lookup decoding")
        decoding = not prompt and controller.width > 0 and new.shape[1] == 1
        blind = decoding and _device.runs_ahead(mask)  # such a step may not look at the mask
        if not blind:
            ops.check_faults()
            if not torch.equal(past, controller.mask):
                raise ValueError(
                    "attention_mask marks other padding than the cache was filled with"
                )
            decoding = decoding and bool(new.all())
        if decoding and ids is None and self.boundaries is not None:
            raise ValueError("a decode step needs input_ids: inputs_embeds show no sentence ends")
        if controller.config != self.config:
            controller.drop_selection()
            controller.config = self.config
        if not decoding:
            return Prefill(controller, new)
        step = Decode(controller, new, self._at_boundary(ids))
        if blind:
            step.spoil((past != controller.mask).any(1) | ~new[:, 0])
        return step

    def _at_boundary(self, ids: Tensor | None) -> Tensor | None:
        if self.boundaries is None or ids is None:
            return None
        self.boundaries = self.boundaries.to(ids.device)
        # An id beyond the table is for the embedding to refuse, or was added after the patch.
        known = ids[:, 0].clamp(0, len(self.boundaries) - 1)
        return self.boundaries[known] & (known == ids[:, 0])


def _option(kwargs: dict[str, Any], model_config: Any, name: str) -> Any:
    value = kwargs.get(name)
    return getattr(model_config, name, None) if value is None else value


def _padding_mask(mask: Any, tokens: Tensor, width: int) -> Tensor:
    shape = (tokens.shape[0], width + tokens.shape[1])
    if mask is None:
        return tokens.new_ones(shape, dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        raise ValueError(
            "attention_mask must be a 2D padding mask: sfi_cuda supports nothing more than causal "
            "attention plus padding, and no static cache"
        )
    if mask.shape != shape:
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}, but must be {list(shape)}: "
            f"{width} cached tokens and {tokens.shape[1]} new ones"
        )
    return mask.to(tokens.device, torch.bool)
