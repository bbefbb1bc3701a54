"""Masks: the lazy ones that a patched model makes, and the padding in those that callers pass."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, create_masks_for_generate, sdpa_mask

from sfi_cuda._native import device as _device

_CHECKED_QUERIES = 512  # at a time
MORE_THAN_CAUSAL = "sfi_cuda supports no mask that is more than causal plus padding"
_NOT_2D = (
    "attention_mask must be a 2D padding mask, of [batch, cached + new tokens] with 0 at padding: "
    f"{MORE_THAN_CAUSAL}. For any other, unpatch the model"
)


class _NoTensor(AttributeError, ValueError):
    def __init__(self) -> None:
        super().__init__(f"the model applies its mask by itself: {MORE_THAN_CAUSAL}")


class LazyMask:
    """A mask that is built only if stock attention needs it: it is quadratic in the prompt."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        # A sliding-window layer may hold its length as a tensor, which its `update` then changes.
        offset = arguments.get("q_offset")
        self._arguments = (
            arguments | {"q_offset": offset.clone()} if isinstance(offset, Tensor) else arguments
        )
        self.padding: Tensor | None = arguments.get("attention_mask")
        self.keys: int = arguments["kv_length"]
        window = arguments.get("local_size")
        self.is_sliding = window is not None
        # transformers allows the skip only if nothing is laid over the causal mask or its window.
        # Such a window is causal until it cuts a token off.
        self.is_causal: bool = arguments.get("mask_function") is causal_mask_function or (
            window is not None
            and arguments.get("allow_is_causal_skip", False)
            and self.keys <= window
        )

        self._exceptions: list[tuple[Tensor, Tensor]] | None = None

    def exceptions(self) -> list[tuple[Tensor, Tensor]]:
        """The queries that see other keys than a causal mask gives them, with their rows."""
        if self.is_causal:
            return []
        if self._exceptions is None:
            self._exceptions, arguments = [], self._arguments | {"allow_is_causal_skip": False}
            for first in range(0, arguments["q_length"], _CHECKED_QUERIES):
                count = min(arguments["q_length"] - first, _CHECKED_QUERIES)
                part = arguments | {"q_length": count, "q_offset": arguments["q_offset"] + first}
                own = sdpa_mask(**part | {"allow_is_bidirectional_skip": False})
                causal = sdpa_mask(**part | {"mask_function": causal_mask_function})
                if len(queries := (own != causal).any(3).any(1).any(0).nonzero()[:, 0]):
                    self._exceptions.append((first + queries, own[:, :, queries]))
        return self._exceptions

    def for_last(self, queries: int) -> LazyMask:
        skipped = self._arguments["q_length"] - queries
        if not skipped:
            return self
        own = {"q_length": queries, "q_offset": self._arguments["q_offset"] + skipped}
        last = LazyMask(self._arguments | own | {"allow_is_causal_skip": False})
        last.is_causal = self.is_causal
        return last

    def __getattr__(self, name: str) -> Any:
        raise _NoTensor

    def __getitem__(self, index: object) -> NoReturn:
        raise _NoTensor

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise _NoTensor

    @cached_property
    def tensor(self) -> Tensor:
        mask: Tensor = sdpa_mask(**self._arguments | {"allow_is_causal_skip": False})
        return mask

    @cached_property
    def tensor_if_needed(self) -> Tensor | None:
        mask: Tensor | None = sdpa_mask(**self._arguments)
        return None if self._arguments["q_length"] == 1 and _hides_nothing(mask) else mask


def _hides_nothing(mask: Tensor | None) -> bool:
    """Without a mask, stock attention does not copy K and V for each query head."""
    if mask is None or torch.compiler.is_compiling() or _device.is_async_device(mask):
        return False
    return bool(mask.all())


