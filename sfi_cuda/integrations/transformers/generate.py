"""Wraps the model's `generate` and `forward`, and tells the decoder what they are doing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from sfi_cuda import ops
from sfi_cuda._core.stats import Tally
from sfi_cuda._lock import LOCK
from sfi_cuda._native.graphs import may_sample
from sfi_cuda.integrations.transformers.cache.paged import states_of
from sfi_cuda.integrations.transformers.forward import DecoderForward
from sfi_cuda.integrations.transformers.generation import Generation, current, running
from sfi_cuda.integrations.transformers.linear import faster_linears
from sfi_cuda.integrations.transformers.override import Override
from sfi_cuda.integrations.transformers.reuse.media import Media
from sfi_cuda.integrations.transformers.reuse.prefill import PromptPrefill


class Generate(Override):
    def __init__(
        self, model: nn.Module, forward: DecoderForward, prompts: PromptPrefill, media: Media
    ) -> None:
        super().__init__(model, "generate")
        self._decoder, self._forward = forward.owner, forward
        self._prompts, self._media = prompts, media
        self.total: Tally | None = None
        """Of all calls so far."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        # Training leaves this in a checkpoint, where it only asks to compute every token again.
        configs = self.owner.generation_config, self._decoder.config
        if any(getattr(x, "use_cache", None) is False for x in configs):
            kwargs.setdefault("use_cache", True)
        names = ("inputs", "input_ids", "inputs_embeds", "attention_mask")
        inputs = [*args[:1], *(kwargs.get(name) for name in names)]
        given = [x for x in inputs if isinstance(x, Tensor) and x.dim() > 1]
        width = max((x.shape[1] for x in given), default=1)
        cache = kwargs.get("cache")
        cache = kwargs.get("past_key_values") if cache is None else cache
        for state in states_of(cache):
            # `generate` works out the positions first, and the cache may lose its images later.
            is_whole = bool(given) and given[0].shape[1:] == (width,)
            is_text = is_whole and not self._media.places(given[0]).any()
            if state.kv.transcript.media is not None and (is_text or self._media.among(kwargs)):
                self._media.start_afresh()
            else:
                self._media.resume(state.kv)
        call = Generation(self._decoder, width, arguments=kwargs)
        call.is_cache_given = call.is_cache_returned = cache is not None
        with self._running(call, cache):
            return self.stock(*args, **kwargs)

    @torch.no_grad()
    def prefill(self, ids: Tensor, cache: Any) -> Any:
        call = Generation(self._decoder, ids.shape[1])
        call.is_cache_given, call.is_cache_returned = cache is not None, True
        cache = call.cache = DynamicCache(config=self._decoder.config) if cache is None else cache
        with self._running(call, cache):
            for state in states_of(cache):  # There may be no pass to do this.
                state.kv.tally.reset()
            self._prompts.prefill(call, ids, cache)
        return cache

    @contextmanager
    def _running(self, call: Generation, given: Any) -> Iterator[None]:
        for state in states_of(given):
            state.in_prompt = True
        try:
            with running(call), may_sample():
                yield
            ops.check_faults()  # Here it delays no step.
        finally:
            for state in states_of(given, call.cache):
                state.in_prompt = False
                self._forward.replayer.forget(state)
            for state in states_of(call.cache):
                self._forward.tally = tally = state.kv.tally
                tally.reused = call.reused
                tally.whole_prefill = call.whole_prefill or tally.whole_prefill
                with LOCK:
                    self.total = self.total or Tally(tally.sums.device, tally.layers)
                    self.total.merge(tally)
                self._prompts.finish(call, state.kv, call.cache.layers)


class NoteDrafts(Override):
    """`generate` asks for a source of drafts once it has the whole prompt."""

    def call(self, *args: Any, input_ids: Tensor, **kwargs: Any) -> Any:
        if (call := current()) is not None:
            call.has_drafts, call.prompt_width = True, input_ids.shape[1] or call.prompt_width
        return self.stock(*args, input_ids=input_ids, **kwargs)


class ModelForward(Override):
    """Runs around the decoder: the head, and in a multimodal model the embeddings."""

    def __init__(self, model: nn.Module, decoder: nn.Module, media: Media, linear: bool) -> None:
        super().__init__(model, "forward")
        self._media, self._linear = media, linear
        self._is_multimodal = decoder.config is not model.config

    def call(self, *args: Any, **kwargs: Any) -> Any:
        ids = args[0] if args else kwargs.get("input_ids")
        if self._is_multimodal:  # Its decoder gets only embeddings, which show no sentence ends.
            kwargs["sfi_ids"] = ids
        with faster_linears(kwargs.get("inputs_embeds") if ids is None else ids, self._linear):
            if torch.compiler.is_compiling() or current():
                return self.stock(*args, **kwargs)
            return self._with_media(args, kwargs)

    def _with_media(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A pass of the user's own. `generate` does the same once for its whole prompt."""
        for state in states_of(kwargs.get("cache"), kwargs.get("past_key_values")):
            self._media.resume(state.kv)
        output = self.stock(*args, **kwargs)
        if self._media.among(given := self._media.by_name(args, kwargs)):
            for state in states_of(*(output.values() if hasattr(output, "values") else output)):
                self._media.note(state.kv, self._media.digest(given))
        return output
