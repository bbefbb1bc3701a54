"""The sketch and the scout in plain PyTorch."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_cuda.ops import SKETCH_TOKENS, Sketch, sketch_words
from sfi_cuda.ops._types import FINE_CHANNELS

__all__ = ["scout_tokens", "sketch_tokens"]

GAIN_UNIT = 1 / 16


class Record(NamedTuple):
    """One group of keys. Key t is about `mean + gain[t] * sign[t] * deviation`.

    A fine record has FINE_CHANNELS more channels. Each adds to the channel whose number it holds
    in the bits of its mean.
    """

    mean: Tensor
    """[..., channels] bf16"""
    deviation: Tensor
    above: Tensor
    """[..., tokens, channels] bool: the signs"""
    gain: Tensor
    """[..., tokens] uint8, in units of GAIN_UNIT"""

    @staticmethod
    def of(keys: Tensor, fine: bool = False) -> Record:
        mean = keys.mean(-2).bfloat16()
        rest = keys - mean[..., None, :]
        deviation, above = rest.abs().mean(-2).bfloat16(), rest > 0
        if fine:
            wide = deviation.argsort(descending=True, stable=True)[..., :FINE_CHANNELS]
            left = (rest - _signed(deviation, above)).take_along_dim(wide[..., None, :], -1)
            mean = torch.cat([mean, wide.short().view(torch.bfloat16)], -1)
            deviation = torch.cat([deviation, left.abs().mean(-2).bfloat16()], -1)
            above = torch.cat([above, left > 0], -1)
        shape = _shape(mean, deviation.to(keys.dtype), above, keys.shape[-1])
        # With this gain, the guess has the key's own length along the key's own direction.
        gain = rest.square().sum(-1) / (rest * shape).sum(-1)
        gain = (gain / GAIN_UNIT).nan_to_num(0).clamp(0, 255).round().byte()
        absent = SKETCH_TOKENS - keys.shape[-2]
        return Record(mean, deviation, F.pad(above, (0, 0, 0, absent)), F.pad(gain, (0, absent)))

    def keys(self, dtype: torch.dtype, dim: int) -> Tensor:
        shape = _shape(self.mean, self.deviation.to(dtype), self.above, dim)
        return self.mean[..., None, :dim] + self.gain[..., None].to(dtype) * GAIN_UNIT * shape

    def packed(self) -> Tensor:
        statistics = torch.stack([self.deviation, self.mean], -1).flatten(-2).view(torch.uint8)
        signs = (self.above.unflatten(-1, (-1, 8)) * _bits(self.gain)).sum(-1).byte()
        return torch.cat([statistics, signs.mT.flatten(-2), self.gain], -1).view(torch.int32)

    @staticmethod
    def unpacked(words: Tensor) -> Record:
        dim = (words.shape[-1] - 32) // 5
        pairs = words[..., :dim].contiguous().view(torch.bfloat16)
        rows = words[..., dim:].contiguous().view(torch.uint8).unflatten(-1, (-1, SKETCH_TOKENS))
        above = (rows[..., :-1, :].mT[..., None] & _bits(words)).flatten(-2) > 0
        return Record(pairs[..., 1::2], pairs[..., 0::2], above, rows[..., -1, :])


def _signed(deviation: Tensor, above: Tensor) -> Tensor:
    return deviation[..., None, :].where(above, -deviation[..., None, :])


def _shape(mean: Tensor, deviation: Tensor, above: Tensor, dim: int) -> Tensor:
    """`sign * deviation`, with the fine channels added to their own."""
    first, second = _signed(deviation, above).tensor_split([dim], -1)
    wide = mean.view(torch.int16)[..., None, dim:].long()
    return first.scatter_add(-1, wide.expand_as(second), second)


def row_records(sketch: Sketch, b: int, end: int) -> Record:
    """Those of row b's tokens below `end`, as [kv_heads, groups, ...]."""
    words = sketch.records[sketch.table[b, : -(-end // SKETCH_TOKENS)].long()]
    return Record.unpacked(words.transpose(0, 1))


def _bits(like: Tensor) -> Tensor:
    return 1 << torch.arange(8, device=like.device)


def _keys(k_cache: Tensor, pages: Tensor, j: Tensor) -> Tensor:
    return k_cache[pages[j // k_cache.shape[1]].long(), j % k_cache.shape[1]].transpose(0, 1)


def sketch_tokens(
    k_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    sketch: Sketch,
    *,
    last: int | None = None,
    recent: int = 0,
) -> None:
    fine = sketch.records.shape[2] == sketch_words(k_cache.shape[3], fine=True)
    for b, length in enumerate(seq_lens.tolist()):
        first = max(length - (last or length), 0) // SKETCH_TOKENS
        for group in range(first, length // SKETCH_TOKENS + (length % SKETCH_TOKENS > recent)):
            j = torch.arange(length, device=k_cache.device).split(SKETCH_TOKENS)[group]
            record = Record.of(_keys(k_cache, block_table[b], j), fine)
            sketch.records[sketch.table[b, group]] = record.packed()


def scout_scores(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    sketch: Sketch,
    recent_start: Tensor,
    scale: float | None = None,
    sink_logits: Tensor | None = None,
) -> list[Tensor]:
    """For each row, [kv_heads, recent_start]."""
    scores, heads = [], k_cache.shape[2]
    q = q[:, 0].unflatten(1, (heads, -1)) * (q.shape[3] ** -0.5 if scale is None else scale)
    for b, (length, end) in enumerate(zip(seq_lens.tolist(), recent_start.tolist(), strict=True)):
        j = torch.arange(length, device=q.device)
        anchors = q[b] @ _keys(k_cache, block_table[b], j[(j < 4) | (j >= length - 28)]).mT
        if sink_logits is not None:
            anchors = torch.cat([anchors, sink_logits.view(heads, -1, 1)], 2)
        guesses = q[b] @ row_records(sketch, b, end).keys(q.dtype, q.shape[3]).flatten(1, 2).mT
        scores.append((guesses[..., :end] - anchors.logsumexp(2, keepdim=True)).amax(1))
    return scores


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
    if selected is None:
        selected = seq_lens.new_empty(len(q), k_cache.shape[2], 0)
    out = selected.new_full((*selected.shape[:2], k + keep_selected * selected.shape[2]), -1)
    ends = recent_start if rows is None else recent_start * rows
    row = (q, k_cache, block_table, seq_lens, sketch, ends)
    for b, heads in enumerate(scout_scores(*row, scale, sink_logits)):
        for h, scores in enumerate(heads):
            order = (-scores).argsort(stable=True)
            seen = torch.isin(order, selected[b, h])
            chosen = torch.cat([order[~seen][:k], order[seen & keep_selected]]).sort().values
            out[b, h, : len(chosen)] = chosen
    return out
