"""What the decoder cannot see of the calls above it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from sfi_cuda import ops
from sfi_cuda._core.stats import Tally
from sfi_cuda._lock import LOCK
from sfi_cuda._native.graphs import may_sample
from sfi_cuda.integrations.transformers._layer import PagedLayer, Shared
from sfi_cuda.integrations.transformers._override import Override

if TYPE_CHECKING:
    from sfi_cuda.integrations.transformers._forward import Forward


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

    @property
    def splits_passes(self) -> bool:
        """Whether a pass of several tokens can hold decode steps. Any other is all prompt."""
        return self.drafts or not self.prompt_width

    def refuse_second_reading(self, cached: int, new: int) -> None:
        if self.drafts and self.cache is None and cached and new >= self.prompt_width:
            raise ValueError(
                "with prompt lookup or an assistant, transformers reads the whole prompt again "
                f"after the {cached} tokens that the cache already holds, which gives wrong "
                "tokens: start from an empty cache, or generate without drafts"
            )


_generation: ContextVar[Generation | None] = ContextVar("sfi_generation", default=None)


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


def _shared_of(*caches: Any) -> set[Shared]:
    layers = (layer for cache in caches for layer in getattr(cache, "layers", ()))
    return {x.shared for x in layers if isinstance(x, PagedLayer) and x.is_paged}


class Generate(Override):
    def __init__(self, model: nn.Module, forward: Forward) -> None:
        super().__init__(model, "generate")
        self._decoder, self._replayer = forward.owner, forward.replayer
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
        given = [*args[:1], *(kwargs.get(name) for name in names)]
        widths = [x.shape[1] for x in given if isinstance(x, Tensor) and x.dim() > 1]
        generation = Generation(self._decoder, max(widths, default=1))
        caches = [kwargs.get("cache"), kwargs.get("past_key_values")]
        try:
            for shared in _shared_of(*caches):
                shared.is_reading = True
            with running(generation), may_sample():
                output = self.stock(*args, **kwargs)
        finally:
            for shared in _shared_of(*caches, generation.cache):
                shared.is_reading = False
                self._replayer.forget(shared)
            for shared in _shared_of(generation.cache):
                self._count(shared.owner.tally)
        ops.check_faults()  # here it delays no step
        return output

    def _count(self, tally: Tally) -> None:
        with LOCK:
            self.total = self.total or Tally(tally.sums.device, tally.layers)
            self.total.merge(tally)


class NoteDrafts(Override):
    """`generate` asks for a source of drafts once it has the whole prompt."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, "_get_candidate_generator")

    def call(self, *args: Any, input_ids: Tensor, **kwargs: Any) -> Any:
        if (generation := _generation.get()) is not None:
            generation.drafts = True
            generation.prompt_width = input_ids.shape[1] or generation.prompt_width
        return self.stock(*args, input_ids=input_ids, **kwargs)


class CompileOnlyDecoding(Override):
    """With a static cache, `generate` would compile the chunks of a prompt too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, "get_compiled_call")

    def call(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        compiled, generation = self.stock(*args, **kwargs), _generation.get()

        def choose(*inputs: Any, **keywords: Any) -> Any:
            is_reading = generation is not None and generation.reading
            return (self.owner if is_reading else compiled)(*inputs, **keywords)

        return choose
