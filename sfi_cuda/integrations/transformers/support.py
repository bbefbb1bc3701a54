"""Finds out what a model needs from the patch, and refuses one that cannot work."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel

from sfi_cuda._core.boundaries import Tokenizer
from sfi_cuda._local.layers import Layers
from sfi_cuda._native import device as _device
from sfi_cuda._selftest.check import check_once
from sfi_cuda.integrations.transformers.cache.paged import states_of, unpaged_layers
from sfi_cuda.integrations.transformers.generation import Generation, running
from sfi_cuda.integrations.transformers.passes import Setup
from sfi_cuda.integrations.transformers.reuse.checkpoints import can_continue

_PROBED_TOKENS = 64  # with fp8, to find the layers that it cannot hold


def unwrapped(model: Any) -> Any:
    """The transformers model inside torch.compile's and PEFT's wrappers."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, PreTrainedModel) or not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("model cannot be patched: it has a prompt-learning PEFT adapter")
    return model.get_base_model()


def decoder_of(model: Any) -> Any:
    decoder = model.get_decoder()
    if decoder is model:
        decoder = next((m for m in model.children() if isinstance(m, PreTrainedModel)), None)
    if not isinstance(decoder, PreTrainedModel):
        raise ValueError(f"model cannot be patched: {type(model).__name__} shows no text decoder")
    return decoder


def require_supported(model: Any) -> None:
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


def find_tokenizer(model: Any) -> Tokenizer:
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


def probe(model: Any, setup: Setup, has_prefix_cache: bool) -> Layers:
    """Fills in `setup` from a tiny prefill and a step, so that what cannot work fails now."""
    modes = {module: module.training for module in model.modules()}
    count, vocabulary = 2, model.get_input_embeddings().weight.shape[0]
    context = getattr(decoder_of(model).config, "max_position_embeddings", None) or 1 << 20
    if setup.config.cache_dtype is not None:
        count = min(_PROBED_TOKENS, context - 3)
    # From the middle of the vocabulary, where no token is special.
    ids = (vocabulary // 4 + torch.arange(count, device="cpu") * 97 % (vocabulary // 4 + 1))[None]
    ids = ids if model.device.type == "meta" else ids.to(model.device)
    try:
        model.eval()
        with torch.no_grad(), running(Generation(nn.Module(), 0)):  # so nothing is noted
            output = model(input_ids=ids, use_cache=True)
            name = "cache" if "cache" in output else "past_key_values"
            if (cache := output.get(name)) is None:
                raise ValueError(f"{type(model).__name__} keeps no KV cache")

            def run(tokens: int, cache: Any, **options: Any) -> Any:
                return model(input_ids=ids[:, :tokens], use_cache=True, **{name: cache}, **options)

            run(1, cache)
            setup.can_continue = can_continue(partial(run, 2), cache)
            step = partial(run, 1, position_ids=ids.new_full((1, 1), count + 1))
            # `generate` passes positions only to a model that names them.
            if has_prefix_cache and "position_ids" in inspect.signature(model.forward).parameters:
                setup.allows_padding = _ignores_columns(step, cache, context - 2)
    except Exception as error:
        raise ValueError(f"model cannot be patched: {error}") from error
    finally:
        for module, training in modes.items():
            module.training = training
    (state,) = states_of(cache)
    for layer in state.kv.layers.by_number.values():
        keys, shape = layer.buffers.k_cache, layer.shape
        if _device.is_async_device(keys):
            dim, v_dim = max(keys.shape[3], layer.v_dim), layer.v_dim if shape.v_dim else None
            check_once(layer.device, layer.dtype, dim, v_dim, shape.is_fp8)
    setup.too_wide = state.kv.layers.too_wide
    return state.kv.layers


def _ignores_columns(step: Callable[[Any], Any], cache: Any, column: int) -> bool:
    """Whether a token's result depends on its `position_ids` alone, and not on its column too.

    Left padding moves only the columns. Llama 4 counts those, and unpaged layers see the padding.
    """
    if unpaged_layers(cache):
        return False
    plain, moved = copy.deepcopy(cache), copy.deepcopy(cache)
    for layer in moved.layers:
        layer.get_seq_length = lambda: column
    return torch.equal(step(plain).logits, step(moved).logits)
