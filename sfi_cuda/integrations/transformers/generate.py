"""Wraps `generate`, and the methods through which it tells what it is doing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from sfi_cuda import ops
from sfi_cuda._core.stats import Tally
from sfi_cuda._lock import LOCK
from sfi_cuda._native.graphs import may_sample
from sfi_cuda.integrations.transformers.cache.paged import shared_of
from sfi_cuda.integrations.transformers.forward import Forward
from sfi_cuda.integrations.transformers.generation import Generation, current, running
from sfi_cuda.integrations.transformers.override import Override
from sfi_cuda.integrations.transformers.reuse.media import Media
from sfi_cuda.integrations.transformers.reuse.prefill import ReadPrompt


class Generate(Override):
    def __init__(
        self, model: nn.Module, forward: Forward, reading: ReadPrompt, media: Media
    ) -> None:
        super().__init__(model, "generate")
        self._decoder, self._forward = forward.owner, forward
        self._reading, self._media = reading, media
        self.total: Tally | None = None
        """Of all calls so far."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        # Training leaves this in a checkpoint, where it only asks to compute every token again.
        if False in (
            self.owner.generation_config.use_cache,
            getattr(self._decoder.config, "use_cache", None),
        ):
            kwargs.setdefault("use_cache", True)
        names = ("inputs", "input_ids", "inputs_embeds", "attention_mask")
        inputs = [*args[:1], *(kwargs.get(name) for name in names)]
        given = [x for x in inputs if isinstance(x, Tensor) and x.dim() > 1]
        width = max((x.shape[1] for x in given), default=1)
        cache = kwargs.get("cache")
        cache = kwargs.get("past_key_values") if cache is None else cache
        for shared in shared_of(cache):
            # `generate` works out the positions first, and the cache may lose its images later.
            is_whole = bool(given) and given[0].shape[1:] == (width,)
            is_text = is_whole and not self._media.places(given[0]).any()
            if shared.owner.transcript.media is not None and (is_text or self._media.among(kwargs)):
                self._media.start_afresh()
            else:
                self._media.resume(shared.owner)
        is_given = cache is not None
        own = Generation(
            self._decoder, width, arguments=kwargs, is_given=is_given, hands_out=is_given
        )
        with self._running(own, cache):
            return self.stock(*args, **kwargs)

    @torch.no_grad()
    def prefill(self, ids: Tensor, cache: Any) -> Any:
        own = Generation(self._decoder, ids.shape[1], is_given=cache is not None, hands_out=True)
        cache = own.cache = DynamicCache(config=self._decoder.config) if cache is None else cache
        with self._running(own, cache):
            for shared in shared_of(cache):  # There may be no pass to do this.
                shared.owner.tally.reset()
            self._reading.prefill(own, ids, cache)
        return cache

    @contextmanager
    def _running(self, generation: Generation, given: Any) -> Iterator[None]:
        for shared in shared_of(given):
            shared.is_reading = True
        try:
            with running(generation), may_sample():
                yield
            ops.check_faults()  # here it delays no step
        finally:
            cache = generation.cache
            for shared in shared_of(given, cache):
                shared.is_reading = False
                self._forward.replayer.forget(shared)
            for shared in shared_of(cache):
                self._forward.tally = tally = shared.owner.tally
                tally.reused = generation.reused
                self._count(tally)
                if shared.is_settled(cache.layers):
                    self._reading.finish(generation, shared.owner, cache.layers)

    def _count(self, tally: Tally) -> None:
        with LOCK:
            self.total = self.total or Tally(tally.sums.device, tally.layers)
            self.total.merge(tally)


class NoteDrafts(Override):
    """`generate` asks for a source of drafts once it has the whole prompt."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, "_get_candidate_generator")

    def call(self, *args: Any, input_ids: Tensor, **kwargs: Any) -> Any:
        if (generation := current()) is not None:
            generation.drafts = True
            generation.prompt_width = input_ids.shape[1] or generation.prompt_width
        return self.stock(*args, input_ids=input_ids, **kwargs)


class CompileOnlyDecoding(Override):
    """With a static cache, `generate` would compile the chunks of a prompt too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, "get_compiled_call")

    def call(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        compiled, generation = self.stock(*args, **kwargs), current()

        def choose(*inputs: Any, **keywords: Any) -> Any:
            is_reading = generation is not None and generation.reading
            return (self.owner if is_reading else compiled)(*inputs, **keywords)

        return choose
