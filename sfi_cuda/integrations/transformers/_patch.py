"""Installs and removes the patch."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel

from sfi_cuda import _device, ops
from sfi_cuda._boundaries import Tokenizer, boundary_table
from sfi_cuda._check import check_once
from sfi_cuda._stats import Stats, Tally
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers._attention import NAME
from sfi_cuda.integrations.transformers._forward import Forward, Generate, PrepareInputs

_ATTRIBUTE = "_sfi_patch"


class _Patch:
    def __init__(self, model: Any, config: Config, boundaries: torch.Tensor | None) -> None:
        self.model = model
        self.decoder = model.get_decoder()
        self.forward = Forward(self.decoder, config, boundaries)
        self._overrides = (self.forward, PrepareInputs(model), Generate(model))
        self._stock = self.decoder.config._attn_implementation

    def install(self) -> None:
        for override in self._overrides:
            override.install()
        self.decoder.config._attn_implementation = NAME
        setattr(self.model, _ATTRIBUTE, self)

    def remove(self) -> None:
        delattr(self.model, _ATTRIBUTE)
        if self.decoder.config._attn_implementation == NAME:
            self.decoder.config._attn_implementation = self._stock
        for override in self._overrides:
            override.remove()


class _Scope:
    """Leaving a `with` block brings back what was there before the patch."""

    def __init__(self, model: nn.Module, previous: _Patch | None) -> None:
        self._model, self._previous = model, previous

    def __enter__(self) -> nn.Module:
        return self._model

    def __exit__(self, *exception: object) -> None:
        unpatch(self._model)
        if self._previous is not None:
            self._previous.install()


def patch(model: Any, tokenizer: Tokenizer | None, config: Config) -> _Scope:
    _check(model)
    boundaries = None
    if config.budget is not None:
        tokenizer = _find_tokenizer(model) if tokenizer is None else tokenizer
        boundaries = boundary_table(tokenizer, model.get_input_embeddings().weight.shape[0])
    scope = _Scope(model, vars(model).get(_ATTRIBUTE))
    try:
        unpatch(model)
        if model.get_decoder().config._attn_implementation == NAME:
            raise ValueError("model shares its config with a patched model: give it a copy")
        new = _Patch(model, config, boundaries)
        new.install()
        _probe(model)
        new.forward.tally = Tally()
    except BaseException:
        scope.__exit__()
        raise
    return scope


def unpatch(model: nn.Module) -> None:
    if (installed := vars(model).get(_ATTRIBUTE)) is not None:
        installed.remove()


def stats(model: nn.Module) -> Stats:
    installed: _Patch | None = vars(model).get(_ATTRIBUTE)
    if installed is None:
        raise ValueError("model is not patched: read its stats before unpatch")
    ops.check_faults()
    return installed.forward.tally.stats()


def _check(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {name}, but must be a transformers PreTrainedModel")
    if model.config.is_encoder_decoder:
        raise ValueError(f"model cannot be patched: {name} is an encoder-decoder model")
    if not model.can_generate():
        raise ValueError(f"model cannot be patched: {name} does not generate text")
    if not model._supports_attention_backend:
        raise ValueError(f"model cannot be patched: {name} has attention code of its own")


def _find_tokenizer(model: Any) -> Tokenizer:
    if not model.name_or_path:
        raise ValueError("model has no name or folder to load a tokenizer from: pass tokenizer=")
    try:
        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    except Exception as error:
        raise ValueError(
            f"no tokenizer loads from {model.name_or_path!r}: pass tokenizer=. ({error})"
        ) from error
    return tokenizer


def _probe(model: Any) -> None:
    """Runs a tiny prefill and a decode step, so that what cannot work fails now."""
    modes = {module: module.training for module in model.modules()}
    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    try:
        model.eval()
        with torch.no_grad():
            output = model(input_ids=ids, use_cache=True)
            name = "cache" if "cache" in output else "past_key_values"
            model(input_ids=ids[:, :1], use_cache=True, **{name: output[name]})
    except Exception as error:
        raise ValueError(f"model cannot be patched: {error}") from error
    finally:
        for module, training in modes.items():
            module.training = training
    for layer in output[name].layers[0].controller.layers.values():
        if _device.runs_ahead(layer.k):
            check_once(layer.device, layer.dtype, layer.dim)
