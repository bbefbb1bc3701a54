"""How much memory serving takes beside the pages, and how many rows one launch takes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from sfi_cuda._core.dense import TILE_KEYS, TILE_QUERIES
from sfi_cuda._core.layer import SLAB_TOKENS
from sfi_cuda._core.layout import PAGE_SIZE, HeadShape, Item, pages_for, slot_items
from sfi_cuda._serving.pages import bytes_per_token
from sfi_cuda.config import Config

# A launch's scratch grows with the tokens of its long rows. This bounds it, except for one row.
LAUNCH_BYTES = 2**28
RESERVE_SHARE = 0.05  # of the cache, for requests that share their pages


class LayerShape(NamedTuple):
    """Of one worker's part of a layer."""

    q_heads: int
    heads: HeadShape
    has_softcap: bool = False
    source: int | None = None
    """The layer whose keys it reads, if it has none of its own."""
    expanded_dim: int | None = None
    """For MLA: the channels of a prompt's keys."""
    has_flash: bool = False
    """Whether the engine's kernel reads its prompts."""
    name: str = ""
    """The engine's."""


@dataclass(frozen=True)
class Sizes:
    config: Config
    layers: tuple[LayerShape, ...]
    device: torch.device
    rows: int
    """The most requests that run at once."""
    context: int
    chunk: int
    """The most tokens of a step."""

    @cached_property
    def dense_limit(self) -> int:
        """A longer request needs a slot."""
        return min(self.config.dense_limit or self.context, self.context)

    @property
    def selects(self) -> bool:
        return bool(self.layers) and self.dense_limit < self.context

    def slot_items(self, layer: LayerShape) -> dict[str, Item]:
        """The fit is nearly all of a slot, so a 16-bit model keeps it in 16 bits."""
        items = slot_items(self.config if self.selects else Config(budget=None), layer.heads)
        if "value_fit" in items and layer.heads.dtype.itemsize == 2:
            items["value_fit"] = items["value_fit"]._replace(dtype=torch.bfloat16)
        if layer.source is not None:
            items.pop("exact_keys", None)
        return items

    def held_bytes(self, slots: int) -> int:
        """Every request has exact keys, and only one with a slot has the rest."""
        return sum(
            item.nbytes * (slots + self.rows * (name == "exact_keys"))
            for layer in self.layers
            for name, item in self.slot_items(layer).items()
        )

    def slots_for(self, memory: int, shares_pages: bool) -> int:
        """As many as the long requests that fill `memory`. With shared pages there can be more."""
        if not self.selects:
            return 0
        own = [x.heads for x in self.layers if x.source is None]
        token = sum(x.kv_heads * bytes_per_token(self.config, x) for x in own)
        slot = self.held_bytes(1) - self.held_bytes(0)
        apart = memory // (self.dense_limit * token + slot)
        sharing = (int(RESERVE_SHARE * memory) - self.held_bytes(0)) // slot * shares_pages
        return min(max(apart, sharing, 1), self.rows)

    def room(self, length: int) -> int:
        """The tokens of a launch's scratch that a row takes."""
        return pages_for(length) * PAGE_SIZE if length > self.dense_limit else 0

    def fits_launch(self, rows: int, lengths: Iterable[int]) -> bool:
        """`rows` includes padding."""
        tokens = sum(map(self.room, lengths))
        return not tokens or (rows <= self.launch_rows and tokens <= self.launch_tokens)

    @cached_property
    def launch_tokens(self) -> int:
        """The most scratch of one launch."""
        most = LAUNCH_BYTES // max(map(self._token_bytes, self.layers), default=1)
        longest = self.room(self.context)
        return max(min(most - most % PAGE_SIZE, self.rows * longest), longest)

    @cached_property
    def launch_rows(self) -> int:
        """The most rows of a launch that selects, in which short ones have idle blocks."""
        return min(self.launch_tokens // self.dense_limit, self.rows)

    def scratch_bytes(self) -> int:
        """The most that one layer takes for a moment."""
        sizes = (max(self._chunk_bytes(x), self._selection_bytes(x)) for x in self.layers)
        return max(sizes, default=0)

    def _token_bytes(self, layer: LayerShape) -> int:
        """On CUDA all rows keep their logits, scores, prior, z and top-k's candidates."""
        q, kv = layer.q_heads, layer.heads.kv_heads
        return 4 * (q + 5 * kv if self.device.type == "cuda" else kv)

    def _selection_bytes(self, layer: LayerShape) -> int:
        if not self.selects:
            return 0
        token, logits = self._token_bytes(layer), 4 * layer.q_heads * self.context
        threads = torch.get_num_threads() * (self.device.type == "cpu")
        prompt = self.context * token + max(self.config.observed_queries, threads) * logits
        # Every row has room for the extra key's logit of each page, and each array for a spare row.
        pages = self.launch_rows * pages_for(self.context)
        extra = 4 * (layer.q_heads + 3 * layer.heads.kv_heads) * pages + 24 * self.context
        return max(prompt, self.launch_tokens * token + extra + threads * logits)

    def _chunk_bytes(self, layer: LayerShape) -> int:
        """A slab of the tokens before it, a few fp32 copies of its result, and tiles of logits."""
        if layer.has_flash and not layer.heads.is_fp8:
            return 0
        shape, dim = layer.heads, layer.expanded_dim or layer.heads.dim
        repeats_keys = self.device.type == "cuda" and (shape.dtype.itemsize == 4 or dim > 256)
        heads = shape.kv_heads + layer.q_heads * (repeats_keys or shape.v_dim is not None)
        tokens, slab = min(self.chunk, self.context), min(self.context, SLAB_TOKENS)
        if layer.has_flash:  # It takes all of a step's chunks together.
            tokens, slab = self.chunk, SLAB_TOKENS
        tile = min(tokens, TILE_QUERIES) * min(self.context, TILE_KEYS) * layer.has_softcap
        width = 4 if shape.is_fp8 else shape.dtype.itemsize
        return 4 * slab * heads * dim * width + 16 * layer.q_heads * (tokens * dim + tile)
