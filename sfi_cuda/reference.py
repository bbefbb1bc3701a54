"""Every op of `sfi_cuda.ops` in plain PyTorch, to read beside the paper and to test against.

The functions compute in the dtype of their inputs: pass float64 for exact results. They check
nothing, and take one row at a time. For MLA, `v_cache` is the number `v_dim`.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_cuda._reference_scout import scout_tokens as scout_tokens
from sfi_cuda._reference_scout import sketch_tokens as sketch_tokens
from sfi_cuda.config import Config
from sfi_cuda.ops import Packed, Plan


def schedule_step(
    seq_lens: Tensor,
    fast_left: Tensor,
    config: Config,
    *,
    tokens: Tensor | None = None,
    boundaries: Tensor | None = None,
    counts: Tensor | None = None,
) -> Plan:
    c, live = config, True if counts is None else counts > 0
    long = seq_lens > c.sink + c.selected + c.scouted + c.recent
    slow = long & live
    if tokens is not None and boundaries is not None:
        at_boundary = torch.isin(tokens, boundaries.nonzero())
        slow &= (fast_left == 0) | at_boundary & (c.max_fast_steps - fast_left >= c.min_fast_steps)
    fast = long & live & ~slow
    start = (seq_lens - c.recent) * (long & ~slow)
    return Plan(slow, fast, start, (fast_left - fast.int()).masked_fill(slow, c.max_fast_steps))


def _tokens(cache: Tensor, pages: Tensor, length: int) -> Tensor:
    """One row of a paged tensor, as [kv_heads, length, ...]."""
    j = torch.arange(length, device=cache.device)
    return cache[pages[j // cache.shape[1]].long(), j % cache.shape[1]].transpose(0, 1)


def _logits(q: Tensor, k: Tensor, scale: float | None, softcap: float | None) -> Tensor:
    """[q_len, q_heads, d] and [kv_heads, n, d] give [kv_heads, group, q_len, n]."""
    logits = torch.einsum("thgd,hnd->hgtn", q.unflatten(1, (len(k), -1)), k)
    logits = logits * (q.shape[-1] ** -0.5 if scale is None else scale)
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def _attend(logits: Tensor, v: Tensor, sink_logits: Tensor | None) -> tuple[Tensor, Tensor]:
    extra = logits.new_full((*logits.shape[:3], 1), -torch.inf)
    if sink_logits is not None:
        extra[:] = sink_logits.view(len(v), -1, 1, 1)
    logits = torch.cat([logits, extra], -1)
    lse = logits.logsumexp(-1)
    weights = logits.softmax(-1).masked_fill(lse.isneginf()[..., None], 0)[..., :-1]
    return torch.einsum("hgtn,hnd->thgd", weights, v).flatten(1, 2), lse.flatten(0, 1)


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
) -> tuple[Tensor, Tensor]:
    results = []
    values = v_cache if isinstance(v_cache, Tensor) else k_cache[..., :v_cache]
    for b, length in enumerate(seq_lens.tolist()):
        k, v = (_tokens(cache, block_table[b], length) for cache in (k_cache, values))
        j = torch.arange(length, device=q.device)
        read = (j >= recent_start[b]).expand(len(k), -1)
        if indices is not None:
            read = read | torch.stack([torch.isin(j, head) for head in indices[b]])
        own = torch.arange(length - q.shape[1], length, device=q.device)
        visible = read[:, None] & (j <= own[:, None])  # [kv_heads, q_len, length]
        if packed is not None and recent_start[b] > 0:
            held = torch.arange(packed.k.shape[1], device=q.device) < packed.lens[b, :, None]
            k = torch.cat([k, packed.k[b].transpose(0, 1)], 1)
            more = packed.k[..., : v.shape[2]] if packed.v is None else packed.v
            v = torch.cat([v, more[b].transpose(0, 1)], 1)
            visible = torch.cat([visible, held[:, None].expand(-1, len(own), -1)], 2)
        logits = _logits(q[b], k, scale, softcap).masked_fill(~visible[:, None], -torch.inf)
        results.append(_attend(logits, v.where(visible.any(1)[..., None], 0), sink_logits))
    out, lse = zip(*results, strict=True)
    return torch.stack(out), torch.stack(lse)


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
) -> tuple[Tensor, Tensor]:
    row = (q, k_cache, v_cache, block_table, seq_lens)
    start = torch.zeros_like(seq_lens)
    return sparse_decode(*row, None, start, scale, softcap=softcap, sink_logits=sink_logits)


def evidence(logits: Tensor, alpha: float) -> Tensor:
    """Step 1: logits over J, [kv_heads, group, queries, |J|], give f, [kv_heads, |J|]."""

    def pool(p: Tensor) -> Tensor:
        mean = p.pow(alpha).mean(-2).pow(1 / alpha)
        return mean / mean.sum(-1, keepdim=True)

    return pool(pool(logits.softmax(-1)))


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
) -> tuple[Tensor, Tensor, Tensor]:
    scores = q.new_zeros(len(q), k_cache.shape[2], block_table.shape[1] * k_cache.shape[1])
    for b, length in enumerate(seq_lens.tolist()):
        if length - recent > sink:
            k = _tokens(k_cache, block_table[b], length - recent)[:, sink:]
            scores[b, :, sink : length - recent] = evidence(_logits(q[b], k, scale, softcap), alpha)
    row = (q, k_cache, v_cache, block_table, seq_lens)
    return *dense_decode(*row, scale, softcap=softcap, sink_logits=sink_logits), scores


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
) -> tuple[Tensor, Tensor]:
    row = (q, k_cache, v_cache, block_table, seq_lens)
    out, lse = sparse_decode(
        *row, indices, recent_start, scale, packed=packed, softcap=softcap, sink_logits=sink_logits
    )
    full = scored_decode(
        *row, sink, recent, scale, alpha=alpha, softcap=softcap, sink_logits=sink_logits
    )
    for mixed, dense in zip((out, lse, scores), full, strict=True):
        mixed[slow] = dense[slow].to(mixed.dtype)
    return out, lse


def selector_scores(f: Tensor, norms: Tensor, c: Config) -> Tensor:
    """Steps 2 to 5: the evidence and the key norms, both [kv_heads, |J|], give z''."""
    n = f.shape[1]
    u = torch.arange(n, dtype=f.dtype, device=f.device) / (n - 1 + c.eps)
    r = (norms + c.eps) ** -c.gamma * torch.exp(-c.beta * u**c.power) * (1 - u + c.eps) ** c.eta
    r = r / r.sum(1, keepdim=True)

    weight = (f * (f - r)).sum(1, keepdim=True) / (f - r).square().sum(1, keepdim=True)
    weight = weight.nan_to_num(0).clamp(0, c.lambda_clip)
    z = torch.log((1 - weight) * f + weight * r + c.eps)

    radius = min(c.radius, n)
    peak: Tensor = F.max_pool1d(z, 2 * radius + 1, 1, radius)
    z = z - c.alpha_soft * (peak - z)

    share = (z / c.temperature).softmax(0)
    return torch.add(z, share.clamp(min=c.eps).log(), alpha=c.alpha_cross)


def _top_blocks(scores: Tensor, k: int, block_size: int) -> Tensor:
    """[heads, n] gives the best min(k, blocks) blocks of each head, ascending."""
    blocks = F.pad(scores, (0, -scores.shape[1] % block_size)).unflatten(1, (-1, block_size))
    sums = blocks.double().sum(2).to(scores.dtype)
    order: Tensor = (-sums).argsort(dim=1, stable=True)  # NaN sorts last
    return order[:, :k].sort().values


def topk_blocks(scores: Tensor, seq_lens: Tensor, k: int, block_size: int = 1) -> Tensor:
    out = scores.new_full((*scores.shape[:2], k), -1, dtype=torch.int32)
    for b, length in enumerate(seq_lens.tolist()):
        best = _top_blocks(scores[b, :, :length], k, block_size)
        out[b, :, : best.shape[1]] = best
    return out


def select_tokens(
    scores: Tensor, key_norms: Tensor, block_table: Tensor, seq_lens: Tensor, config: Config
) -> Tensor:
    sink, size = config.sink, config.block_size
    out = scores.new_full((*scores.shape[:2], sink + config.selected), -1, dtype=torch.int32)
    for b, length in enumerate(seq_lens.tolist()):
        out[b, :, : min(sink, length)] = torch.arange(min(sink, length))
        end = length - config.recent
        if end <= sink:
            continue
        norms = _tokens(key_norms, block_table[b], end)[:, sink:]
        z = selector_scores(scores[b, :, sink:end], norms, config)
        best = _top_blocks(F.pad(z.exp(), (sink % size, 0)), config.selected // size, size)
        j = torch.arange(sink, end, device=scores.device)
        for h, blocks in enumerate(best + sink // size):
            chosen = j[torch.isin(j // size, blocks)]
            out[b, h, sink : sink + len(chosen)] = chosen
    return out


def pack_tokens(
    k_cache: Tensor, v_cache: Tensor | int, block_table: Tensor, seq_lens: Tensor, indices: Tensor
) -> Packed:
    def pack(cache: Tensor) -> Tensor:
        packed = cache.new_zeros(len(indices), indices.shape[2], *cache.shape[2:])
        for b, length in enumerate(seq_lens.tolist()):
            for h, tokens in enumerate(_tokens(cache, block_table[b], length)):
                chosen = indices[b, h][indices[b, h] >= 0]
                packed[b, : len(chosen), h] = tokens[chosen]
        return packed

    v = pack(v_cache) if isinstance(v_cache, Tensor) else None
    return Packed(pack(k_cache), v, (indices >= 0).sum(2).int())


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
    n, page_size = k.shape[1], k_cache.shape[1]
    for b, length in enumerate(seq_lens.tolist()):
        count = min(n, length) if counts is None else int(counts[b])
        j = torch.arange(length - count, length, device=k.device)
        slots = (block_table[b, j // page_size].long(), j % page_size)
        k_cache[slots] = k[b, n - count :]
        if v is not None and isinstance(v_cache, Tensor):
            v_cache[slots] = v[b, n - count :]
        if key_norms is not None:
            key_norms[slots] = k[b, n - count :].to(key_norms.dtype).norm(dim=-1)
