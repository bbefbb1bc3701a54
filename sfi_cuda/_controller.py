"""The state of one batch of sequences, between steps. `_steps` advances it."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_cuda import ops
from sfi_cuda._cache import PAGE_SIZE, LayerCache, block_table
from sfi_cuda._memory import lasting, require_room
from sfi_cuda._stats import Tally
from sfi_cuda.config import Config


class State(NamedTuple):
    """Each has one entry for each row. A step computes a new state, and never writes into this."""

    mask: Tensor
    """The host's view: [batch, width], False at padding."""
    seq_lens: Tensor
    fast_left: Tensor
    selected_bytes: Tensor
    """The size of the row's selection, over all layers."""
    prefilled: Tensor
    """Tokens since the row's last decode step, whose queries the layers have seen."""


class Undo(NamedTuple):
    """What takes one decode step back: the state and the layers' selections before it."""

    state: State
    selections: dict[int, tuple[Tensor, Tensor]]


class Controller:
    """Holds each row's real tokens from position 0 on: padding never enters the cache.

    With a `capacity` it is static: every tensor keeps its shape and its address, and the width is
    on the device too, so that a step can be compiled or captured.
    """

    state: State
    position: Tensor
    _table: Tensor

    def __init__(
        self,
        config: Config,
        batch: int,
        device: torch.device,
        context: int,
        capacity: int = 0,
        depth: int = 1,
    ) -> None:
        self.config = config
        self.context = context
        """The length that the cache expects at most."""
        self.capacity = capacity
        self.depth = depth
        """The number of layers that it will hold."""
        self.layers: dict[int, LayerCache] = {}
        self.undo: list[Undo] = []
        self.projections: dict[int, Tensor] = {}
        """MLA matrices that a host had to compute, by layer. They belong to this cache."""
        self.broken = False
        """Whether a failure has left changes that cannot be taken back."""
        self.tally = Tally(device)
        with torch.inference_mode(False):
            dtypes = (torch.int32, torch.int32, torch.int64, torch.int32)
            mask = torch.zeros(batch, capacity, dtype=torch.bool, device=device)
            self._hold(State(mask, *(mask.new_zeros(batch, dtype=dtype) for dtype in dtypes)), 0)

    @property
    def batch(self) -> int:
        return self.state.mask.shape[0]

    @property
    def width(self) -> int:
        return int(self.position) if self.capacity else self.state.mask.shape[1]

    def current(self) -> State:
        """The state, with a mask of just the tokens so far."""
        return self.state._replace(mask=self.state.mask[:, : self.width])

    def table_for(self, width: int) -> Tensor:
        if self._table.shape[1] != -(-width // PAGE_SIZE):
            self._table = block_table(self.batch, width, self._table.device)
        return self._table

    def advance(self, state: State, tokens: int) -> None:
        self.undo = []
        if not self.capacity:
            self.state = state
            return
        mask = torch.nn.functional.pad(state.mask, (0, self.capacity - state.mask.shape[1]))
        for own, new in zip(self.state, (mask, *state[1:]), strict=True):
            own.copy_(new)
        self.position.add_(tokens)

    def configure(self, config: Config) -> None:
        if config != self.config:
            self.drop_selection()
            for layer in self.layers.values():
                layer.selection = None
        self.config = config

    def drop_selection(self) -> None:
        """Makes each row's next step slow, if it is long enough to need a selection."""
        none = torch.zeros_like(self.state.seq_lens)
        self.advance(self.state._replace(fast_left=none, prefilled=none), 0)
        for layer in self.layers.values():
            layer.last_queries = None
            if layer.selection is not None:
                layer.selection.clear()

    def crop(self, width: int) -> None:
        if width >= self.width:
            return
        undone = [undo for undo in self.undo if undo.state.mask.shape[1] >= width]
        if undone and undone[0].state.mask.shape[1] == width:
            self._take_back(undone)
            return
        mask = self.state.mask[:, :width]
        state = self.state._replace(mask=mask, seq_lens=mask.sum(1, dtype=torch.int32))
        self.advance(state, width - self.width)
        self.drop_selection()

    def take_rows(self, rows: Tensor) -> None:
        """Keeps these rows, in this order. They may repeat."""
        device = self.state.mask.device
        rows = torch.arange(self.batch, device=device)[rows.to(device)].flatten()
        size = sum(layer.row_bytes for layer in self.layers.values())
        require_room(size * (len(rows) - self.batch), device)
        # Layers are replaced one by one, so that the cache is never there twice.
        was_broken, self.broken = self.broken, True
        for number, layer in self.layers.items():
            self.layers[number] = layer.take_rows(self.config, rows)
        self.broken = was_broken
        self.undo = []
        with torch.inference_mode(False):
            self._hold(State(*(x[rows] for x in self.state)), self.width)

    def padded(self, number: int) -> tuple[Tensor, Tensor]:
        """A copy of a layer's K and V, as [batch, kv_heads, width, head_dim] with zero padding.

        For MLA they are the latent and the rotated part.
        """
        layer, mask = self.layers[number], self.current().mask
        shape = (self.batch, layer.heads, self.width, layer.dim)
        parts = [layer.k.new_zeros(shape) for _ in layer.read(0, 0)]
        for row, length in enumerate(self.state.seq_lens.tolist()):
            for part, tokens in zip(parts, layer.read(row, length), strict=True):
                part[row, :, mask[row].to(layer.device)] = tokens
        k, v = parts[0].tensor_split([layer.v_dim], 3) if layer.v_dim else parts
        return k, v

    def _hold(self, state: State, width: int) -> None:
        device = state.mask.device
        self.state = state
        self._table = block_table(self.batch, self.capacity, device)
        if self.capacity:
            self.position = torch.tensor(width, device=device)
            for tensor in (*state, self._table, self.position):
                lasting(tensor)

    def _take_back(self, undone: list[Undo]) -> None:
        state = undone[0].state
        table = self.table_for(self.width)
        earliest = {n: old for undo in reversed(undone) for n, old in undo.selections.items()}
        for number, (old_indices, old_counts) in earliest.items():
            layer = self.layers[number]
            indices, counts, packed = layer.select_with(self.config)
            indices.copy_(old_indices)
            counts.copy_(old_counts)
            if packed:
                rows = (table.to(layer.device), state.seq_lens.to(layer.device))
                ops.pack_tokens(layer.k, layer.v, *rows, indices, out=packed)
        self.state = state._replace(prefilled=torch.zeros_like(state.prefilled))
        self.undo = self.undo[: -len(undone)]

    def __deepcopy__(self, memo: dict[int, Any]) -> Controller:
        new = copy.copy(self)
        new.layers, new.tally = dict(self.layers), Tally(self.state.mask.device)
        new.projections = dict(self.projections)
        new.take_rows(torch.arange(self.batch))
        return new
