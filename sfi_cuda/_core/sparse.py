"""Attention over a prompt that is read with a `prompt_budget`. docs/method.md gives the rule.

Each chunk of queries gathers the keys that it reads, and the dense kernels do the rest. Tensors
are [1, heads, n, dim], for one row without padding.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sfi_cuda._core.dense import causal_attention
from sfi_cuda._core.layer import AttentionOptions

SINK, WINDOW = 128, 256
CHUNK = 192
"""Queries that read the same keys. It divides the passes of a long prompt on the CPU."""
DENSE_END = 256
"""The prompt's last tokens, which hold the question and read everything."""
BLOCK = 16
"""Keys that are judged by their mean, and chosen together. It divides `SINK` and `CHUNK`."""
_SAMPLED = 16  # One query in so many votes.
_CHUNKS_AT_ONCE = 16


def sparse_positions(budget: int | None, new: range, prompt_length: int) -> range:
    """Those of the `new` tokens that leave keys unread."""
    if budget is None:
        return range(0)
    covered = SINK + (_blocks(budget) + 1) * BLOCK + WINDOW
    return range(max(new.start, covered), min(new.stop, prompt_length - DENSE_END))


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, sparse: range, budget: int, options: AttentionOptions
) -> Tensor:
    """The queries belong to the last keys. Those at the `sparse` positions read within `budget`."""
    offset, end = k.shape[2] - q.shape[2], k.shape[2]
    sparse = range(max(sparse.start, offset), max(sparse.stop, offset))
    out = q.new_empty(1, q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
    for first, last in ((offset, sparse.start), (sparse.stop, end)):
        if first < last:
            own, seen = slice(first - offset, last - offset), list(range(first + 1, last + 1))
            keys, values = k[:, :, :last], v[:, :, :last]
            out[:, :, own] = causal_attention(q[:, :, own], keys, values, seen, options)

    candidates = k[0, :, SINK : _window_start(sparse.stop)]
    means = candidates.unflatten(1, (-1, BLOCK)).mean(2).float()
    first = sparse.start
    while first < sparse.stop:
        size = min(CHUNK, sparse.stop - first)
        count = min((sparse.stop - first) // size, _CHUNKS_AT_ONCE)
        own = slice(first - offset, first - offset + count * size)
        # Chunks of one size read equally many keys, so they run as the rows of a batch.
        chunks = q[0, :, own].unflatten(1, (count, size)).transpose(0, 1)
        positions = _positions(chunks, means, first, budget, options.scale)
        heads = torch.arange(k.shape[1], device=k.device)[:, None]
        keys, values = k[0, heads, positions], v[0, heads, positions]
        seen = list(range(keys.shape[2] - size + 1, keys.shape[2] + 1))
        result = causal_attention(chunks, keys, values, seen, options)
        out[0, :, own].unflatten(1, (count, size)).copy_(result.transpose(0, 1))
        first += count * size
    return out


def _positions(chunks: Tensor, means: Tensor, first: int, budget: int, scale: float) -> Tensor:
    """[chunks, kv_heads, keys]: the sink, the chosen blocks, the window and the chunk itself."""
    (count, _, size, dim), kv_heads = chunks.shape, len(means)

    def span(start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=chunks.device)

    latest = span(_window_start(first), first + size) + size * span(0, count)[:, None, None]
    block_starts = SINK + BLOCK * span(0, means.shape[1])
    is_in_window = block_starts >= latest[..., :1]
    voters = chunks[:, :, ::_SAMPLED].reshape(count, kv_heads, -1, dim).float() * scale
    logits = (voters @ means.mT).masked_fill_(is_in_window[:, :, None], -torch.inf)
    # A block whose weight underflows must still beat one that the window holds already.
    votes = logits.softmax(3).sum(2).masked_fill_(is_in_window, -1)
    chosen = block_starts[votes.topk(_blocks(budget), sorted=False).indices.sort().values]
    parts = (span(0, SINK), (chosen[..., None] + span(0, BLOCK)).flatten(2), latest)
    return torch.cat([x.expand(count, kv_heads, -1) for x in parts], 2)


def _blocks(budget: int) -> int:
    return -(-budget // BLOCK)


def _window_start(chunk_start: int) -> int:
    return (chunk_start - WINDOW) // BLOCK * BLOCK
