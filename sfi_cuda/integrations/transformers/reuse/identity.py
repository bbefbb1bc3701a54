"""Identifies the model that filled a cache, by its weights, settings and adapters."""

from __future__ import annotations

import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64

from sfi_cuda.config import Config
from sfi_cuda.integrations.transformers.shortcuts import hooks_of, plain_tensors

# These say how a model is loaded or sampled from, and not what it computes.
_INCIDENTAL = {"transformers_version", "architectures", "dtype", "torch_dtype", "use_cache"}
_INCIDENTAL |= {"bos_token_id", "eos_token_id", "pad_token_id", "return_dict", "initializer_range"}
_INCIDENTAL |= {"output_attentions", "output_hidden_states", "id2label", "label2id", "auto_map"}
_WRAPPERS = re.compile(r"\b(base_layer|_orig_mod)\.")  # PEFT's and torch.compile's
_DYNAMIC = "the number of layers that quantize activations"
_SMALL = 1024  # numbers
_PIECE = 1 << 24  # numbers that are widened at a time
_SAMPLED = "the digest of the weights "  # in format 1, before a weight's name
_SAMPLES = 16  # of each weight

_recalled: WeakKeyDictionary[nn.Module, tuple[object, list[str]]] = WeakKeyDictionary()


class Adapters(NamedTuple):
    scales: dict[str, float]
    """For each active adapter, the sum over its layers. Older files have only this."""
    settings: dict[str, object]
    """Those of the active adapters, layer by layer."""
    idle: set[str]
    """The paths of the weights that are turned off."""


def describe(model: Any, adapters: Adapters) -> dict[str, Any]:
    """All but the weights."""
    own = {"model_type": model.config.model_type, "dtype": str(model.dtype).removeprefix("torch.")}
    own |= settings_of(model.config)
    activations = (getattr(x, "act_quant_kwargs", None) for x in model.parameters())  # torchao's
    own[_DYNAMIC] = sum(x is not None for x in activations)
    own |= {"active adapters": sorted(adapters.scales), "the adapters' scaling": adapters.scales}
    return own | adapters.settings


def settings_of(config: Any, prefix: str = "") -> dict[str, Any]:
    """Those of nested configs have dotted names."""
    given = config if prefix else json.loads(json.dumps(config.to_dict(), default=str))
    settings: dict[str, Any] = {}
    for name, x in given.items():
        if not (name.startswith("_") or name in _INCIDENTAL):
            settings |= (
                settings_of(x, f"{prefix}{name}.") if type(x) is dict else {prefix + name: x}
            )
    return settings


def adapters_of(model: Any) -> Adapters:
    """PEFT's adapters as they act on this call, which may name its own in `adapter_names`."""
    found = Adapters({}, {}, set())
    for path, layer in model.named_modules():
        if not (type(layer).__module__.startswith("peft.") and hasattr(layer, "active_adapters")):
            continue
        hooks = (getattr(x, "keywords", {}) for x in hooks_of(layer))
        rows = next((x["adapter_names"] for x in hooks if "adapter_names" in x), None)
        active = layer.active_adapters if rows is None else sorted(set(rows) - {"__base__"})
        active = [] if layer.disable_adapters else active
        # PEFT keeps each setting and each weight of a layer in a dict by the adapter's name.
        tables = {n: x for n, x in vars(layer).items() if type(x) is dict and n[0] != "_"}
        parts = {n: [*x.keys()] for n, x in layer.named_children() if hasattr(x, "keys")}
        found.idle.update(f"{path}.{n}.{x}" for n in parts for x in parts[n] if x not in active)
        place = _WRAPPERS.sub("", path)
        for name in active:
            own = {n: y for n, x in tables.items() if (y := _plain(x.get(name))) is not None}
            found.settings.update({f"{n} of {name} in {place}": x for n, x in own.items()})
            found.scales[name] = found.scales.get(name, 0) + float(own.get("scaling", 0))
        if merged := getattr(layer, "merged_adapters", None):
            found.settings[f"the merged adapters in {place}"] = list(merged)
        if rows is not None and len(set(rows)) > 1:  # Rows can move, so this equals nothing.
            found.settings["adapter_names"] = uuid4().hex
    return found


