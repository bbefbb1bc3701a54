"""Installs and removes the patch."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from sfi_cuda import ops
from sfi_cuda._core.boundaries import Tokenizer, boundary_table
from sfi_cuda._core.stats import Stats
from sfi_cuda._core.trace import Trace, TracedStep
from sfi_cuda._local.layers import Layers
from sfi_cuda._native import device as _device
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers import support
from sfi_cuda.integrations.transformers.attention import NAMES
from sfi_cuda.integrations.transformers.compile import CompileOnlyDecoding
from sfi_cuda.integrations.transformers.forward import DecoderForward
from sfi_cuda.integrations.transformers.generate import Generate, ModelForward, NoteDrafts
from sfi_cuda.integrations.transformers.generation import Generation, running
from sfi_cuda.integrations.transformers.models import gemma4
from sfi_cuda.integrations.transformers.models.mla import KeepLatent
from sfi_cuda.integrations.transformers.override import Override
from sfi_cuda.integrations.transformers.passes import Setup
from sfi_cuda.integrations.transformers.replay import Replayer
from sfi_cuda.integrations.transformers.reuse import file, identity
from sfi_cuda.integrations.transformers.reuse.media import Media
from sfi_cuda.integrations.transformers.reuse.prefill import PromptPrefill

_ATTRIBUTE = "_sfi_patch"


class Switches(NamedTuple):
    """The keywords of `patch` that are not settings of the method."""

    replay: bool = True
    cuda_graph: bool = True
    linear: bool = True
    prefix_cache: int = 0


class _Patch:
    def __init__(self, model: Any, setup: Setup, switches: Switches) -> None:
        self.model, self.decoder = model, support.decoder_of(model)
        self.setup, self._switches = setup, switches
        self.paged: list[int] = []
        """The numbers of the full-attention layers."""

    def install(self) -> None:
        model, decoder, switches = self.model, self.decoder, self._switches
        replayer = Replayer(decoder, switches.replay, switches.replay and switches.cuda_graph)
        media, linear = Media(model), switches.linear
        prompts = PromptPrefill(model, decoder, self.setup, media, switches.prefix_cache)
        self.forward = DecoderForward(model, decoder, self.setup, replayer, linear)
        self.generate = Generate(model, self.forward, prompts, media)
        self._overrides = [self.forward, self.generate, prompts, _ContinuousBatching(self)]
        self._overrides += [ModelForward(model, decoder, media, linear)]
        self._overrides += [NoteDrafts(model, "_get_candidate_generator")]
        self._overrides += [CompileOnlyDecoding(model, "get_compiled_call")]
        self._overrides += [KeepLatent(x) for x in decoder.modules() if hasattr(x, "expand_kv")]
        if hasattr(decoder, gemma4.SLICES):
            self._overrides.append(gemma4.KeepLastQueries(decoder, gemma4.SLICES))
        self._stock = decoder.config._attn_implementation
        setattr(model, _ATTRIBUTE, self)
        for override in self._overrides:
            override.install()
        self.set_active(True)

    def remove(self) -> None:
        delattr(self.model, _ATTRIBUTE)
        self.set_active(False)
        for override in self._overrides:
            override.remove()

    def set_active(self, is_active: bool) -> None:
        """An inactive patch stays installed, and the model runs as a stock one."""
        config = self.decoder.config
        if is_active:
            config._attn_implementation = NAMES[self._stock == "eager"]
        elif config._attn_implementation in NAMES:
            config._attn_implementation = self._stock
        for override in self._overrides:
            override.is_active = is_active


class _ContinuousBatching(Override):
    """It has a cache and an attention of its own, so the patch rests until its manager stops."""

    def __init__(self, patch: _Patch) -> None:
        super().__init__(patch.model, "init_continuous_batching")
        self._patch, self._has_warned = patch, False

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "continuous batching, as in generate_batch, runs on transformers' own dense "
                "attention: sfi_cuda does not speed it up",
                stacklevel=2,
            )
        self._patch.set_active(False)
        try:
            manager = self.stock(*args, **kwargs)
        except BaseException:
            self._resume()
            raise

        def end(method: Any, *args: Any, **kwargs: Any) -> None:
            try:
                method(manager, *args, **kwargs)
            finally:
                self._resume()

        for name in {"stop", "destroy"}.intersection(dir(manager)):
            setattr(manager, name, partial(end, getattr(type(manager), name)))
        return manager

    def _resume(self) -> None:
        if vars(self.owner).get(_ATTRIBUTE) is self._patch:
            self._patch.set_active(True)


class _Scope:
    """Leaving a `with` block brings back what was there before the patch."""

    def __init__(self, model: nn.Module, previous: _Patch | None) -> None:
        self._model, self._previous = model, previous

    def __enter__(self) -> nn.Module:
        return self._model

    def __exit__(self, *exception: object) -> None:
        unpatch(self._model)
        if (previous := self._previous) is not None:
            counts = previous.forward.tally, previous.generate.total
            previous.install()
            previous.forward.tally, previous.generate.total = counts


def patch(given: Any, tokenizer: Tokenizer | None, config: Config, switches: Switches) -> _Scope:
    model, boundaries = support.unwrapped(given), None
    support.require_supported(model)
    if config.budget is not None:
        tokenizer = support.find_tokenizer(model) if tokenizer is None else tokenizer
        boundaries = boundary_table(tokenizer, model.get_input_embeddings().weight.shape[0])
    scope = _Scope(given, vars(model).get(_ATTRIBUTE))
    try:
        unpatch(model)
        if (decoder := support.decoder_of(model)).config._attn_implementation in NAMES:
            raise ValueError("model shares its config with a patched model: give it a copy")
        setup = Setup(config, boundaries, any(hasattr(x, "expand_kv") for x in decoder.modules()))
        (new := _Patch(model, setup, switches)).install()
        layers = support.probe(model, setup, bool(switches.prefix_cache))
        setup.cuda_channels = _cuda_channels(layers)
        new.paged, new.forward.tally = sorted(layers.by_number), None
        identity.origin_of(model, config)  # Plain passes then only recall the weights' digests.
    except BaseException:
        scope.__exit__()
        raise
    return scope


def _cuda_channels(layers: Layers) -> int | None:
    held = layers.by_number.values()
    if not all(_device.is_async_device(layer.buffers.k_cache) for layer in held):
        return None
    channels = [
        x.shape.kv_heads * (x.shape.dim + (0 if x.shape.v_dim else x.shape.out_dim)) for x in held
    ]
    return sum(channels) // len(channels)


def unpatch(model: nn.Module) -> None:
    if (installed := vars(support.unwrapped(model)).get(_ATTRIBUTE)) is not None:
        installed.remove()


def _installed(model: nn.Module, advice: str) -> _Patch:
    installed: _Patch | None = vars(support.unwrapped(model)).get(_ATTRIBUTE)
    if installed is None:
        raise ValueError(f"model is not patched: {advice}")
    return installed


def prefill(model: nn.Module, ids: torch.Tensor, cache: Any) -> Any:
    if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int32, torch.int64):
        raise TypeError("input_ids must be a tensor of integers")
    if ids.dim() != 2 or not ids.numel():
        raise ValueError(f"input_ids has shape {list(ids.shape)}, but must be [batch, n]")
    return _installed(model, "patch it before it prefills a prompt").generate.prefill(ids, cache)


def decoding(model: nn.Module) -> AbstractContextManager[None]:
    return running(Generation(_installed(model, "patch it first").decoder, 0))


def save_cache(model: nn.Module, cache: Any, path: Path) -> None:
    file.save(_installed(model, "save its cache before unpatch").model, cache, path)


def load_cache(model: nn.Module, path: Path) -> Any:
    installed = _installed(model, "patch it before it loads a cache")
    return file.load(installed.model, installed.setup.config, path)


def stats(model: nn.Module, total: bool) -> Stats:
    installed = _installed(model, "read its stats before unpatch")
    ops.check_faults()
    tally = installed.generate.total if total else installed.forward.tally
    return Stats() if tally is None else tally.stats()


@contextmanager
def trace(model: nn.Module, layers: Collection[int]) -> Iterator[list[TracedStep]]:
    installed = _installed(model, "patch it before it is traced")
    if unknown := set(layers) - set(installed.paged):
        raise ValueError(
            f"layers has {unknown}, but only these have full attention: {installed.paged}"
        )
    (traces := installed.forward.traces).append(own := Trace(layers))
    try:
        yield own.steps
    finally:
        traces.remove(own)
