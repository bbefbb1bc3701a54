"""What the decoder cannot see of the call above it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn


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
    arguments: dict[str, Any] = field(default_factory=dict)
    is_given: bool = False
    """Whether the cache is the caller's."""
    hands_out: bool = False
    """Whether the caller has the cache afterwards."""
    model: object = None
    """What the prefix cache knows the model by, if this call uses that."""
    origin: str | None = None
    """The model's, once the call has needed it."""
    reused: int = 0
    """The prompt's tokens that were not read again."""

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


def current() -> Generation | None:
    return _generation.get()


@contextmanager
def running(generation: Generation) -> Iterator[None]:
    token = _generation.set(generation)
    try:
        yield
    finally:
        _generation.reset(token)
