"""Sliding windows and linear states cannot be cropped, so they go back to a copy of themselves.

Their tensors have the names that a saved cache gives them.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer, StaticLayer

from sfi_cuda._local.cache import LocalCache
from sfi_cuda._local.transcript import Checkpoint
from sfi_cuda.integrations.transformers.cache.paged import PagedLayer


def keeps_keys(layer: Any) -> bool:
    """Whether transformers holds this layer's keys itself."""
    return isinstance(layer, CacheLayerMixin) and not isinstance(layer, PagedLayer)


def unpaged_tensors(layers: list[Any], width: int) -> dict[str, Tensor]:
    """The state of a cache's layers that is not in the pages. It is not copied."""
    tensors: dict[str, Tensor] = {}
    for n, layer in enumerate(layers):
        if keeps_keys(layer) and layer.keys is not None:
            tensors[f"{n}.keys"] = layer.keys[:, :, :width]
            tensors[f"{n}.values"] = layer.values[:, :, :width]
        for i in _states_of(layer):
            if layer.is_conv_states_initialized[i]:
                size = layer.conv_kernel_size[i]
                tensors[f"{n}.conv_state.{i}"] = layer.conv_states[i][..., -size:]
            if layer.is_recurrent_states_initialized[i]:
                tensors[f"{n}.recurrent_state.{i}"] = layer.recurrent_states[i]
    return {name: x.detach() for name, x in tensors.items()}


def checkpoint_of(tensors: dict[str, Tensor], rows: slice = slice(None)) -> Checkpoint:
    copies = {name: x[rows].to("cpu", copy=True) for name, x in tensors.items()}
    return Checkpoint(copies, list(range(len(next(iter(copies.values()))))))


def take_checkpoint(kv: LocalCache, layers: list[Any]) -> None:
    if not (tensors := unpaged_tensors(layers, kv.width)):
        return
    transcript = kv.transcript
    if all(_holds_all(name, x, kv.width) for name, x in tensors.items()):
        transcript = transcript._replace(checkpoints={})  # It gives every earlier state too.
    kv.transcript = transcript.with_checkpoint(kv.width, checkpoint_of(tensors))


def can_continue(run: Callable[[Any], Any], cache: Any) -> bool:
    """Whether the states after `run`, a pass of several tokens, depend on those before it."""
    if not any(map(_states_of, cache.layers)):
        return True
    results = []
    for shift in (0, 1):
        for name, x in unpaged_tensors((own := copy.deepcopy(cache)).layers, 1).items():
            if "recurrent" in name:
                x += shift
        run(own)
        results.append(
            [x for name, x in unpaged_tensors(own.layers, 1).items() if "recurrent" in name]
        )
    return not any(map(torch.equal, *(x[:1] for x in results)))


def nearest(checkpoints: dict[int, Checkpoint], wanted: int) -> tuple[int, Checkpoint]:
    """The greatest width up to `wanted` that one of these gives, and the state there."""
    best = 0, Checkpoint({}, [])
    for width, own in sorted(checkpoints.items()):
        if width <= wanted:
            best = width, own
        elif wanted and all(_holds_all(name, x, width) for name, x in own.tensors.items()):
            return wanted, own._replace(
                tensors={n: x[:, :, :wanted] for n, x in own.tensors.items()}
            )
    return best


def restore(model: Any, layers: list[Any], tensors: dict[str, Tensor], width: int) -> None:
    """Gives the layers this state, which must not be their own. Static ones keep their memory."""
    devices = devices_of(model)
    for n, layer in enumerate(layers):
        prefix, device = f"{n}.", devices.get(str(n), model.device)
        own = {
            name.removeprefix(prefix): x.to(device)
            for name, x in tensors.items()
            if name.startswith(prefix)
        }
        if keeps_keys(layer):
            _restore_window(layer, own, width)
        if isinstance(layer, LinearAttentionLayer):
            LinearAttentionLayer.reset(layer)
        for i in _states_of(layer):
            if f"conv_state.{i}" in own:
                layer.update_conv_state(own[f"conv_state.{i}"], state_idx=i)
            if f"recurrent_state.{i}" in own:
                layer.update_recurrent_state(own[f"recurrent_state.{i}"], state_idx=i)
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(width)


def devices_of(model: Any) -> dict[str, torch.device]:
    """By the layers' numbers."""
    return {
        str(module.layer_idx): weight.device
        for module in model.get_decoder().modules()
        if hasattr(module, "layer_idx")
        and (weight := next(module.parameters(), None)) is not None
        and not weight.is_meta
    }


def _restore_window(layer: Any, own: dict[str, Tensor], width: int) -> None:
    if isinstance(layer, StaticLayer):
        StaticLayer.reset(layer)
        length = "cumulative_length_int"
    else:
        vars(layer).update(keys=None, values=None, is_initialized=False)
        length = "cumulative_length"
    setattr(layer, length, 0)
    if own.keys() >= {"keys", "values"}:
        layer.update(own["keys"], own["values"])
        setattr(layer, length, width)


def _holds_all(name: str, x: Tensor, width: int) -> bool:
    """Whether it is a window that has dropped no token yet."""
    return name.endswith((".keys", ".values")) and x.shape[2] == width


def _states_of(layer: Any) -> range:
    return range(layer.number_of_states if isinstance(layer, LinearAttentionLayer) else 0)
