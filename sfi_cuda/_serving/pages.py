"""How a page of an engine's cache is divided.

The key norms and the sketch lie inside the page. So the engine counts their memory, and they go
wherever it shares or copies the page.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sfi_cuda import ops
from sfi_cuda._cache import PAGE_SIZE, Selection
from sfi_cuda.config import Config


def bytes_per_token(config: Config, dim: int, dtype: torch.dtype) -> int:
    """For each KV head, rounded up so that every page stays aligned."""
    return -(-sum(_parts(config, dim, dtype)) // (4 * PAGE_SIZE)) * 4


def _parts(config: Config, dim: int, dtype: torch.dtype) -> list[int]:
    tokens = PAGE_SIZE * dim * dtype.itemsize
    return [tokens, tokens, PAGE_SIZE * 4, 4 * ops.sketch_words(dim) * (config.scouted > 0)]


@dataclass
class Pages:
    """One layer, with the selections of some slots."""

    k: Tensor
    v: Tensor | int
    norms: Tensor
    records: Tensor | None
    selection: Selection

    @staticmethod
    def of(memory: Tensor, config: Config, dim: int, selection: Selection) -> Pages:
        """`memory` is [pages, kv_heads, PAGE_SIZE, ...], contiguous in the last two."""
        sizes = _parts(config, dim, memory.dtype)
        raw = memory.view(*memory.shape[:2], -1).view(torch.uint8)
        k, v, norms, records = raw[..., : sum(sizes)].split(sizes, 2)
        k, v = (x.view(memory.dtype).unflatten(2, (-1, dim)).transpose(1, 2) for x in (k, v))
        sketch = records.view(torch.int32) if config.scouted else None
        return Pages(k, v, norms.view(torch.float32).transpose(1, 2), sketch, selection)

    def select_with(self, config: Config) -> Selection:
        return self.selection

    def for_slots(self, slots: slice) -> Pages:
        indices, counts, packed = self.selection
        if packed is not None:
            assert packed.v is not None
            packed = ops.Packed(packed.k[slots], packed.v[slots], counts[slots])
        return replace(self, selection=Selection(indices[slots], counts[slots], packed))

    def read(self, pages: Tensor, length: int) -> list[Tensor]:
        """A copy of one row's K and V, each [1, kv_heads, length, head_dim]."""
        assert isinstance(self.v, Tensor)
        used = pages[: -(-length // PAGE_SIZE)]
        heads = (x.permute(2, 0, 1, 3).index_select(1, used) for x in (self.k, self.v))
        return [x.flatten(1, 2)[None, :, :length] for x in heads]
