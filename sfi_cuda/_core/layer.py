"""One layer's buffers as a step sees them, whoever owns its pages."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_cuda import ops
from sfi_cuda._core.layout import PAGE_SIZE, HeadShape, padded, pages_for
from sfi_cuda._native import kernels
from sfi_cuda._native.device import ints
from sfi_cuda.ops._layer import layer_arguments

# A chunk of a prompt copies this many of the tokens before it at a time.
SLAB_TOKENS = 64 * PAGE_SIZE

SavedSelection = dict[str, Tensor]
_SAVED = ("selection", "selection_lens", "value_fit")


class AttentionOptions(NamedTuple):
    """What a model's layer declares about its attention."""

    scale: float
    softcap: float = 0.0
    sink_logits: Tensor | None = None
    v_dim: int | None = None
    """For MLA, where there is no `v`."""
    is_ragged: bool = False
    """Whether it is one of a prompt's rows, of which the others have other lengths."""


def can_bind(tensor: Tensor) -> bool:
    """Whether a step may skip the arguments that stay the same: see csrc/torch/layer.cpp."""
    return not torch.compiler.is_compiling() and (tensor.is_cpu or tensor.is_cuda)


class Layer:
    """It never changes: an owner whose buffers move makes a new one."""

    def __init__(self, number: int, shape: HeadShape, buffers: dict[str, Tensor]) -> None:
        self.number, self.shape, self.dtype = number, shape, shape.dtype
        self.v_dim = padded(shape.out_dim)
        fields: dict[str, Any] = {"v_cache": self.v_dim} | buffers
        self.buffers = ops.Layer(**fields)
        keys = self.buffers.k_cache
        self.device = keys.device
        is_padded = (keys.shape[3], self.v_dim) != (shape.dim, shape.out_dim)
        self.takes = None if is_padded else shape.dtype
        """The dtype of the tokens that need no `fitted`."""
        self.binding = (
            kernels._bind_layer(*layer_arguments(self.buffers)) if can_bind(keys) else None
        )

    def fitted(self, x: Tensor) -> Tensor:
        """Gives q, k or v the dtype and the channels that the kernels expect."""
        x = x.detach().to(self.dtype)
        return F.pad(x, (0, padded(x.shape[3]) - x.shape[3])) if x.shape[3] % 16 else x

    def read(self, pages: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """A copy of one row's K and V, each [1, kv_heads, length, dim]. For MLA both are K."""
        used, b = pages[: pages_for(length)].to(self.device), self.buffers

        def gather(cache: Tensor) -> Tensor:
            # Along any other dimension, torch would first copy all of a strided cache.
            taken = cache.transpose(1, 2).index_select(0, used)
            return taken.transpose(0, 1).flatten(1, 2)[None, :, :length]

        def tokens(cache: Tensor, dim: int, place: int) -> Tensor:
            x = gather(cache)[..., :dim]
            if b.scales is None:
                return x
            return (x.float() * gather(b.scales)[..., place, None]).to(self.dtype)

        k = tokens(b.k_cache, self.shape.dim, 0)
        return k, tokens(b.v_cache, self.shape.out_dim, 1) if isinstance(b.v_cache, Tensor) else k

    def copy_pages(self, source: Layer, pages: Tensor) -> None:
        """Stores these pages of a layer of another dtype, under the same numbers."""
        b, length = self.buffers, len(pages) * PAGE_SIZE
        k, v = (self.fitted(x).transpose(1, 2) for x in source.read(pages, length))
        cache = (b.k_cache, b.v_cache, pages[None], ints([length], pages))
        values = None if self.shape.v_dim else v
        ops.append_tokens(k, values, *cache, key_norms=b.key_norms, scales=b.scales)

    def rebuild_sketch(self, table: Tensor, seq_lens: Tensor, recent: int) -> None:
        """Catches up after steps that did not keep the sketch."""
        assert self.buffers.sketch is not None
        table, seq_lens = table.to(self.device), seq_lens.to(self.device)
        sketch = ops.Sketch(self.buffers.sketch, table)
        ops.sketch_tokens(
            self.buffers.k_cache, table, seq_lens, sketch, recent=recent, scales=self.buffers.scales
        )

    def fill_exact_keys(
        self, k_cache: Tensor, table: Tensor, seq_lens: Tensor, slots: Tensor
    ) -> None:
        """Takes each row's latest keys from the pages that this fp8 layer was made from."""
        ring = self.buffers.exact_keys
        assert ring is not None
        table, seq_lens, slots = (x.to(self.device).long() for x in (table, seq_lens, slots))
        j = seq_lens[:, None] + torch.arange(-ring.shape[1], 0, device=self.device)
        held = j.clamp(min=0)  # A short row's other entries are never read.
        keys = k_cache[table.gather(1, held // PAGE_SIZE), held % PAGE_SIZE]
        ring[slots[:, None], j % ring.shape[1]] = keys.to(ring.dtype)

    def clear_stale_keys(self, ring: Tensor, table: Tensor, seq_lens: Tensor) -> None:
        """In a copy of the rows' exact keys, zeroes those of tokens that the rows do not hold."""
        b = self.buffers
        assert b.scales is not None
        table, last = table.to(self.device).long(), seq_lens.to(self.device)[:, None] - 1
        j = last - (last - torch.arange(ring.shape[1], device=self.device)) % ring.shape[1]
        places = table.gather(1, j.clamp(min=0) // PAGE_SIZE), j % PAGE_SIZE
        cached = b.k_cache[places].float() * b.scales[places][..., :1]
        # Rounding to e4m3 moves a channel by at most a sixteenth of the largest.
        is_near = (ring - cached).abs().amax(3) <= cached.abs().amax(3) / 8
        ring[~(is_near & (j >= 0)[..., None])] = 0

    def save_selection(self) -> SavedSelection:
        """All that a slow step replaces, except the packed copy, which is quick to make again."""
        buffers = vars(self.buffers)
        return {name: buffers[name].clone() for name in _SAVED if buffers[name] is not None}

    def restore_selection(
        self, saved: SavedSelection, table: Tensor, seq_lens: Tensor, wanted: Tensor
    ) -> None:
        """Brings `save_selection`'s result back, and packs it where it is `wanted`.

        The last three arguments are in the order of the slots.
        """
        b = self.buffers
        assert b.selection is not None
        assert b.selection_lens is not None
        for name, x in saved.items():
            getattr(b, name).copy_(x)
        if b.k_packed is not None:
            table, seq_lens, wanted = (x.to(self.device) for x in (table, seq_lens, wanted))
            packed = ops.Packed(b.k_packed, b.v_packed, b.selection_lens)
            scales: dict[str, Any] = {"scales": b.scales, "packed_scales": b.packed_scales}
            cache = (b.k_cache, b.v_cache, table, seq_lens)
            ops.pack_tokens(*cache, b.selection, rows=wanted, out=packed, **scales)


def slab_tokens(queries: int) -> int:
    """Each slab's result must be merged, which costs a long chunk more than copying the slab."""
    return SLAB_TOKENS * max(min(queries, 16384) // 2048, 1)


@dataclass(frozen=True)
class CachedTokens:
    """The first tokens of one row."""

    layer: Layer
    pages: Tensor
    length: int
    queries: int = 0
    """Of the chunk that reads them, if its slabs may be larger than `SLAB_TOKENS`."""

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Copies of their K and V, a slab at a time."""
        size = slab_tokens(self.queries)
        for start in range(0, self.length, size):
            count = min(self.length - start, size)
            yield self.layer.read(self.pages[start // PAGE_SIZE :], count)
