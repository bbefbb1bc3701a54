"""A layer's step, as the sequence of the single ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sfi_cuda.config import Config
from sfi_cuda.ops import Layer, Plan, Sketch
from sfi_cuda.reference._cache import append_tokens, pack_tokens, row_tokens
from sfi_cuda.reference._decode import dense_decode, scored_decode, sparse_decode
from sfi_cuda.reference._fp8 import EXACT_TOKENS, dequantize, exact_or_held
from sfi_cuda.reference._scout import row_records, scout_tokens, sketch_tokens
from sfi_cuda.reference._selection import select_tokens
from sfi_cuda.reference._unread import add_key, extra_key, fit_values

__all__ = ["layer_step"]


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
    lse: Tensor | None = None,
    scores: Tensor | None = None,
    given_picks: Tensor | None = None,
) -> Tensor | None:
    """Fast rows read `given_picks` in place of the scout's own, whose near-ties can differ."""
    c, outs = config, []
    options: dict[str, Any] = {"scale": scale, "softcap": softcap, "sink_logits": sink_logits}
    if k is not None:
        cache = (layer.k_cache, layer.v_cache, block_table, seq_lens)
        append_tokens(k, v, *cache, counts=counts, key_norms=layer.key_norms, scales=layer.scales)
    k_cache, v_cache = _dequantized(layer, layer.k_cache, 0), layer.v_cache
    if isinstance(v_cache, Tensor):
        v_cache = _dequantized(layer, v_cache, 1)

    for b in range(len(seq_lens)):
        pages, length = block_table[b, None], seq_lens[b, None]
        held = (k_cache, v_cache, pages, length)
        groups = pages if sketch_table is None else sketch_table[b, None]
        sketch = None if layer.sketch is None or not c.scouted else Sketch(layer.sketch, groups)
        new = 0 if k is None else k.shape[1] if counts is None else int(counts[b])
        if new and sketch is not None:
            sketch_tokens(k_cache, pages, length, sketch, last=new, recent=c.recent)

        slot, slow = b if slots is None else int(slots[b]), plan is not None and bool(plan.slow[b])
        evidence = None if scores is None else scores[b, None]
        has_ring = layer.exact_keys is not None and (counts is None or bool(counts[b]))
        if has_ring and k is not None:
            _store_exact_keys(layer, slot, k[b, k.shape[1] - min(new, int(length)) :], int(length))
        if q is not None:
            first = 0 if plan is None or slow else int(plan.recent_start[b])
            exact = (
                _with_exact_keys(layer, slot, k_cache, pages[0], first, int(length))
                if has_ring
                else k_cache
            )
            values = v_cache if isinstance(v_cache, Tensor) else k_cache[..., :v_cache]
            row = (exact.to(q.dtype), values.to(q.dtype), pages, length)
            query = q[b, None]
            if plan is None:
                out, row_lse = dense_decode(query, *row, **options)
            elif slow:
                out, row_lse, evidence = scored_decode(
                    query, *row, c.sink, c.recent, alpha=c.alpha, **options
                )
                if scores is not None:
                    scores[b] = evidence[0]
            else:
                start, indices = plan.recent_start[b, None], None
                if plan.fast[b]:
                    assert layer.selection is not None
                    indices = layer.selection[slot, None]
                    if given_picks is not None:
                        indices = torch.cat([indices, given_picks[b, None]], 2)
                    elif sketch is not None:
                        keys = (k_cache, pages, length, sketch, start)
                        indices = scout_tokens(
                            query.to(k_cache.dtype),
                            *keys,
                            c.scouted,
                            scale,
                            selected=indices,
                            keep_selected=True,
                            sink_logits=sink_logits,
                        )
                out, row_lse = sparse_decode(query, *row, indices, start, **options)
                if indices is not None and sketch is not None and c.estimate_unread:
                    key = _extra_key(
                        query, layer, slot, sketch, indices, int(start), scale, softcap
                    )
                    out, row_lse = add_key(out, row_lse, *key, isinstance(layer.v_cache, int))
            outs.append(out)
            if lse is not None:
                lse[b] = row_lse[0]
        if slow and refresh and evidence is not None:
            _refresh(layer, slot, evidence, held, c)
    return torch.cat(outs) if attend else None


def _dequantized(layer: Layer, cache: Tensor, place: int) -> Tensor:
    return cache if layer.scales is None else dequantize(cache, layer.scales[..., place])


def _store_exact_keys(layer: Layer, slot: int, keys: Tensor, length: int) -> None:
    assert layer.exact_keys is not None
    size = layer.exact_keys.shape[1]
    j = torch.arange(length - min(len(keys), size), length, device=keys.device)
    layer.exact_keys[slot, j % size] = keys[-size:]


def _with_exact_keys(
    layer: Layer, slot: int, k_cache: Tensor, pages: Tensor, first: int, length: int
) -> Tensor:
    """The keys that a row attends to, whose window begins at `first`."""
    assert layer.exact_keys is not None
    assert layer.scales is not None
    j = torch.arange(max(length - EXACT_TOKENS, first), length, device=k_cache.device)
    places = (pages[j // k_cache.shape[1]].long(), j % k_cache.shape[1])
    ring = layer.exact_keys[slot, j % layer.exact_keys.shape[1]]
    return k_cache.index_put(
        places, exact_or_held(ring, k_cache[places], layer.scales[..., 0][places])
    )


def _extra_key(
    q: Tensor,
    layer: Layer,
    slot: int,
    sketch: Sketch,
    indices: Tensor,
    end: int,
    scale: float | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    assert layer.value_fit is not None
    fit, dim, j = layer.value_fit[slot], q.shape[3], torch.arange(end, device=q.device)
    fit = fit.to(torch.promote_types(fit.dtype, torch.float32))
    is_unread = torch.stack([~torch.isin(j, read) for read in indices[0]])
    q = q.to(fit.dtype).reshape(len(fit), -1, dim) * (dim**-0.5 if scale is None else scale)
    return extra_key(q, row_records(sketch, 0, end).mean[..., :dim], is_unread, fit, softcap)


def _refresh(
    layer: Layer,
    slot: int,
    scores: Tensor,
    held: tuple[Tensor, Tensor | int, Tensor, Tensor],
    c: Config,
) -> None:
    assert layer.key_norms is not None
    k_cache, v_cache, pages, length = held
    indices = select_tokens(scores, layer.key_norms, pages, length, c)
    k, v, lens = pack_tokens(layer.k_cache, layer.v_cache, pages, length, indices)
    scales = (
        None if layer.scales is None else pack_tokens(layer.scales, 0, pages, length, indices).k
    )
    buffers = (
        layer.selection,
        layer.selection_lens,
        layer.k_packed,
        layer.v_packed,
        layer.packed_scales,
    )
    for buffer, new in zip(buffers, (indices, lens, k, v, scales), strict=True):
        if buffer is not None and new is not None:
            buffer[slot] = new[0]
    if c.scouted and c.estimate_unread:
        assert layer.value_fit is not None
        keys, values = row_tokens(k_cache, pages[0], int(length)), None
        if isinstance(v_cache, Tensor):
            values = row_tokens(v_cache, pages[0], int(length))
        layer.value_fit[slot] = fit_values(keys, values, c)
