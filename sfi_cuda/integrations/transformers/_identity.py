"""What a saved cache records of its model, and how a wrong model is told from the right one."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# These say how a model is loaded or sampled from, and not what it computes.
_INCIDENTAL = {"transformers_version", "architectures", "dtype", "torch_dtype", "use_cache"}
_INCIDENTAL |= {"bos_token_id", "eos_token_id", "pad_token_id", "return_dict", "initializer_range"}
_INCIDENTAL |= {"output_attentions", "output_hidden_states", "id2label", "label2id", "auto_map"}
_SAMPLES = 1024  # of each weight: hashing them all would take longer than loading the cache


def describe(model: Any) -> dict[str, Any]:
    """It is the same on every device."""
    settings = json.loads(json.dumps(model.config.to_dict(), default=str))
    tuned = next(
        (m for m in model.modules() if hasattr(m, "disable_adapters") and hasattr(m, "base_layer")),
        None,
    )
    adapters = [] if tuned is None or tuned.disable_adapters else sorted(tuned.active_adapters)
    own = {"model_type": model.config.model_type, "dtype": str(model.dtype).removeprefix("torch.")}
    return (
        own | dict(_flattened(settings)) | {"active adapters": adapters, "weights": _digest(model)}
    )


def require_same(kind: str, stored: dict[str, Any], own: dict[str, Any]) -> None:
    """A name that one side lacks comes from another version of transformers, and is passed over."""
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


def _plain(weight: Any) -> Iterator[Tensor]:
    """A quantized weight is made of several plain tensors."""
    if not hasattr(weight, "__tensor_flatten__"):
        yield weight.detach()
        return
    for name in weight.__tensor_flatten__()[0]:
        yield from _plain(getattr(weight, name))


def _digest(model: Any) -> str:
    digest = hashlib.sha256()
    for _, weight in sorted(model.state_dict().items()):
        for x in _plain(weight) if isinstance(weight, Tensor) else ():
            if not x.is_meta:  # An odd step meets every column of a matrix.
                sample = x.flatten()[:: x.numel() // _SAMPLES | 1]
                digest.update(sample.to("cpu", torch.float32).numpy().tobytes())
    return digest.hexdigest()[:16]
