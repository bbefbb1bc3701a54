"""The state of one batch of sequences, between steps. `_steps` advances it."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from sfi_cuda._cache import PAGE_SIZE, LayerCache, block_table
from sfi_cuda._stats import Tally
from sfi_cuda.config import Config


class Controller:
    """Holds each row's real tokens from position 0 on: padding never enters the cache.

    A step replaces the tensors here only when it commits, and never writes into them. So a step
    that fails leaves the sequences as they were.
    """

    def __init__(self, config: Config, batch: int, device: torch.device, context: int) -> None:
        self.config = config
        self.context = context
        """The length that the cache expects at most."""
        self.layers: dict[int, LayerCache] = {}
        self.mask = torch.ones(batch, 0, dtype=torch.bool, device=device)
        """The host's view: [batch, width], False at padding."""
        self.seq_lens = torch.zeros(batch, dtype=torch.int32, device=device)
        self.fast_left = torch.zeros_like(self.seq_lens)
        self.selected_bytes = torch.zeros(batch, dtype=torch.int64, device=device)
        """The size of each row's selection, over all layers."""
        self.tally = Tally()
        self._table = block_table(batch, 0, device)

    @property
    def batch(self) -> int:
        return self.mask.shape[0]

    @property
    def width(self) -> int:
        return self.mask.shape[1]

    def table_for(self, width: int) -> Tensor:
        if self._table.shape != (self.batch, -(-width // PAGE_SIZE)):
            self._table = block_table(self.batch, width, self.mask.device)
        return self._table

    def drop_selection(self) -> None:
        """Makes each row's next step slow, if it is long enough to need a selection."""
        self.fast_left = torch.zeros_like(self.fast_left)
        for layer in self.layers.values():
            layer.selection = layer.last_queries = None

    def crop(self, width: int) -> None:
        if width < self.width:
            self.mask = self.mask[:, :width]
            self.seq_lens = self.mask.sum(1, dtype=torch.int32)
            self.drop_selection()

    def take_rows(self, rows: Tensor) -> None:
        """Keeps these rows, in this order. They may repeat."""
        rows = torch.arange(self.batch, device=self.mask.device)[rows].flatten()
        for number, layer in self.layers.items():
            self.layers[number] = layer.take_rows(self.config, rows)
        self.mask, self.seq_lens = self.mask[rows], self.seq_lens[rows]
        self.fast_left, self.selected_bytes = self.fast_left[rows], self.selected_bytes[rows]

    def padded(self, number: int) -> tuple[Tensor, Tensor]:
        """A copy of a layer's K and V, as [batch, kv_heads, width, head_dim] with zero padding."""
        layer = self.layers[number]
        k, v = (layer.k.new_zeros(self.batch, layer.heads, self.width, layer.dim) for _ in "kv")
        for row, length in enumerate(self.seq_lens.tolist()):
            real = self.mask[row].to(layer.device)
            k[row, :, real], v[row, :, real] = layer.read(row, length)
        return k, v

    def __deepcopy__(self, memo: dict[int, Any]) -> Controller:
        new = copy.copy(self)
        new.layers, new.tally = dict(self.layers), Tally()
        new.take_rows(torch.arange(self.batch))
        return new
