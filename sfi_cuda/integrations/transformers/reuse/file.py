"""A cache as a safetensors file, in format 2.

The file's metadata holds JSON under `sfi_cuda`, with these fields:

    format             2
    model, settings    the model's config, dtype and adapters; the `Config`
    weights, buffers   each weight's XXH3 digest; the values of small computed buffers
    layers, depth      each paged layer's heads and dtype, by its number; how many there are
    sources, too_wide  the layers that read another's keys; those that were kept out of fp8
    checksum           optional: the CRC-32 of the other fields as sorted JSON, then of the tensors
    windows            for each layer that transformers keeps, its sliding window, or null
    media              a digest of the prompt's images; empty for text, and null if unknown
    tensors            the names below
    date               optional, from `--prompt-cache`: the one that the chat template has shown
    capacity, origin   0; null

The tensors are these, where N is a layer's number:

    mask, table        which positions are tokens; each row's pages, then -1
    ids                each position's token, -1 if it is unknown, and -2 for padding
    shifts             what Qwen adds to the positions after an image
    fast_left, prompt_tokens, N.queries
                       the schedule, and the last queries of a prompt that may go on
    N.k_cache, .v_cache, .scales, .key_norms
                       [pages, kv_heads, 128, ...]; a shared page is stored once, and fp8 as bytes
    N.selection, .selection_lens, .value_fit, .exact_keys
                       each row's state
    N.keys, .values, .conv_state.I, .recurrent_state.I
                       sliding-window, linear-attention and Mamba layers
    checkpoint.W.*     the same at the earlier width W

Files of format 1 still open. They have no tokens, and identify each weight by about 1,024 samples.
One from `--prompt-cache` has a digest of its tokens under `prompt`.
"""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from sfi_cuda._files import replacing
from sfi_cuda._local import saved
from sfi_cuda._local.cache import LocalCache
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers.cache.convert import layers_of, wrap_layers
from sfi_cuda.integrations.transformers.cache.edits import install, stock_class
from sfi_cuda.integrations.transformers.cache.paged import find_state
from sfi_cuda.integrations.transformers.reuse import checkpoints, identity

_KEY = "sfi_cuda"


def save(model: Any, cache: Any, path: Path, date: str | None = None) -> None:
    if stock_class(cache) not in (DynamicCache, StaticCache):
        raise TypeError(
            f"cache is a {type(cache).__name__}, but must be a DynamicCache or a StaticCache"
        )
    if (state := find_state(cache)) is None or not state.kv.width:
        raise ValueError(
            "the cache is empty, or was edited or used by a stock model since its last patched pass"
        )
    kv = state.kv
    if kv.transcript.origin not in (None, identity.origin_of(model, kv.config)):
        raise ValueError(
            "the cache was filled with other weights, settings or adapters: fill it again with "
            "sfi_cuda.prefill"
        )
    stored = kv.__getstate__()
    header, tensors = stored["header"] | {"capacity": 0, "origin": None}, stored["tensors"]
    for name, x in checkpoints.unpaged_tensors(cache.layers, kv.width).items():
        tensors[name] = x.clone(memory_format=torch.contiguous_format)
    header |= identity.header_of(model) | {"tensors": sorted(tensors)}
    header["windows"] = {
        str(number): layer.get_max_length() if layer.is_sliding else None
        for number, layer in enumerate(cache.layers)
        if checkpoints.keeps_keys(layer) and not hasattr(layer, "conv_states")
        if not layer.is_compileable
    }
    header |= {"date": date} if date else {}
    header["checksum"] = _checksum(header, tensors)
    with replacing(path, is_private=True) as draft:
        try:
            save_file(tensors, draft, {_KEY: json.dumps(header, sort_keys=True)})
        except SafetensorError as error:
            raise OSError(f"{path} cannot be written: {error}") from error


def load(model: Any, config: Config, path: Path) -> DynamicCache:
    path.open("rb").close()  # Its errors name the cause.
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise ValueError("it is a safetensors file, but no cache of sfi_cuda")
            header = json.loads(text)
            saved.require_format(header["format"])
            for name in ("cache_dtype", "prompt_budget"):  # They change the keys and values.
                if (stored := header["settings"].get(name)) != getattr(config, name):
                    raise ValueError(
                        f"it was saved with other settings: {name} was {stored!r}, and is now "
                        f"{getattr(config, name)!r}"
                    )
            identity.require_match(model, header)
            tensors = {name: file.get_tensor(name) for name in header["tensors"]}
        if "checksum" in header and header.pop("checksum") != _checksum(header, tensors):
            raise ValueError("it is damaged: its checksum is wrong")
        devices = checkpoints.devices_of(model)
        for name, x in tensors.items():
            if not name.startswith(saved.CHECKPOINT):
                tensors[name] = x.to(devices.get(name.partition(".")[0], model.device))
        return _build(model, {"header": header, "tensors": tensors})
    except (SafetensorError, json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is truncated, damaged, or no saved cache ({error})") from error
    except ValueError as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from error


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    checksum = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name in header["tensors"]:
        checksum = zlib.crc32(
            tensors[name].cpu().flatten().view(torch.uint8).numpy().data, checksum
        )
    return checksum


def _build(model: Any, stored: saved.Stored) -> DynamicCache:
    kv, model_config = object.__new__(LocalCache), model.config.get_text_config()
    kv.__setstate__(stored)
    kv.transcript = kv.transcript._replace(origin=identity.origin_of(model, kv.config))
    cache = DynamicCache(config=model_config)
    layers = layers_of(cache, model_config)[0]
    for number, window in stored["header"].get("windows", {}).items():
        layers[int(number)] = DynamicSlidingWindowLayer(window) if window else DynamicLayer()
    wrap_layers(layers, list(kv.layers.lease.layers), kv)
    checkpoints.restore(model, layers, stored["tensors"], kv.width)
    if kv.width not in kv.transcript.checkpoints:
        checkpoints.take_checkpoint(kv, layers)
    install(cache, layers)
    return cache