def attributes_of(model: nn.Module) -> object:
    """Equal to an earlier one while no class, hook or plain attribute of a module has changed."""
    device = next(model.parameters()).device.type
    seen: list[object] = []
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        seen.append(torch.get_autocast_dtype(device))
    for module in model.modules():
        values = (_plain(x) for x in vars(module).values() if not isinstance(x, Tensor))
        seen += [type(module).forward, len(hooks_of(module)), *(x for x in values if x is not None)]
    return seen


def digest_of(tensors: Iterable[Tensor]) -> str:
    """Of every byte. It is the same on all devices."""
    digest = xxh3_64()
    for x in tensors:
        digest.update(f"{x.dtype} {list(x.shape)}".encode())
        digest.update(_bytes(x.cpu()).numpy().data)
    return digest.hexdigest()


def header_of(model: Any) -> dict[str, Any]:
    """What a saved cache records of its model."""
    described = describe(model, adapters_of(model))
    return {"model": described, "weights": _digests(model), "buffers": _buffers(model)}


def require_match(model: Any, header: dict[str, Any]) -> None:
    """A setting or a buffer that one side lacks is passed over: it is new in transformers."""
    for name, value in describe(model, adapters_of(model)).items():
        if (stored := header["model"].get(name, value)) != value:
            raise _another_model(f"{name} was {stored!r}, and is now {value!r}")
    if header["format"] == 1:
        _require_sampled_weights(model, header["model"])
        return
    weights = _digests(model)
    for name in sorted(weights.keys() | header["weights"].keys()):
        if weights.get(name) != header["weights"].get(name):
            raise _another_model(f"the weights {name} differ, or only one of the two has them")
    for name, values in _buffers(model).items():
        stored = header["buffers"].get(name, values)
        if len(stored) != len(values) or not np.allclose(stored, values, 1e-5, 0, equal_nan=True):
            raise _another_model(f"the buffer {name} differs")