def make_mask(**arguments: Any) -> LazyMask | Tensor | None:
    if arguments["q_length"] == 1 and not arguments.get("allow_is_causal_skip", True):
        mask: Tensor = sdpa_mask(**arguments)  # a static step, which may take only tensors
        # A full window then takes the same kernel, and so the same rounding, as in a dynamic cache.
        is_window = arguments["kv_length"] == arguments.get("local_size")
        return None if is_window and _hides_nothing(mask) else mask
    return LazyMask(arguments)


def _of_full_layers(mask: Any) -> Any:
    return mask.get("full_attention", next(iter(mask.values()))) if isinstance(mask, dict) else mask


def padding(mask: Any, tokens: Tensor, width: int) -> Tensor:
    """[batch, cached + new], False at padding."""
    shape, mask = (tokens.shape[0], width + tokens.shape[1]), _of_full_layers(mask)
    if isinstance(mask, LazyMask):
        mask = mask.padding
    if mask is None:
        return tokens.new_ones(shape, dtype=torch.bool)
    if isinstance(mask, Tensor) and mask.shape[1:3] == (1, 1) and mask.dim() == 4:
        mask = _one_query(mask)[:, : shape[1]]
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        raise ValueError(_NOT_2D)
    if mask.shape != shape:
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}, but must be {list(shape)}: "
            f"{width} cached tokens and {tokens.shape[1]} new ones"
        )
    return mask.to(tokens.device, torch.bool, copy=True)


def for_paged_layers(given: Any, padding: Tensor) -> Any:
    """A 4D mask has given all that it holds to `padding`. Paged layers then expect a lazy one."""
    full = _of_full_layers(given)
    if isinstance(given, LazyMask):  # `generate` has made it, and the model would take no such one.
        if given.exceptions():
            raise ValueError(MORE_THAN_CAUSAL)
        return padding
    if not (isinstance(full, Tensor) and full.dim() == 4):
        return given
    if not isinstance(given, dict):
        return padding
    width = padding.shape[1]
    sizes = {"batch_size": len(padding), "q_length": 1, "q_offset": width - 1, "kv_length": width}
    plain = {"mask_function": causal_mask_function, "attention_mask": padding}
    lazy = LazyMask(sizes | plain | {"device": padding.device})
    return {kind: lazy if mask is full else mask for kind, mask in given.items()}


def of_fixed_size(
    config: Any, cache: Any, keywords: dict[str, Any], tokens: Tensor
) -> dict[str, Any]:
    """A decode step's keywords with masks that do not grow: only sliding windows keep theirs."""
    masks = keywords.get("attention_mask")
    if not any(cache.is_sliding):
        return keywords | {"attention_mask": None} if "attention_mask" in keywords else keywords
    if not isinstance(masks, dict):
        # Only the shape and the device of the embeddings count.
        embeds = torch.empty((*tokens.shape, 0), device=tokens.device)
        masks = create_masks_for_generate(
            config, embeds, masks, cache, keywords.get("position_ids")
        )

    def fixed(mask: Any) -> Any:
        return mask.tensor_if_needed if type(mask) is LazyMask and mask.is_sliding else mask

    masks = {k: fixed(x) for k, x in masks.items()} if isinstance(masks, dict) else masks
    return keywords | {"attention_mask": masks}


def static_padding(mask: Any, so_far: Tensor) -> Tensor:
    """Clears the padding in `so_far`, [batch, capacity], without reading the device."""
    (batch, capacity), mask = so_far.shape, _of_full_layers(mask)
    if mask is None:
        return so_far
    if mask.dim() == 4 and mask.shape[1:3] == (1, 1):
        mask = _one_query(mask)
    if mask.dim() != 2 or mask.shape[0] != batch or mask.shape[1] > capacity:
        raise ValueError(_NOT_2D)
    return so_far & torch.nn.functional.pad(mask.bool(), (0, capacity - mask.shape[1]))


def _one_query(mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise ValueError(_NOT_2D)
    return mask[:, 0, 0]
