"""The kernels, as typed functions. docs/ops.md gives the shapes; `reference` states each op.

All are for inference: they have no gradient, and refuse inputs that ask for one. For MLA, give the
number `v_dim` in place of `v_cache`: a value is then the first `v_dim` channels of its key.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_cuda._faults import check_faults, fault_flag
from sfi_cuda._native import kernels
from sfi_cuda.config import Config

__all__ = [
    "SKETCH_TOKENS",
    "Packed",
    "Plan",
    "Sketch",
    "append_tokens",
    "check_faults",
    "dense_decode",
    "mixed_decode",
    "mla_dense_decode",
    "mla_scored_decode",
    "mla_sparse_decode",
    "pack_tokens",
    "schedule_step",
    "scored_decode",
    "scout_tokens",
    "select_tokens",
    "sketch_tokens",
    "sketch_words",
    "sparse_decode",
    "topk_blocks",
]


SKETCH_TOKENS = 128


class Packed(NamedTuple):
    """Each row's selected tokens, side by side."""

    k: Tensor
    """[batch, n, kv_heads, head_dim]"""
    v: Tensor | None
    """None for MLA"""
    lens: Tensor
    """[batch, kv_heads] int32: how many of the n slots hold a token"""


class Sketch(NamedTuple):
    """The keys at about a bit a channel: a record for each SKETCH_TOKENS tokens and KV head."""

    records: Tensor
    """[records, kv_heads, sketch_words(head_dim)] int32"""
    table: Tensor
    """[batch, max_groups] int32. With pages of SKETCH_TOKENS tokens, the block table serves."""


class Plan(NamedTuple):
    """One step; each has an entry for each row. A row that is neither slow nor fast is dense."""

    slow: Tensor
    fast: Tensor
    recent_start: Tensor
    fast_left: Tensor
    """The fast steps that the row's selection can serve after this step; 0 without one."""


def sketch_words(head_dim: int) -> int:
    return 5 * head_dim + 32


def schedule_step(
    seq_lens: Tensor,
    fast_left: Tensor,
    config: Config,
    *,
    tokens: Tensor | None = None,
    boundaries: Tensor | None = None,
    counts: Tensor | None = None,
) -> Plan:
    """Which rows are slow when they consume `tokens`; without those, as after a prompt, all are.

    `boundaries` has a bool for each token id. A row whose `counts` is 0 takes no step.
    """
    if config.budget is None:
        raise ValueError("config.budget is None, so there is nothing to schedule")
    shape, c = _shape("seq_lens", seq_lens, 1), config
    dtypes = (torch.bool, torch.bool, torch.int32, torch.int32)
    plan = Plan(*(seq_lens.new_empty(shape, dtype=dtype) for dtype in dtypes))
    sizes = (c.sink, c.recent, c.budget, c.min_fast_steps, c.max_fast_steps)
    kernels.schedule_step(seq_lens, fast_left, tokens, boundaries, counts, *plan, *sizes)
    return plan


def dense_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | int,
    block_table: Tensor,
    seq_lens: Tensor,
    scale: float | None = None,
    *,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends to every token. Returns `out` and `lse`."""
    out, lse, values, options = _prepare(q, k_cache, v_cache, scale, softcap, sink_logits, out)
    kernels.dense_decode(
        q, k_cache, values, block_table, seq_lens, out, lse, *options, fault_flag(q)
    )
    return out, lse


def scored_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | int,
    block_table: Tensor,
    seq_lens: Tensor,
    sink: int = 4,
    recent: int = 256,
    scale: float | None = None,
    *,
    alpha: float = 0.5,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attends to every token, and scores them in the same pass. Returns `out`, `lse`, `scores`."""
    out, lse, values, options = _prepare(q, k_cache, v_cache, scale, softcap, sink_logits, out)
    _, page_size, kv_heads, _ = _shape("k_cache", k_cache, 4)
    batch, max_pages = _shape("block_table", block_table, 2)
    scores = lse.new_empty(batch, kv_heads, max_pages * page_size)
    kernels.scored_decode(
        q,
        k_cache,
        values,
        block_table,
        seq_lens,
        out,
        lse,
        *options,
        scores,
        sink,
        recent,
        alpha,
        fault_flag(q),
    )
    return out, lse, scores