def origin_of(model: Any, config: Config, may_recall: bool = False) -> str:
    """Changes with any weight, setting or adapter, and with `prompt_budget`. It reads the weights.

    torch counts no edit that goes through `.data`, as PEFT's merge does, so only the values tell.
    If it `may_recall`, it reads them all only when torch's counts or some samples have changed.
    """
    with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        adapters, named = adapters_of(model), (*model.named_parameters(), *_stable_buffers(model))
        weights = [x for name, x in named if not _is_idle(name, adapters.idle)]
        parts = [x.detach() for weight in weights for x in plain_tensors(weight)]
        parts = [x for x in parts if x.numel() and not x.is_meta]
        described = describe(model, adapters) | {"prompt_budget": config.prompt_budget}
        if not described[_DYNAMIC]:  # Pickled caches hold origins that were made without it.
            del described[_DYNAMIC]
        settings = json.dumps(described, sort_keys=True)
        counts = [(x.data_ptr(), None if x.is_inference() else x._version) for x in parts]
        samples = (_bytes(x.reshape(-1)[:: x.numel() // _SAMPLES | 1]) for x in parts)
        signs = counts, digest_of(_joined(samples))
        known, digests = _recalled.get(model, (None, []))
        if not (may_recall and known == signs):
            on_gpu = _joined(_sums(x) for x in parts if not x.is_cpu)
            digests = _mapped(digest_of, zip([x for x in parts if x.is_cpu] + on_gpu))
            _recalled[model] = signs, digests
    return xxh3_64(" ".join([settings, *digests]).encode()).hexdigest()


def _plain(x: Any) -> Any:
    """A string or a number, whatever type holds it. None for anything else."""
    x = x.item() if isinstance(x, np.generic | Tensor) and prod(x.shape) == 1 else x
    return x if isinstance(x, bool | int | float | str) else None


def _sums(x: Tensor) -> Tensor:
    """Stands for a weight on a GPU: the exact sums of its bits, by row and by column."""
    rows = _bytes(x).view(x.numel() // x.shape[-1] if x.dim() else 1, -1)
    if not (rows.shape[1] | int(rows.storage_offset())) % 4:
        rows = rows.view(torch.int32)
    sums = [rows.new_zeros(rows.shape[1], dtype=torch.long)]
    for piece in map(Tensor.long, rows.split(max(_PIECE // rows.shape[1], 1))):
        sums[0] += piece.sum(0)
        sums.append(piece.sum(1))
    return torch.cat(sums)


def _joined(tensors: Iterable[Tensor]) -> list[Tensor]:
    """One for each device, so that the host waits only once for each."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for x in tensors:
        by_device.setdefault(x.device, []).append(x)
    return list(map(torch.cat, by_device.values()))


def _mapped(digest: Callable[[Any], str], items: Iterable[Any]) -> list[str]:
    if not threading.main_thread().is_alive():  # Python then starts no more pools.
        return list(map(digest, items))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(digest, items))


def _bytes(x: Tensor) -> Tensor:
    return x.detach().contiguous().view(-1).as_strided([x.numel()], [1]).view(torch.uint8)


def _another_model(cause: str) -> ValueError:
    return ValueError(f"it was saved with another model: {cause}")


def _is_idle(name: str, idle: set[str]) -> bool:
    return bool(idle) and not idle.isdisjoint(accumulate(name.split("."), "{}.{}".format))


def _digests(model: Any, digest: Callable[[list[Tensor]], str] = digest_of) -> dict[str, str]:
    """By the weights' names. Those of adapters that are turned off do not count."""
    idle, state = adapters_of(model).idle, model.state_dict()

    def of(name: str) -> str:
        weight = state[name]
        return digest(plain_tensors(_offloaded(model, name) if weight.is_meta else weight))

    names = [n for n, x in state.items() if isinstance(x, Tensor) and not _is_idle(n, idle)]
    return {_WRAPPERS.sub("", n): x for n, x in zip(names, _mapped(of, names), strict=True)}


def _offloaded(model: nn.Module, name: str) -> Any:
    """accelerate keeps it with the hook of some module around it."""
    path = name.split(".")
    for depth in reversed(range(len(path))):
        hook = getattr(model.get_submodule(".".join(path[:depth])), "_hf_hook", None)
        for own in getattr(hook, "hooks", [hook]):
            if getattr(own, "weights_map", None) is not None:
                return own.weights_map[".".join(path[depth:])]
    raise ValueError(f"the weights {name} are on the meta device, so they cannot be checked")


def _stable_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Some rotary embeddings replace their frequencies as the length changes."""
    for prefix, module in model.named_modules():
        follows_length = re.search("dynamic|longrope", str(vars(module).get("rope_type")))
        for name, x in module.named_buffers(prefix, recurse=False):
            if not follows_length or "original" in name:
                yield name, x


def _buffers(model: nn.Module) -> dict[str, list[float]]:
    """Those that no checkpoint holds are computed, so their last bits depend on the machine."""
    state = model.state_dict().keys()
    return {
        _WRAPPERS.sub("", name): x.flatten().tolist()
        for name, x in _stable_buffers(model)
        if name not in state and x.is_floating_point() and x.numel() <= _SMALL and not x.is_meta
    }


def _require_sampled_weights(model: Any, stored: dict[str, Any]) -> None:
    """Format 1 has a digest of some numbers of each weight that was not offloaded."""

    def sampled(parts: list[Tensor]) -> str:
        samples = (x.detach().flatten()[:: x.numel() // 1024 | 1] for x in parts)
        data = b"".join(x.to("cpu", torch.float32).numpy().tobytes() for x in samples)
        return hashlib.sha256(data).hexdigest()[:8]

    own = _digests(model, sampled)
    for key in (key for key in stored if key.startswith(_SAMPLED)):
        name = _WRAPPERS.sub("", key.removeprefix(_SAMPLED))
        if own.get(name, stored[key] if ".lora_" in name else None) != stored[key]:
            raise _another_model(f"the weights {name} differ")
