"""Installs and removes the patch."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel

from sfi_cuda import ops
from sfi_cuda._core.boundaries import Tokenizer, boundary_table
from sfi_cuda._core.stats import Stats
from sfi_cuda._core.trace import Trace, TracedStep
from sfi_cuda._local.layers import Layers
from sfi_cuda._native import device as _device
from sfi_cuda._selftest.check import check_once
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers.attention import NAMES
from sfi_cuda.integrations.transformers.cache.paged import PagedLayer
from sfi_cuda.integrations.transformers.forward import Forward, ModelForward
from sfi_cuda.integrations.transformers.generate import CompileOnlyDecoding, Generate, NoteDrafts
from sfi_cuda.integrations.transformers.generation import Generation, running
from sfi_cuda.integrations.transformers.models import gemma4 as _gemma4
from sfi_cuda.integrations.transformers.models.mla import KeepLatent
from sfi_cuda.integrations.transformers.override import Override
from sfi_cuda.integrations.transformers.passes import hand_on_pass
from sfi_cuda.integrations.transformers.planner import Planner
from sfi_cuda.integrations.transformers.replay import Replayer
from sfi_cuda.integrations.transformers.reuse import file as _file
from sfi_cuda.integrations.transformers.reuse.checkpoints import can_continue
from sfi_cuda.integrations.transformers.reuse.media import Media
from sfi_cuda.integrations.transformers.reuse.prefill import ReadPrompt

_ATTRIBUTE = "_sfi_patch"
_PROBED_TOKENS = 64  # with fp8, to find the layers that it cannot hold


class Switches(NamedTuple):
    """The keywords of `patch` that are no settings of the method."""

    replay: bool = True
    cuda_graph: bool = True
    linear: bool = True
    prefix_cache: int = 0


class _Patch:
    def __init__(
        self, model: Any, config: Config, boundaries: torch.Tensor | None, switches: Switches
    ) -> None:
        self.model, self.config, self._switches = model, config, switches
        self.decoder = _decoder_of(model)
        self._latent = [m for m in self.decoder.modules() if hasattr(m, "expand_kv")]
        self.planner = Planner(self.decoder, config, boundaries, bool(self._latent))
        self.paged: list[int] = []
        """The numbers of the full-attention layers."""
        self._hooked: list[nn.Module] = []
        self.can_continue = True

    def install(self) -> None:
        model, decoder, (replay, cuda_graph, linear, prefix) = (
            self.model,
            self.decoder,
            self._switches,
        )
        replayer, media = Replayer(decoder, replay, replay and cuda_graph), Media(model)
        self.reading = reading = ReadPrompt(model, decoder, self.config, media, prefix)
        reading.can_continue = self.can_continue
        self.forward = Forward(model, decoder, self.planner, replayer, linear)
        self.generate = Generate(model, self.forward, reading, media)
        self._overrides = [self.forward, self.generate, reading]
        self._overrides += [
            ModelForward(model, decoder, media, linear),
            NoteDrafts(model),
            CompileOnlyDecoding(model),
            _ContinuousBatching(self),
        ]
        self._overrides += map(KeepLatent, self._latent)
        if hasattr(decoder, _gemma4.SLICES):
            self._overrides.append(_gemma4.KeepLastQueries(decoder, _gemma4.SLICES))
        self._stock = decoder.config._attn_implementation
        setattr(model, _ATTRIBUTE, self)
        for override in self._overrides:
            override.install()
        self.hook(self._hooked)
        self.set_active(True)

    def hook(self, attentions: list[nn.Module]) -> None:
        self._hooked = attentions
        self._hooks = [
            x.register_forward_pre_hook(hand_on_pass, with_kwargs=True) for x in attentions
        ]

    def remove(self) -> None:
        delattr(self.model, _ATTRIBUTE)
        self.set_active(False)
        for override in self._overrides:
            override.remove()
        for hook in self._hooks:
            hook.remove()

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
    model, boundaries = _unwrapped(given), None
    _check(model)
    if config.budget is not None:
        tokenizer = _find_tokenizer(model) if tokenizer is None else tokenizer
        boundaries = boundary_table(tokenizer, model.get_input_embeddings().weight.shape[0])
    scope = _Scope(given, vars(model).get(_ATTRIBUTE))
    try:
        unpatch(model)
        if _decoder_of(model).config._attn_implementation in NAMES:
            raise ValueError("model shares its config with a patched model: give it a copy")
        new = _Patch(model, config, boundaries, switches)
        new.install()
        try:
            layers, new.can_continue = _probe(model, config)
        except ValueError:  # Perhaps only because its layers do not hand the pass on.
            new.hook([x for x in new.decoder.modules() if type(x).__name__.endswith("Attention")])
            layers, new.can_continue = _probe(model, config)
        new.planner.too_wide, new.paged = layers.too_wide, sorted(layers.by_number)
        new.config = new.planner.config = _for_devices(config, layers)
        new.forward.tally, new.reading.can_continue = None, new.can_continue
    except BaseException:
        scope.__exit__()
        raise
    return scope


def _for_devices(config: Config, layers: Layers) -> Config:
    held = layers.by_number.values()
    if not all(_device.is_async_device(layer.buffers.k_cache) for layer in held):
        return config
    channels = [
        x.shape.kv_heads * (x.shape.dim + (0 if x.shape.v_dim else x.shape.out_dim)) for x in held
    ]
    return config.on_cuda(sum(channels) // len(channels))


def unpatch(model: nn.Module) -> None:
    if (installed := vars(_unwrapped(model)).get(_ATTRIBUTE)) is not None:
        installed.remove()


def _installed(model: nn.Module, advice: str) -> _Patch:
    installed: _Patch | None = vars(_unwrapped(model)).get(_ATTRIBUTE)
    if installed is None:
        raise ValueError(f"model is not patched: {advice}")
    return installed


def prefill(model: nn.Module, ids: torch.Tensor, cache: Any) -> Any:
    if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int32, torch.int64):
        raise TypeError("input_ids must be a tensor of integers")
    if ids.dim() != 2 or not ids.numel():
        raise ValueError(f"input_ids has shape {list(ids.shape)}, but must be [batch, n]")
    return _installed(model, "patch it before it reads a prompt").generate.prefill(ids, cache)


def decoding(model: nn.Module) -> AbstractContextManager[None]:
    return running(Generation(_installed(model, "patch it first").decoder, 0, reading=False))


def save_cache(model: nn.Module, cache: Any, path: Path) -> None:
    _file.save(_installed(model, "save its cache before unpatch").model, cache, path)


def load_cache(model: nn.Module, path: Path) -> Any:
    installed = _installed(model, "patch it before it loads a cache")
    return _file.load(installed.model, installed.config, path)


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
    installed.forward.traces.append(own := Trace(layers))
    traces = installed.forward.traces
    try:
        yield own.steps
    finally:
        traces.remove(own)


def _unwrapped(model: Any) -> Any:
    """The transformers model inside torch.compile's and PEFT's wrappers."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, PreTrainedModel) or not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("model cannot be patched: it has a prompt-learning PEFT adapter")
    return model.get_base_model()