def sparse_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | int,
    block_table: Tensor,
    seq_lens: Tensor,
    indices: Tensor | None,
    recent_start: Tensor,
    scale: float | None = None,
    *,
    packed: Packed | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends to `packed`, `indices` and `[recent_start, seq_len)`. Returns `out` and `lse`.

    Indices from `recent_start` on are ignored. Packed tokens have no position, so the caller keeps
    them out of the other two lists. A row whose `recent_start` is 0 reads only its window.
    """
    out, lse, values, options = _prepare(q, k_cache, v_cache, scale, softcap, sink_logits, out)
    lists = (recent_start, indices, *_unpack(packed))
    kernels.sparse_decode(
        q, k_cache, values, block_table, seq_lens, out, lse, *options, *lists, fault_flag(q)
    )
    return out, lse


def mixed_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | int,
    block_table: Tensor,
    seq_lens: Tensor,
    indices: Tensor | None,
    recent_start: Tensor,
    slow: Tensor,
    scores: Tensor,
    sink: int = 4,
    recent: int = 256,
    scale: float | None = None,
    *,
    packed: Packed | None = None,
    alpha: float = 0.5,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`scored_decode` for the `slow` rows and `sparse_decode` for the others, in one call.

    Writes the slow rows of `scores`, and returns `out` and `lse`.
    """
    out, lse, values, options = _prepare(q, k_cache, v_cache, scale, softcap, sink_logits, out)
    own = (slow, recent_start, indices, *_unpack(packed), scores, sink, recent, alpha)
    kernels.mixed_decode(
        q, k_cache, values, block_table, seq_lens, out, lse, *options, *own, fault_flag(q)
    )
    return out, lse


def mla_dense_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    v_dim: int,
    scale: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`dense_decode` over one `kv_cache` of [pages, page_size, latent + rope]."""
    return dense_decode(q, _one_head(kv_cache), v_dim, block_table, seq_lens, scale, **options)


def mla_scored_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    v_dim: int,
    sink: int = 4,
    recent: int = 256,
    scale: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """`scored_decode` over one `kv_cache` of [pages, page_size, latent + rope]."""
    return scored_decode(
        q, _one_head(kv_cache), v_dim, block_table, seq_lens, sink, recent, scale, **options
    )


def mla_sparse_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    v_dim: int,
    indices: Tensor | None,
    recent_start: Tensor,
    scale: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`sparse_decode` over one `kv_cache` of [pages, page_size, latent + rope]."""
    return sparse_decode(
        q,
        _one_head(kv_cache),
        v_dim,
        block_table,
        seq_lens,
        indices,
        recent_start,
        scale,
        **options,
    )


def select_tokens(
    scores: Tensor,
    key_norms: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    config: Config,
    *,
    rows: Tensor | None = None,
    out: Tensor | None = None,
    counts: Tensor | None = None,
) -> Tensor:
    """The Selector: from evidence to `indices`, the sink and at most `config.selected` of J.

    With `rows`, the other rows of `out` stay as they are. `counts` receives each list's length.
    """
    if config.budget is None:
        raise ValueError("config.budget is None, so there is nothing to select")
    if out is None:
        batch, kv_heads, _ = _shape("scores", scores, 3)
        out = scores.new_full(
            (batch, kv_heads, config.sink + config.selected), -1, dtype=torch.int32
        )
    c = config
    sizes = (c.sink, c.recent, c.selected, c.block_size, c.radius)
    prior = (c.gamma, c.beta, c.power, c.eta, c.lambda_clip)
    spread = (c.alpha_soft, c.alpha_cross, c.temperature, c.eps)
    kernels.select_tokens(
        scores,
        key_norms,
        block_table,
        seq_lens,
        rows,
        out,
        counts,
        *sizes,
        *prior,
        *spread,
        fault_flag(scores),
    )
    return out


def topk_blocks(
    scores: Tensor, seq_lens: Tensor, k: int, block_size: int = 1, *, out: Tensor | None = None
) -> Tensor:
    """The `k` blocks with the largest summed score, ascending and padded with -1.

    Ties go to the lower block, and NaN ranks lowest.
    """
    if k < 0:
        raise ValueError(f"k is {k}, but must not be negative")
    if out is None:
        out = scores.new_empty((*_shape("scores", scores, 3)[:2], k), dtype=torch.int32)
    elif _shape("out", out, 3)[2] != k:
        raise ValueError(f"out has shape {list(out.shape)}, but k is {k}")
    kernels.topk_blocks(scores, seq_lens, out, block_size, fault_flag(scores))
    return out


def pack_tokens(
    k_cache: Tensor,
    v_cache: Tensor | int,
    block_table: Tensor,
    seq_lens: Tensor,
    indices: Tensor,
    *,
    rows: Tensor | None = None,
    out: Packed | None = None,
) -> Packed:
    """Copies the tokens that `indices` names. With `rows`, the other rows of `out` stay."""
    _refuse_gradients(k_cache=k_cache, v_cache=v_cache)
    if out is None:
        batch, kv_heads, n = _shape("indices", indices, 3)
        shape = (batch, kv_heads, n, _shape("k_cache", k_cache, 4)[3])
        k = k_cache.new_empty(shape).transpose(1, 2)
        v = None if _values(v_cache) is None else k_cache.new_empty(shape).transpose(1, 2)
        out = Packed(k, v, k_cache.new_zeros((batch, kv_heads), dtype=torch.int32))
    kernels.pack_tokens(
        k_cache, _values(v_cache), block_table, seq_lens, indices, rows, *out, fault_flag(k_cache)
    )
    return out


