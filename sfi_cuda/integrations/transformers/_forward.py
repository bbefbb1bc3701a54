"""The decoder's forward pass, as one transaction on its cache."""

from __future__ import annotations

import inspect
import warnings
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from sfi_cuda._core.plan import is_scout_observed
from sfi_cuda._core.stats import Tally
from sfi_cuda._local.steps import Chain, Decode
from sfi_cuda._native import device as _device
from sfi_cuda.integrations.transformers._adopt import Adopted, find_adopted
from sfi_cuda.integrations.transformers._attention import NAMES
from sfi_cuda.integrations.transformers._generate import generation_of, is_generating, rereads
from sfi_cuda.integrations.transformers._graph import Replays
from sfi_cuda.integrations.transformers._identity import adapters_of
from sfi_cuda.integrations.transformers._layer import Shared
from sfi_cuda.integrations.transformers._linear import Linears
from sfi_cuda.integrations.transformers._override import Override
from sfi_cuda.integrations.transformers._planner import Inputs, Pass, Planner
from sfi_cuda.integrations.transformers._rollback import Snapshot, can_roll_back


class Forward(Override):
    """Has a step planned, runs the decoder, and commits. A sequence's state lives on its cache."""

    def __init__(
        self, decoder: nn.Module, planner: Planner, cuda_graph: bool, linears: Linears | None
    ) -> None:
        super().__init__(decoder, "forward")
        self._planner, self._cuda_graph, self._has_warned = planner, cuda_graph, False
        self._linears = linears
        self.tally: Tally | None = None
        self._names = list(inspect.signature(self.__wrapped__).parameters)
        self._cache_name = "cache" if "cache" in self._names else "past_key_values"

    def __call__(self, *args: Any, sfi_ids: Tensor | None = None, **kwargs: Any) -> Any:
        if self._linears and not torch.compiler.is_compiling():
            self._linears.release()
        if args:
            kwargs.update(zip(self._names[: len(args)], args, strict=True))
        model_config = self.owner.config
        if (implementation := model_config._attn_implementation) not in NAMES:
            raise ValueError(
                f"the attention implementation changed to {implementation!r} after "
                "sfi_cuda.patch: patch or unpatch the model"
            )
        if _option(kwargs, model_config, "output_attentions"):
            raise ValueError("a patched model cannot return output_attentions")
        cache, old_name = kwargs.pop("cache", None), kwargs.pop("past_key_values", None)
        cache = old_name if cache is None else cache
        if cache is None:
            training = self.owner.training and torch.is_grad_enabled()
            if training or not _option(kwargs, model_config, "use_cache"):
                if not torch.compiler.is_compiling() and generation_of(self.owner, None):
                    raise ValueError("sfi_cuda needs the KV cache: generate with use_cache=True")
                return self.stock(**kwargs)

        ids, embeds = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        tokens = ids if embeds is None else embeds[..., 0]
        if tokens is None:
            raise ValueError("input_ids and inputs_embeds are both missing")
        if tokens.dim() != 2 or not tokens.numel():
            raise ValueError(f"input_ids has shape {list(tokens.shape)}, but must be [batch, n]")
        inputs = Inputs(cache, tokens, sfi_ids if ids is None else ids, kwargs)
        found = find_adopted(cache)
        if found is not None and (static := self._planner.static(inputs, found)) is not None:
            return self._run(inputs, static, None, None)
        return self._run_dynamic(inputs, found)

    def remove(self) -> None:
        super().remove()
        if self._linears:
            self._linears.release(is_for_all=True)

    def _run(
        self, inputs: Inputs, planned: Pass, snapshot: Snapshot | None, replays: Replays | None
    ) -> Any:
        shared, owner, cache = planned.shared, planned.shared.owner, inputs.cache
        shared.keywords, shared.is_static_step = list(inputs.kwargs), snapshot is None
        try:
            if snapshot is not None:
                cache.layers[:] = planned.layers
            owner.begin(planned.step)
            if self._linears and _takes_linear_kernel(planned, inputs.tokens):
                is_traced = torch.compiler.is_compiling()
                with self._linears.tracing() if is_traced else self._linears.decoding():
                    output = self._decode(shared, cache, inputs.kwargs)
            elif replays is None:
                output = self._decode(shared, cache, inputs.kwargs)
            else:
                decoder, is_paged = partial(self._decode, shared, cache), not planned.stock_layers
                output = replays.run(shared, planned.step, inputs.kwargs, decoder, is_paged)
            owner.commit()
        except BaseException as error:
            if owner.step is not None:  # Once the commit has begun, there is no way back.
                restorable = can_roll_back(cache) or self._stopped_at_embedding(inputs, error)
                if restorable and snapshot is not None:
                    snapshot.restore()
                owner.abort(host_is_whole=restorable)
            raise
        return output

    def _decode(self, shared: Shared, cache: Any, keywords: dict[str, Any]) -> Any:
        shared.attended, shared.readable, layers = set(), {}, shared.owner.layers
        shared.kept_tokens = 0
        try:
            output = self.stock(**keywords, **{self._cache_name: cache})
        finally:
            shared.readable.clear()
        if len(shared.attended) != layers.depth + len(layers.sources):
            raise ValueError(
                f"{type(self.owner).__name__} does not call its attention function once for "
                "each full-attention layer, with the keys that it caches"
            )
        if shared.kept_tokens:
            output.last_hidden_state = output.last_hidden_state[:, -shared.kept_tokens :]
        return output

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _run_dynamic(self, inputs: Inputs, found: Adopted | None) -> Any:
        own_cache = inputs.cache is None
        if own_cache:
            inputs = Inputs(DynamicCache(config=self.owner.config), *inputs[1:])
        planned = self._planner.dynamic(inputs, found)
        owner = planned.shared.owner
        snapshot = Snapshot(inputs.cache, planned.stock_layers)
        output = self._run(inputs, planned, snapshot, self._replays_for(inputs, planned))
        if inputs.tokens.shape[1] > 1:
            planned.shared.filled_by = ref(self.owner), adapters_of(self.owner)
        if own_cache and self.tally and rereads(self.owner, inputs.tokens.shape[1]):
            owner.count_into(self.tally)
        if generation := generation_of(self.owner, inputs.cache):
            generation.cache = inputs.cache
        if generation or not (own_cache or is_generating()):
            self.tally = owner.tally
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _replays_for(self, inputs: Inputs, planned: Pass) -> Replays | None:
        """None unless this is a plain decode step of `generate` on CUDA."""
        if not (self._cuda_graph and _device.is_async_device(inputs.tokens)):
            return None
        generation = generation_of(self.owner, inputs.cache)
        if generation is None or type(planned.step) is not Decode or is_scout_observed():
            return None
        if generation.replays is None:
            generation.replays = Replays(self.owner, self._warn)
        return None if generation.replays.is_off else generation.replays

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"sfi_cuda decodes {type(self.owner).__name__} without a CUDA graph, which is "
                f"slower, because {reason}. patch(model, cuda_graph=False) silences this.",
                stacklevel=2,
            )

    def _stopped_at_embedding(self, inputs: Inputs, error: BaseException) -> bool:
        """A token outside the vocabulary fails before any layer has run."""
        ids = inputs.kwargs.get("input_ids")
        if ids is None or not isinstance(error, IndexError):
            return False
        return bool(((ids < 0) | (ids >= len(self.owner.get_input_embeddings().weight))).any())


def _takes_linear_kernel(planned: Pass, tokens: Tensor) -> bool:
    step = planned.step
    if _device.is_async_device(tokens):
        return False
    if torch.compiler.is_compiling():
        return torch.compiler.is_dynamo_compiling() and planned.shared.is_static_step
    return isinstance(step.steps[0] if isinstance(step, Chain) else step, Decode)


def _option(kwargs: dict[str, Any], model_config: Any, name: str) -> Any:
    value = kwargs.get(name)
    return getattr(model_config, name, None) if value is None else value