def _decoder_of(model: Any) -> Any:
    decoder = model.get_decoder()
    if decoder is model:
        decoder = next((m for m in model.children() if isinstance(m, PreTrainedModel)), None)
    if not isinstance(decoder, PreTrainedModel):
        raise ValueError(f"model cannot be patched: {type(model).__name__} shows no text decoder")
    return decoder


def _check(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {name}, but must be a transformers PreTrainedModel")
    if model.config.is_encoder_decoder:
        raise ValueError(f"model cannot be patched: {name} is an encoder-decoder model")
    if getattr(model.config.get_text_config(), "cross_attention_layers", None):
        raise ValueError(f"model cannot be patched: {name} has cross-attention layers")
    if not model.can_generate():
        raise ValueError(f"model cannot be patched: {name} does not generate text")
    if getattr(model.config, "alibi", False) or any(
        re.match("build.*alibi", x) for x in dir(model.base_model)
    ):
        raise ValueError(f"model cannot be patched: {name} uses ALiBi")
    if not any(re.search("Attention|Attn|MLA", type(m).__name__) for m in model.modules()):
        raise ValueError(f"model cannot be patched: {name} has no attention")
    if not model._can_set_attn_implementation():
        raise ValueError(f"model cannot be patched: {name} has attention code of its own")
    if not hasattr(model.get_input_embeddings(), "weight"):
        raise ValueError(f"model cannot be patched: {name} has no single vocabulary of tokens")


def _find_tokenizer(model: Any) -> Tokenizer:
    if not model.name_or_path:
        raise ValueError("model has no name or folder to load a tokenizer from: pass tokenizer=")
    try:
        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(
            model.name_or_path, trust_remote_code=False
        )
    except Exception as error:
        raise ValueError(
            f"no tokenizer loads from {model.name_or_path!r}: pass tokenizer=. ({error})"
        ) from error
    return tokenizer


def _probe(model: Any, config: Config) -> tuple[Layers, bool]:
    """Runs a tiny prefill and a decode step, so that what cannot work fails now.

    Also says whether a later prompt can continue the model's linear layers.
    """
    modes = {module: module.training for module in model.modules()}
    count, vocabulary = 2, model.get_input_embeddings().weight.shape[0]
    if config.cache_dtype is not None:
        count = min(
            _PROBED_TOKENS, getattr(model.config, "max_position_embeddings", _PROBED_TOKENS + 3) - 3
        )
    # From the middle of the vocabulary, where no token is special.
    ids = (vocabulary // 4 + torch.arange(count, device="cpu") * 97 % (vocabulary // 4 + 1))[None]
    ids = ids if model.device.type == "meta" else ids.to(model.device)
    try:
        model.eval()
        with torch.no_grad(), running(Generation(nn.Module(), 0)):  # so nothing is noted
            output = model(input_ids=ids, use_cache=True)
            name = "cache" if "cache" in output else "past_key_values"
            if name not in output:
                raise ValueError(f"{type(model).__name__} keeps no KV cache")

            def run(tokens: int, cache: Any) -> None:
                model(input_ids=ids[:, :tokens], use_cache=True, **{name: cache})

            run(1, output[name])
            continues = can_continue(partial(run, 2), output[name])
    except Exception as error:
        raise ValueError(f"model cannot be patched: {error}") from error
    finally:
        for module, training in modes.items():
            module.training = training
    paged = next(layer for layer in output[name].layers if isinstance(layer, PagedLayer))
    for layer in paged.owner.layers.by_number.values():
        keys, shape = layer.buffers.k_cache, layer.shape
        if _device.is_async_device(keys):
            dim, v_dim = max(keys.shape[3], layer.v_dim), layer.v_dim if shape.v_dim else None
            check_once(layer.device, layer.dtype, dim, v_dim, shape.is_fp8)
    return paged.owner.layers, continues
