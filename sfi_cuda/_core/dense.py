"""Dense attention over a chunk of a prompt, in memory that follows the chunk, not the context.

On the CPU one kernel does it all, and reads the pages in place. Elsewhere, and for a gradient, it
takes torch's fused kernels, without a mask. So the work is cut into parts that need none, which
are merged by their log-sum-exp. Tensors are [batch, heads, n, dim].
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain, groupby, pairwise
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from sfi_cuda._core import cudnn
from sfi_cuda._core.layer import AttentionOptions, CachedTokens
from sfi_cuda._native import device as _device
from sfi_cuda._native import kernels

# Where no fused kernel serves, logits are made for this many queries and keys at a time.
TILE_QUERIES, TILE_KEYS = 512, 2048


class _Part(NamedTuple):
    """Attention to some of the keys."""

    out: Tensor
    lse: Tensor
    """[batch, heads, n] fp32"""

    def merged(self, other: _Part) -> _Part:
        lse = torch.logaddexp(self.lse, other.lse)
        share = (other.lse - lse).exp()[..., None]
        return _Part(torch.lerp(self.out.float(), other.out.float(), share), lse)


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: list[int],
    options: AttentionOptions,
    earlier: Iterable[tuple[Tensor, Tensor]] | None = None,
) -> Tensor:
    """Query i sees the first `seen[i]` keys, a count that grows by one except at padding.

    It also sees all of `earlier`, which gives K and V in slabs and allows no gradient. A query that
    sees nothing gives zeros.
    """
    # Autocast does not know all of the kernels below.
    if not q.is_meta and torch.is_autocast_enabled(q.device.type):
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    is_paged = isinstance(earlier, CachedTokens) and earlier.layer.dtype == q.dtype
    if (earlier is None or is_paged) and _suits_the_cpu_kernel(q, k, v, options):
        return _on_the_cpu_kernel(q, k, v, seen, options, cast("CachedTokens | None", earlier))
    if (skipped := seen[0] - 1) > 0:
        earlier = chain(earlier or (), [(k[:, :, :skipped], v[:, :, :skipped])])
        k, v, seen = k[:, :, skipped:], v[:, :, skipped:], [n - skipped for n in seen]
    sinks, is_padded = options.sink_logits, k.shape[2] < q.shape[2]
    is_plain = not (is_padded or options.softcap) and sinks is None and earlier is None
    if is_plain and (q.is_cpu or _is_tracked(q, k, v)):
        return _sdpa(q, k, v, options.scale)
    own = _padded(q, k, v, seen, options) if is_padded else _attend(q, k, v, True, options)
    # An MLA layer's cached values are the first channels of its keys.
    pairs = ((a.to(q.dtype), b[..., : v.shape[3]].to(q.dtype)) for a, b in earlier or ())
    slabs = (_attend(q, *pair, False, options) for pair in pairs)
    out, lse = reduce(_Part.merged, slabs, own)
    if sinks is not None:
        out = out * torch.sigmoid(lse - sinks[:, None])[..., None]
    return out.to(q.dtype)


def _suits_the_cpu_kernel(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> bool:
    """torch has no fused kernel for a softcap."""
    sinks = () if options.sink_logits is None else (options.sink_logits,)
    is_differentiated = _is_tracked(q, k, v, *sinks) or forward_ad._current_level >= 0
    torch_is_faster = _device.torch_multiplies_faster(q.dtype) and not options.softcap
    return q.is_cpu and not (is_differentiated or torch_is_faster)


def _on_the_cpu_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: list[int],
    options: AttentionOptions,
    earlier: CachedTokens | None,
) -> Tensor:
    """The result lies in memory as [batch, n, heads, dim], which is how a model goes on."""
    cache: tuple[object, ...] = (None,) * 5
    if earlier is not None:
        b = earlier.layer.buffers
        values = b.v_cache if isinstance(b.v_cache, Tensor) else None
        length = torch.tensor([earlier.length], dtype=torch.int32, device="cpu")
        cache = (b.k_cache, values, b.scales, earlier.pages[None].cpu(), length)
    q, k, v = ((x if x.stride(3) == 1 else x.contiguous()).transpose(1, 2) for x in (q, k, v))
    out = q.new_empty(*q.shape[:3], v.shape[3])
    counts = torch.tensor(seen, dtype=torch.int32, device="cpu")
    kernels._prefill_attention(q, k, v, counts, *cache, *options[:3], out)
    return out.transpose(1, 2)


def _padded(q: Tensor, k: Tensor, v: Tensor, seen: list[int], options: AttentionOptions) -> _Part:
    """The real queries are causal among themselves. A run of padding sees the keys before it."""
    is_real = [after > before for before, after in pairwise([0, *seen])]
    real = [i for i, flag in enumerate(is_real) if flag]
    padding = groupby((i for i, flag in enumerate(is_real) if not flag), seen.__getitem__)
    parts = chain([(len(real), real, True)], ((n, list(run), False) for n, run in padding))
    out = q.new_zeros(*q.shape[:3], v.shape[3])
    lse = q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
    for keys, places, is_causal in parts:
        if keys:
            rows = torch.tensor(places, device=q.device)
            part = _attend(q[:, :, rows], k[:, :, :keys], v[:, :, :keys], is_causal, options)
            out[:, :, rows], lse[:, :, rows] = part.out.to(q.dtype), part.lse
    return _Part(out, lse)


def _attend(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, options: AttentionOptions) -> _Part:
    # No fused kernel of torch has a softcap, or a gradient through its log-sum-exp.
    if options.softcap or (options.sink_logits is not None and _is_tracked(q, k, v)):
        blocks = list(_in_tiles(q, k, v, is_causal, options))
        return _Part(*(torch.cat(tensors, 2) for tensors in zip(*blocks, strict=True)))

    if not q.is_cpu and cudnn.is_chosen(q, k, v, is_causal, options.is_ragged):
        return _Part(*cudnn.attend(q, k, v, is_causal, options.scale))
    aten, inputs, scale = torch.ops.aten, _for_fused_kernels(q, k, v), options.scale
    if q.is_cpu:
        result = aten._scaled_dot_product_flash_attention_for_cpu(
            *inputs, is_causal=is_causal, scale=scale
        )
    elif _flash_takes(inputs[0]):
        result = aten._scaled_dot_product_flash_attention(*inputs, is_causal=is_causal, scale=scale)
    else:
        result = aten._scaled_dot_product_efficient_attention(
            *inputs, None, True, is_causal=is_causal, scale=scale
        )
    return _Part(result[0][..., : v.shape[3]], result[1][..., : q.shape[2]])


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """As a stock model does it."""
    inputs = _for_fused_kernels(q, k, v)
    grouped = inputs[1].shape[1] < q.shape[1]
    out = F.scaled_dot_product_attention(*inputs, is_causal=True, scale=scale, enable_gqa=grouped)
    return out[..., : v.shape[3]]


def _is_tracked(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _flash_takes(q: Tensor) -> bool:
    return q.is_cpu or (q.dtype.itemsize == 2 and q.shape[3] <= 256)


def _for_fused_kernels(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """They take one head size and contiguous channels, and only flash takes grouped heads."""
    dim = max(q.shape[3], v.shape[3])
    dim += 0 if q.is_cpu else -dim % 8  # Only torch's public attention pads to this by itself.
    q, k, v = (x if x.shape[3] == dim else F.pad(x, (0, dim - x.shape[3])) for x in (q, k, v))
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    if not _flash_takes(q):
        group = q.shape[1] // k.shape[1]
        k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
    return q, k, v


def _in_tiles(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, options: AttentionOptions
) -> Iterator[_Part]:
    """Yields the result for each block of queries."""
    for start in range(0, q.shape[2], TILE_QUERIES):
        queries = q[:, :, start : start + TILE_QUERIES].contiguous()
        end = start if is_causal else k.shape[2]
        spans = [(slice(i, min(i + TILE_KEYS, end)), False) for i in range(0, end, TILE_KEYS)]
        spans += [(slice(start, start + TILE_QUERIES), True)] if is_causal else []
        tiles = (_tile(queries, k[:, :, s], v[:, :, s], diagonal, options) for s, diagonal in spans)
        out, lse = reduce(_Part.merged, tiles)
        yield _Part(out.to(q.dtype), lse)


def _tile(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, options: AttentionOptions) -> _Part:
    folded = q.view(*k.shape[:2], -1, q.shape[3])
    logits = (folded @ k.mT).view(*q.shape[:3], -1).float() * options.scale
    if options.softcap:
        logits = options.softcap * torch.tanh(logits / options.softcap)
    if is_causal:
        later = torch.ones(logits.shape[2:], dtype=torch.bool, device=q.device).triu(1)
        logits = logits.masked_fill(later, -torch.inf)
    lse = logits.logsumexp(3)
    weights = (logits - lse[..., None]).exp().to(v.dtype)
    return _Part((weights.view(*folded.shape[:3], -1) @ v).view(*q.shape[:3], -1), lse)
