"""State of the current `generate` call, which the decoder's forward needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from sfi_cuda.integrations.transformers.passes import Inputs


@dataclass
class Generation:
    decoder: nn.Module
    prompt_width: int
    """Tokens before this column are prefill, however they are cut into passes."""
    cache: Any = None
    """The first that the decoder saw. Guidance, for one, runs a second."""
    has_drafts: bool = False
    """Whether it verifies drafts, from an assistant or from prompt lookup."""
    arguments: dict[str, Any] = field(default_factory=dict)
    is_cache_given: bool = False
    is_cache_returned: bool = False
    """Whether the caller has the cache afterwards."""
    uses_prefixes: bool = False
    origin: str | None = None
    """The model's digest, once the call has needed it."""
    reused: int = 0
    """The prompt's tokens that were not prefilled again."""
    whole_prefill: str | None = None
    """Why no part of the prompt may be reused."""


_current: ContextVar[Generation | None] = ContextVar("sfi_generation", default=None)


def current() -> Generation | None:
    return _current.get()


@contextmanager
def pausing(call: Callable[[], None] | None) -> Iterator[None]:
    """Sets `after_chunk`."""
    token = after_chunk.set(call)
    try:
        yield
    finally:
        after_chunk.reset(token)


@contextmanager
def running(call: Generation) -> Iterator[None]:
    token = _current.set(call)
    try:
        yield
    finally:
        _current.reset(token)


after_chunk: ContextVar[Callable[[], None] | None] = ContextVar("sfi_after_chunk", default=None)
"""If it is set, each chunk of a long prompt is a pass of its own, and is followed by this call. So
the cache keeps the chunks so far if that raises, or if a later chunk is interrupted."""


def of(decoder: nn.Module, cache: Any) -> Generation | None:
    """The running `generate` call, if this is its decoder and its cache."""
    call = current()
    if call is None or call.decoder is not decoder:
        return None
    return call if call.cache is None or call.cache is cache else None


def prompt_end(decoder: nn.Module, inputs: Inputs, cached: int) -> int:
    """The column from which a pass's tokens are decode steps. Refuses two stock faults."""
    call, count = of(decoder, inputs.cache), inputs.tokens.shape[1]
    if call is None:
        limit = getattr(decoder.config, "original_max_position_embeddings", None)
        if not cached and count == 1 and limit and starts_over(decoder, limit + 1):
            raise ValueError(
                f"at original_max_position_embeddings, {limit} tokens, this version of "
                "transformers drops the cache and goes on without the text so far: upgrade "
                "transformers, or start from a prompt that is longer than that"
            )
        return cached + count if count > 1 or not cached else cached
    if call.has_drafts and call.cache is None and cached and count >= call.prompt_width:
        raise ValueError(
            "with prompt lookup or an assistant, transformers reads the whole prompt again "
            f"after the {cached} tokens that the cache already holds, which gives wrong "
            "tokens: start from an empty cache, or generate without drafts"
        )
    # Only with drafts, or under `sfi_cuda.decoding`, can a pass of several tokens hold steps.
    has_steps = (call.has_drafts or not call.prompt_width) and inputs.ids is not None
    return call.prompt_width if count == 1 or has_steps else cached + count


def starts_over(decoder: nn.Module, tokens: int) -> bool:
    """Whether a pass of so many tokens, on a new cache, continues the running `generate` call.

    Phi-3 drops its cache and prefills all tokens again when its rotary embedding changes.
    """
    call = current()
    if call is None or call.decoder is not decoder or call.cache is None:
        return False
    return tokens == int(call.cache.get_seq_length()) + 1
