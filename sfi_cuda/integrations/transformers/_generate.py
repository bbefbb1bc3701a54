"""What the decoder cannot see of the calls above it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from inspect import getattr_static
from typing import Any

from torch import Tensor, nn

from sfi_cuda import ops
from sfi_cuda._core.stats import Tally
from sfi_cuda._native.graphs import may_sample
from sfi_cuda.integrations.transformers._graph import Replays
from sfi_cuda.integrations.transformers._layer import PagedLayer
from sfi_cuda.integrations.transformers._override import Override


@dataclass
class Generation:
    decoder: nn.Module
    prompt_width: int
    """Tokens before this column are prefill, however they are cut into passes."""
    cache: Any = None
    """The first that the decoder saw. Guidance, for one, runs a second."""
    reading: bool = True
    drafts: bool = False
    """Whether it verifies drafts, from an assistant or from prompt lookup."""
    copies: int = 1
    """How many neighbouring rows it has made of each prompt, as beams or as samples."""
    replays: Replays | None = None

    def refuse_second_reading(self, cached: int, new: int) -> None:
        if self.drafts and self.cache is None and cached and new >= self.prompt_width:
            raise ValueError(
                "with prompt lookup or an assistant, transformers reads the whole prompt again "
                f"after the {cached} tokens that the cache already holds, which gives wrong "
                "tokens: start from an empty cache, or generate without drafts"
            )


_generation: ContextVar[Generation | None] = ContextVar("sfi_generation", default=None)
_counting = threading.Lock()


def generation_of(decoder: nn.Module, cache: Any) -> Generation | None:
    """The running `generate` call, if this is its decoder and its cache."""
    generation = _generation.get()
    if generation is None or generation.decoder is not decoder:
        return None
    return generation if generation.cache is None or generation.cache is cache else None


def rereads(decoder: nn.Module, tokens: int) -> bool:
    """Whether a pass without a cache goes on with the running `generate` call.

    Phi-3 drops its cache and reads all tokens again when its rotary embedding changes.
    """
    generation = _generation.get()
    if generation is None or generation.decoder is not decoder or generation.cache is None:
        return False
    return tokens == int(generation.cache.get_seq_length()) + 1


def refuse_lost_context(decoder: nn.Module, cache: Any, tokens: Tensor) -> None:
    """Checks a pass that begins a cache, since transformers 5.17 drops Phi-3's halfway."""
    generation = _generation.get()
    if generation is None or generation.decoder is not decoder or generation.cache is None:
        return
    window = getattr(decoder.config, "original_max_position_embeddings", None)
    if (
        cache is not generation.cache
        and tokens.shape[1] == 1
        and window == int(generation.cache.get_seq_length())
    ):
        raise ValueError(
            f"at original_max_position_embeddings, {window} tokens, this version of transformers "
            "drops the cache and goes on without the text so far: upgrade transformers, or start "
            "from a prompt that is longer than that"
        )


def is_generating() -> bool:
    return _generation.get() is not None


def only_decoding(decoder: nn.Module) -> Generation:
    """One in which each token of a pass takes a decode step of its own, as a draft's tokens do."""
    return Generation(decoder, 0, reading=False)


@contextmanager
def running(generation: Generation) -> Iterator[None]:
    token = _generation.set(generation)
    try:
        yield
    finally:
        _generation.reset(token)


def _mark_reading(caches: list[Any], is_reading: bool) -> None:
    for layer in (layer for cache in caches for layer in getattr(cache, "layers", ())):
        if isinstance(layer, PagedLayer):
            layer.shared.is_reading = is_reading


class Generate(Override):
    def __init__(self, model: nn.Module, decoder: nn.Module) -> None:
        super().__init__(model, "generate")
        self._decoder = decoder
        self.total: Tally | None = None
        """Of all calls so far."""

    def _count(self, cache: Any) -> None:
        layers = (x for x in getattr(cache, "layers", ()) if isinstance(x, PagedLayer))
        if (layer := next(layers, None)) is not None:
            with _counting:
                tally = layer.owner.tally
                self.total = self.total or Tally(tally.sums.device, tally.layers)
                self.total.add(tally.sums)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = ("inputs", "input_ids", "inputs_embeds", "attention_mask")
        given = [*args[:1], *(kwargs.get(name) for name in names)]
        widths = [x.shape[1] for x in given if isinstance(x, Tensor) and x.dim() > 1]
        generation = Generation(self._decoder, max(widths, default=1))
        configs = (*args[1:2], kwargs.get("generation_config"), self.owner.generation_config)
        generation.drafts = any(
            kwargs.get(name) is not None or any(getattr(c, name, None) for c in configs)
            for name in ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")
        )
        caches = [kwargs.get("cache"), kwargs.get("past_key_values")]
        try:
            _mark_reading(caches, True)
            with running(generation), may_sample():
                output = self.stock(*args, **kwargs)
        finally:
            _mark_reading([*caches, generation.cache], False)
            self._count(generation.cache)
        ops.check_faults()  # here it delays no step
        return output


class NoteCopies(Override):
    """`generate` repeats its prompts before it reads them, and the copies can share their pages.

    Rows that merely have equal tokens do not, since a hook or an adapter may tell them apart.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, "_expand_inputs_for_generation")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        generation, copies = _generation.get(), kwargs.get("expand_size", 1)
        # Dropout would make the copies differ.
        if generation and copies > 1 and not any(m.training for m in self.owner.modules()):
            generation.copies = copies
        # It is a static method in some models and versions.
        stock = self._own or getattr_static(type(self.owner), self._name).__get__(self.owner)
        return stock(*args, **kwargs)


class CompileOnlyDecoding(Override):
    """With a static cache, `generate` would compile the chunks of a prompt too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, "get_compiled_call")

    def __call__(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        compiled, generation = self.stock(*args, **kwargs), _generation.get()

        def call(*inputs: Any, **keywords: Any) -> Any:
            is_reading = generation is not None and generation.reading
            return (self.owner if is_reading else compiled)(*inputs, **keywords)

        return call


class PassIds(Override):
    """A multimodal model gives its decoder only embeddings, which show no sentence ends."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs, sfi_ids=args[0] if args else kwargs.get("input_ids"))
