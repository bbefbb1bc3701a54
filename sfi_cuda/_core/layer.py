"""One layer's buffers as a step sees them, whoever owns its pages."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_cuda import ops
from sfi_cuda._core.layout import PAGE_SIZE, HeadShape, pages_for
from sfi_cuda._native import kernels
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


def can_bind(tensor: Tensor) -> bool:
    """Whether a step may skip the arguments that stay the same: see csrc/torch/layer.cpp."""
    return not torch.compiler.is_compiling() and (tensor.is_cpu or tensor.is_cuda)


class Layer:
    """It never changes: an owner whose buffers move makes a new one."""

    def __init__(self, number: int, shape: HeadShape, buffers: dict[str, Tensor]) -> None:
        fields: dict[str, Any] = {"v_cache": shape.v_dim} | buffers
        self.number, self.buffers = number, ops.Layer(**fields)
        keys = self.buffers.k_cache
        self.device, self.dtype, self.v_dim = keys.device, shape.dtype, shape.v_dim or shape.dim
        self.binding = (
            kernels._bind_layer(*layer_arguments(self.buffers)) if can_bind(keys) else None
        )

    def read(self, pages: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """A copy of one row's K and V, each [1, kv_heads, length, dim]. For MLA both are K."""
        used = pages[: pages_for(length)].to(self.device)

        def gather(cache: Tensor) -> Tensor:
            return cache.permute(2, 0, 1, 3).index_select(1, used).flatten(1, 2)[None, :, :length]

        k, v = gather(self.buffers.k_cache), self.buffers.v_cache
        return k, gather(v) if isinstance(v, Tensor) else k

    def slabs(self, pages: Tensor, length: int) -> Iterator[tuple[Tensor, Tensor]]:
        """What `read` gives, a piece at a time."""
        for start in range(0, length, SLAB_TOKENS):
            yield self.read(pages[start // PAGE_SIZE :], min(length - start, SLAB_TOKENS))

    def rebuild_sketch(self, table: Tensor, seq_lens: Tensor, recent: int) -> None:
        """Catches up after steps that did not keep the sketch."""
        assert self.buffers.sketch is not None
        table, seq_lens = table.to(self.device), seq_lens.to(self.device)
        sketch = ops.Sketch(self.buffers.sketch, table)
        ops.sketch_tokens(self.buffers.k_cache, table, seq_lens, sketch, recent=recent)

    def save_selection(self) -> SavedSelection:
        """All that a slow step replaces, except the packed copy, which is quick to make again."""
        buffers = vars(self.buffers)
        return {name: buffers[name].clone() for name in _SAVED if buffers[name] is not None}

    def restore_selection(
        self, saved: SavedSelection, table: Tensor, seq_lens: Tensor, rows: Tensor
    ) -> None:
        """Brings `save_selection`'s result back, and packs it for the `rows` that will read it."""
        b = self.buffers
        assert b.selection is not None
        assert b.selection_lens is not None
        for name, x in saved.items():
            getattr(b, name).copy_(x)
        if b.k_packed is not None:
            table, seq_lens, rows = (x.to(self.device) for x in (table, seq_lens, rows))
            packed = ops.Packed(b.k_packed, b.v_packed, b.selection_lens)
            ops.pack_tokens(
                b.k_cache, b.v_cache, table, seq_lens, b.selection, rows=rows, out=packed
            )
