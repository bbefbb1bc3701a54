"""A layer's whole step as one op."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sfi_cuda._native import extension, kernels
from sfi_cuda._native.faults import fault_flag
from sfi_cuda.config import Config
from sfi_cuda.ops._arguments import (
    refuse_gradients,
    selector_settings,
    shape_of,
    value_width,
    values_of,
)
from sfi_cuda.ops._types import SKETCH_TOKENS, Plan

__all__ = ["Layer", "layer_step"]

_STORE, _ATTEND, _REFRESH = 1, 2, 4  # sfi_phase


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer's buffers, as `sfi_layer` describes them. None needs initialising.

    The first four and `scales` belong to pages. The others belong to slots, each of which holds one
    sequence's selection.
    """

    k_cache: Tensor
    v_cache: Tensor | int
    """For MLA, the number `v_dim`."""
    key_norms: Tensor | None = None
    sketch: Tensor | None = None
    """The records of a `Sketch`."""
    selection: Tensor | None = None
    """[slots, kv_heads, sink + selected] int32"""
    selection_lens: Tensor | None = None
    """[slots, kv_heads] int32"""
    k_packed: Tensor | None = None
    """[slots, sink + selected, kv_heads, head_dim]"""
    v_packed: Tensor | None = None
    value_fit: Tensor | None = None
    """[slots, kv_heads, 3 + head_dim, head_dim] fp32 or bf16, with 2 rows for MLA"""
    scales: Tensor | None = None
    """For fp8: [pages, page_size, kv_heads, 2] fp32, of the key and of the value; 1 for MLA"""
    packed_scales: Tensor | None = None
    exact_keys: Tensor | None = None
    """Optional, for fp8: [slots, 64, kv_heads, head_dim], the latest keys as they were given"""

    @staticmethod
    def empty(
        config: Config,
        *,
        pages: int,
        slots: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        v_dim: int | None = None,
        v_head_dim: int | None = None,
        page_size: int = SKETCH_TOKENS,
        device: torch.device | str | None = None,
    ) -> Layer:
        """Allocates the buffers that `config` needs. `dtype` is the model's.

        Give `v_dim` for MLA, and `v_head_dim` for separate values that are not as wide as the keys.
        """
        _require_type("config", config, Config)
        sizes = {"pages": pages, "slots": slots, "kv_heads": kv_heads, "head_dim": head_dim}
        for name, size in (sizes | {"page_size": page_size, "v_head_dim": v_head_dim or 0}).items():
            if not 0 <= size < 2**31:
                raise ValueError(f"{name} is {size}, but must be from 0 to {2**31 - 1}")
        if v_dim is not None and v_dim not in range(16, min(head_dim, 512) + 1, 16):
            raise ValueError(
                f"v_dim is {v_dim}, but must be a multiple of 16 up to head_dim and 512"
            )
        kind = (str(dtype).removeprefix("torch."), config.cache_dtype == "fp8")
        heads = (*kind, kv_heads, head_dim, v_head_dim or 0, v_dim is not None)
        layout = extension.layer_layout(*layout_settings(config), *heads, page_size, pages, slots)
        buffers: dict[str, Any] = {"v_cache": v_dim}
        for name, (own_dtype, shape, strides) in layout.items():
            buffers[name] = torch.empty_strided(
                shape, strides, dtype=getattr(torch, own_dtype), device=device
            )
        return Layer(**buffers)


def layer_step(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    layer: Layer,
    block_table: Tensor,
    seq_lens: Tensor,
    plan: Plan | None,
    config: Config,
    scale: float | None = None,
    *,
    attend: bool = True,
    refresh: bool = True,
    counts: Tensor | None = None,
    slots: Tensor | None = None,
    sketch_table: Tensor | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    scores: Tensor | None = None,
    picks: Tensor | None = None,
    counters: Tensor | None = None,
    scratch: tuple[Tensor, int] | None = None,
) -> Tensor | None:
    """Stores `k` and `v` if they are given, attends with `q`, and refreshes the slow rows' slots.

    `plan` is `schedule_step`'s; without one every row is dense. Returns `out` if it attends.
    `scratch` is `sfi_plan`'s `scratch_starts` and `scratch_tokens`.
    """
    _require_type("layer", layer, Layer)
    _require_type("config", config, Config)
    if plan is not None:
        _require_type("plan", plan, Plan)
    refuse_gradients(q=q, k=k, v=v, sink_logits=sink_logits)
    refuse_gradients(k_cache=layer.k_cache, v_cache=layer.v_cache)
    buffers, head_dim = layer_arguments(layer), shape_of("k_cache", layer.k_cache, 4)[3]
    if attend and q is not None:
        v_dim = value_width(layer.v_cache)
        if out is None:
            out = q.new_empty(*shape_of("q", q, 4)[:3], v_dim)
        elif shape_of("out", out, 4)[3] != v_dim:
            raise ValueError(f"out has shape {list(out.shape)}, but values have {v_dim} channels")
    stores = k is not None or v is not None
    if not (stores or attend or refresh):
        raise ValueError("k is missing, and attend and refresh are off: there is nothing to do")
    rows = plan_arguments(
        block_table, seq_lens, plan, config, counts, slots, counters, scratch, sketch_table
    )
    phases = _STORE * stores + _ATTEND * bool(attend) + _REFRESH * bool(refresh)
    options = (max(head_dim, 1) ** -0.5 if scale is None else scale, softcap or 0.0, sink_logits)
    results = (out, lse, scores, picks, fault_flag(layer.k_cache))
    kernels.layer_step(*buffers, *rows, phases, q, k, v, *options, *results)
    return out


def _require_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a {kind.__name__}")


def layer_arguments(layer: Layer) -> tuple[Tensor | None, ...]:
    """A layer's part of the op's schema."""
    pages = (layer.k_cache, values_of(layer.v_cache), layer.key_norms, layer.sketch)
    packed = (layer.k_packed, layer.v_packed)
    fp8 = (layer.scales, layer.packed_scales, layer.exact_keys)
    return (*pages, layer.selection, layer.selection_lens, *packed, layer.value_fit, *fp8)


def layout_settings(c: Config) -> tuple[int, int, int, bool, bool, bool]:
    """The settings that shape a layer's buffers."""
    return c.sink, c.budget or 0, c.scouted, c.pack, c.fine_sketch, c.estimate_unread


def plan_arguments(
    block_table: Tensor,
    seq_lens: Tensor,
    plan: Plan | None,
    c: Config,
    counts: Tensor | None,
    slots: Tensor | None,
    counters: Tensor | None,
    scratch: tuple[Tensor, int] | None,
    sketch_table: Tensor | None = None,
) -> tuple[Tensor | float | None, ...]:
    """A plan's part of the op's schema, with the settings."""
    schedule = (None, None, None) if plan is None else plan[:3]
    rows = (
        block_table,
        seq_lens,
        counts,
        sketch_table,
        slots,
        *schedule,
        counters,
        *(scratch or (None, 0)),
    )
    sizes = (c.sink, c.recent, c.budget or 0, c.scouted, c.pack, c.fine_sketch, c.estimate_unread)
    return (*rows, *sizes, c.alpha, *selector_settings(c))