def append_tokens(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | int,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    counts: Tensor | None = None,
    key_norms: Tensor | None = None,
) -> None:
    """Writes each row's last tokens into the cache. `seq_lens` already counts them.

    Only the last `counts[b]` entries of row b are tokens; the rest is left padding. `key_norms`
    receives the norms that the Selector needs.
    """
    _refuse_gradients(k=k, v=v)
    kernels.append_tokens(
        k, v, k_cache, _values(v_cache), block_table, seq_lens, counts, key_norms, fault_flag(k)
    )


def sketch_tokens(
    k_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    sketch: Sketch,
    *,
    last: int | None = None,
    recent: int = 0,
) -> None:
    """Builds the records of the groups that hold each row's `last` tokens, or of all groups.

    An incomplete group of at most `recent` tokens is left out: the recent window covers it.
    """
    _refuse_gradients(k_cache=k_cache)
    sizes = (2**30 if last is None else last, recent)
    kernels.sketch_tokens(k_cache, block_table, seq_lens, *sketch, *sizes, fault_flag(k_cache))


def scout_tokens(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    sketch: Sketch,
    recent_start: Tensor,
    k: int,
    scale: float | None = None,
    *,
    selected: Tensor | None = None,
    keep_selected: bool = False,
    rows: Tensor | None = None,
    sink_logits: Tensor | None = None,
) -> Tensor:
    """The `k` tokens below `recent_start`, and not `selected`, that the sketch finds best for `q`.

    Returns `indices` for the decode ops. With `keep_selected` they hold the selected tokens too.
    With `rows`, the other rows get empty lists.
    """
    _refuse_gradients(q=q, k_cache=k_cache, sink_logits=sink_logits)
    if k < 0:
        raise ValueError(f"k is {k}, but must not be negative")
    batch, _, _, head_dim = _shape("q", q, 4)
    kept = _shape("selected", selected, 3)[2] if keep_selected and selected is not None else 0
    out = q.new_empty((batch, _shape("k_cache", k_cache, 4)[2], k + kept), dtype=torch.int32)
    scale = max(head_dim, 1) ** -0.5 if scale is None else scale
    own = (recent_start, scale, sink_logits, rows, selected, keep_selected, out)
    kernels.scout_tokens(q, k_cache, block_table, seq_lens, *sketch, *own, fault_flag(q))
    return out


def _prepare(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | int,
    scale: float | None,
    softcap: float | None,
    sink_logits: Tensor | None,
    out: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None, tuple[float, float, Tensor | None]]:
    _refuse_gradients(q=q, k_cache=k_cache, v_cache=v_cache, sink_logits=sink_logits)
    batch, q_len, q_heads, head_dim = _shape("q", q, 4)
    values = _values(v_cache)
    v_dim = head_dim if isinstance(v_cache, Tensor) else v_cache
    if out is None:
        out = q.new_empty(batch, q_len, q_heads, v_dim)
    elif values is None and _shape("out", out, 4)[3] != v_dim:
        raise ValueError(f"out has shape {list(out.shape)}, but v_dim is {v_dim}")
    lse = q.new_empty((batch, q_heads, q_len), dtype=torch.float32)
    if scale is None:
        scale = max(head_dim, 1) ** -0.5
    return out, lse, values, (scale, softcap or 0.0, sink_logits)


def _values(v_cache: Tensor | int) -> Tensor | None:
    if isinstance(v_cache, Tensor):
        return v_cache
    if not isinstance(v_cache, int) or v_cache < 1:
        raise ValueError(
            f"v_cache is {v_cache!r}, but must be a tensor, or for MLA a positive v_dim"
        )
    return None


def _one_head(kv_cache: Tensor) -> Tensor:
    _shape("kv_cache", kv_cache, 3)
    return kv_cache[:, :, None]


def _unpack(packed: Packed | None) -> tuple[Tensor | None, ...]:
    return (None, None, None) if packed is None else packed


def _shape(name: str, tensor: Tensor, dims: int) -> torch.Size:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor")
    if tensor.dim() != dims:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have {dims} dimensions")
    return tensor.shape


def _refuse_gradients(**tensors: object) -> None:
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                raise ValueError(f"{name} requires a gradient, but this op has none: detach it")
