"""What a saved cache records of its model, and how a wrong model is told from the right one."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sfi_cuda.integrations.transformers._inspect import plain_tensors

# These say how a model is loaded or sampled from, and not what it computes.
_INCIDENTAL = {"transformers_version", "architectures", "dtype", "torch_dtype", "use_cache"}
_INCIDENTAL |= {"bos_token_id", "eos_token_id", "pad_token_id", "return_dict", "initializer_range"}
_INCIDENTAL |= {"output_attentions", "output_hidden_states", "id2label", "label2id", "auto_map"}
_SAMPLES = 1024  # of each weight: hashing them all would take longer than loading the cache


def describe(model: Any) -> dict[str, Any]:
    """It is the same on every device."""
    settings = json.loads(json.dumps(model.config.to_dict(), default=str))
    adapters = adapters_of(model)
    own = {"model_type": model.config.model_type, "dtype": str(model.dtype).removeprefix("torch.")}
    own |= dict(_flattened(settings)) | {"active adapters": sorted(adapters)}
    return own | {"the adapters' scaling": adapters} | dict(_digests(model))


def adapters_of(model: Any) -> dict[str, float]:
    """Each active PEFT adapter, with the sum of its scales over the layers."""
    adapters: dict[str, float] = {}
    for module in model.modules():
        if hasattr(module, "base_layer") and not getattr(module, "disable_adapters", True):
            scales = getattr(module, "scaling", None)
            for name in module.active_adapters:
                scale = scales.get(name, 0) if isinstance(scales, dict) else 0
                adapters[name] = adapters.get(name, 0) + float(scale)
    return adapters


def require_same(kind: str, stored: dict[str, Any], own: dict[str, Any]) -> None:
    """A name that one side lacks is passed over: it is offloaded, or new in transformers."""
    for name, value in own.items():
        if stored.get(name, value) != value:
            raise ValueError(
                f"it was saved with {kind}: {name} was {stored[name]!r}, and is now {value!r}"
            )


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if name.startswith("_") or name in _INCIDENTAL:
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _digests(model: Any) -> Iterator[tuple[str, str]]:
    """An offloaded weight has none."""
    for name, weight in model.state_dict().items():
        parts = [x.detach() for x in plain_tensors(weight)] if isinstance(weight, Tensor) else []
        if parts and not any(x.is_meta for x in parts):
            # An odd step meets every column of a matrix.
            samples = (x.flatten()[:: x.numel() // _SAMPLES | 1] for x in parts)
            data = b"".join(x.to("cpu", torch.float32).numpy().tobytes() for x in samples)
            key = f"the digest of the weights {name.replace('.base_layer', '')}"
            yield key, hashlib.sha256(data).hexdigest()[:8]
