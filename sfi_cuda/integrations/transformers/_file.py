"""A cache as a safetensors file. docs/caches.md describes the format."""

from __future__ import annotations

import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import LinearAttentionLayer

from sfi_cuda._files import replacing
from sfi_cuda._local import saved
from sfi_cuda._local.cache import LocalCache
from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers import _identity
from sfi_cuda.integrations.transformers._adopt import dress, find_adopted, layers_of
from sfi_cuda.integrations.transformers._layer import PagedLayer

_KEY = "sfi_cuda"


def save(model: Any, cache: Any, path: Path, prompt: str | None) -> None:
    """`prompt` is a digest of the tokens, for a reader that wants just these."""
    if type(cache) not in (DynamicCache, StaticCache):
        raise TypeError(
            f"cache is a {type(cache).__name__}, but must be a DynamicCache or a StaticCache"
        )
    if (found := find_adopted(cache)) is None or not found.shared.owner.width:
        raise ValueError(
            "the cache is empty, or was edited or used by a stock model since its last patched pass"
        )
    if (filled_by := found.shared.filled_by) is not None:
        decoder, adapters = filled_by[0](), filled_by[1]
        if not any(module is decoder for module in model.modules()):
            raise ValueError("the cache was filled by another model")
        if adapters != (now := _identity.adapters_of(decoder)):
            raise ValueError(f"the cache was filled with the adapters {adapters}, not {now}")
    stored = found.shared.owner.__getstate__()
    header, tensors = stored["header"] | {"capacity": 0}, stored["tensors"]
    for number, layer in enumerate(cache.layers):
        own = _stock_tensors(layer, found.shared.owner.width)
        tensors |= {f"{number}.{name}": x.detach().clone().contiguous() for name, x in own.items()}
    header |= {"model": _identity.describe(model), "tensors": sorted(tensors)}
    header |= {} if prompt is None else {"prompt": prompt}
    header["checksum"] = _checksum(header, tensors)
    with replacing(path) as draft:
        try:
            save_file(tensors, draft, {_KEY: json.dumps(header, sort_keys=True)})
        except SafetensorError as error:
            raise OSError(f"{path} cannot be written: {error}") from error


def load(model: Any, config: Config, path: Path, prompt: str | None) -> DynamicCache:
    path.open("rb").close()  # Its errors name the cause.
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise ValueError("it is a safetensors file, but no cache of sfi_cuda")
            header = json.loads(text)
            saved.require_format(header["format"])
            _identity.require_same("another model", header["model"], _identity.describe(model))
            configs = saved.config_of(header["settings"]), config
            _identity.require_same("other settings", *map(saved.selection_settings, configs))
            if prompt is not None and header.get("prompt") != prompt:
                raise ValueError(
                    "it was saved for another document, system prompt, or date in the chat template"
                )
            tensors = {name: file.get_tensor(name) for name in header["tensors"]}
        if "checksum" in header and header.pop("checksum") != _checksum(header, tensors):
            raise ValueError("it is damaged: its checksum is wrong")
        devices = _devices(model)
        for name, x in tensors.items():
            tensors[name] = x.to(devices.get(name.partition(".")[0], model.device))
        return _build(model, {"header": header, "tensors": tensors})
    except (SafetensorError, json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is truncated, damaged, or no saved cache ({error})") from error
    except ValueError as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from error


def saved_dtype(path: Path) -> object:
    """The name of the model's dtype. None for a file that `load` would refuse."""
    with (
        suppress(OSError, SafetensorError, ValueError, KeyError, TypeError),
        safe_open(path, "pt") as file,
    ):
        return json.loads((file.metadata() or {})[_KEY])["model"]["dtype"]
    return None


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    checksum = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name in header["tensors"]:
        checksum = zlib.crc32(
            tensors[name].cpu().flatten().view(torch.uint8).numpy().data, checksum
        )
    return checksum


def _devices(model: Any) -> dict[str, torch.device]:
    """By the layers' numbers."""
    return {
        str(module.layer_idx): weight.device
        for module in model.get_decoder().modules()
        if hasattr(module, "layer_idx")
        and (weight := next(module.parameters(), None)) is not None
        and not weight.is_meta
    }


def _stock_tensors(layer: Any, width: int) -> dict[str, Tensor]:
    """The part of a layer that transformers keeps: a sliding window, a linear state, or both."""
    tensors: dict[str, Tensor] = {}
    if not isinstance(layer, PagedLayer) and getattr(layer, "keys", None) is not None:
        tensors |= {"keys": layer.keys[:, :, :width], "values": layer.values[:, :, :width]}
    for i in range(layer.number_of_states) if isinstance(layer, LinearAttentionLayer) else ():
        if layer.is_conv_states_initialized[i]:
            tensors[f"conv_state.{i}"] = layer.conv_states[i][..., -layer.conv_kernel_size[i] :]
        if layer.is_recurrent_states_initialized[i]:
            tensors[f"recurrent_state.{i}"] = layer.recurrent_states[i]
    return tensors


def _build(model: Any, stored: saved.Stored) -> DynamicCache:
    owner, tensors = object.__new__(LocalCache), stored["tensors"]
    owner.__setstate__(stored)
    model_config = model.config.get_text_config()
    cache = DynamicCache(config=model_config)
    layers = layers_of(cache, model_config)[0]
    for number, layer in enumerate(layers):
        if f"{number}.keys" in tensors:
            layer.update(tensors[f"{number}.keys"], tensors[f"{number}.values"])
            layer.cumulative_length = owner.width
        for i in range(layer.number_of_states) if isinstance(layer, LinearAttentionLayer) else ():
            if (state := tensors.get(f"{number}.conv_state.{i}")) is not None:
                layer.update_conv_state(state, state_idx=i)
            if (state := tensors.get(f"{number}.recurrent_state.{i}")) is not None:
                layer.update_recurrent_state(state, state_idx=i)
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(owner.width)
    dress(layers, list(owner.layers.lease.layers), owner)
    cache.layers[:] = layers
    return cache
