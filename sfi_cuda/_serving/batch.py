"""One step of an engine: chunks of prompts and decode tokens, laid end to end."""

from __future__ import annotations

from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from sfi_cuda._core.layer import Layer
from sfi_cuda._core.outliers import has_huge_channels
from sfi_cuda._serving.decodes import Decodes, Launch
from sfi_cuda._serving.flash import Flash
from sfi_cuda._serving.prompts import Chunks, Prompts
from sfi_cuda._serving.requests import Entry, Requests
from sfi_cuda._serving.tokens import Tokens, one_row

_JUDGED = 16  # keys that show whether fp8 can hold a layer's


class Step:
    """Planned on the host from lengths alone. Token ids stay on the device.

    Planning moves the requests on. If the step then fails, release them all.
    """

    def __init__(self, state: Requests, entries: list[Entry], table: Tensor, ids: Tensor) -> None:
        """`table` is any of the step's block tables."""
        decodes: list[Entry] = []
        chunks: list[Entry] = []
        for entry in entries:
            is_decode = entry.size == 1 and entry.seq_len > entry.request.prefill_end
            (decodes if is_decode else chunks).append(entry)
        self.state, self._entries, self.decodes = state, entries, Decodes(state, decodes, ids)
        self.prompts = Prompts(state, chunks, table) if chunks else None

    def fits_graph(self, rows: int) -> bool:
        """Whether `Batch.for_graph`'s launches for so many rows are this step's."""
        return self.prompts is None and self.state.fits_graph(rows, self.decodes.lengths)

    def judge(self, layer: Layer, tokens: Tokens) -> None:
        """Refuses a layer whose keys fp8 cannot hold. A text's first key is unlike all others."""
        assert tokens.k is not None
        own = [range(e.first + (e.size == e.seq_len), e.first + e.size) for e in self._entries]
        if not (places := list(chain(*own))):
            return
        (seen := self.state.unjudged[layer.number]).append(tokens.k[places])
        keys, q = torch.cat(seen), tokens.absorbed(tokens.q[places[-_JUDGED:]])
        counted, scaled = keys.new_ones(1, len(keys)).bool(), q * tokens.options.scale
        if has_huge_channels(one_row(keys), counted, layer.shape.v_dim, one_row(scaled)):
            name = self.state.sizes.layers[layer.number].name
            raise ValueError(
                f"the keys of {name} have huge channels, which fp8 rounds too coarsely: "
                "serve this model, or this layer, without an fp8 cache"
            )
        if len(keys) >= _JUDGED:
            del self.state.unjudged[layer.number]


class Batch:
    """A step for the layers that share one block table."""

    def __init__(self, state: Requests, step: Step | None, table: Tensor) -> None:
        self._state, self._step, self._table = state, step, table

    @classmethod
    def for_graph(cls, state: Requests, table: Tensor) -> Batch:
        """With a row for each of the table's. They are padding until the next `Step`."""
        state.schedule.load([], table[:0, 0])
        return cls(state, None, table)

    @cached_property
    def _parts(self) -> tuple[list[Launch], Chunks | None]:
        """A replay never asks for these."""
        if (step := self._step) is None:
            return [Launch.for_graph(self._state, len(self._table), self._table)], None
        launches = list(step.decodes.launches(self._table, is_alone=step.prompts is None))
        return launches, None if step.prompts is None else Chunks(step.prompts, self._table)

    def attend(self, number: int, memory: Tensor, tokens: Tokens, flash: Flash | None) -> None:
        """`memory` is the layer's cache."""
        layer, (launches, chunks) = self._state.layer(number, memory), self._parts
        if self._step is None and number == 0:
            self._state.schedule.advance()
        if self._step is not None and number in self._state.unjudged:
            self._step.judge(layer, tokens)
        # Hazard: a prompt may share a prefix that another request computes in this very step. So
        # no chunk attends before all tokens are stored.
        if chunks is not None:
            chunks.store(layer, tokens)
        for launch in launches:
            launch.attend(layer, tokens)
        if chunks is not None:
            chunks.attend(layer, tokens, flash)
