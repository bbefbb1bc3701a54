"""A step's decode rows and their schedule, at addresses that never change.

A CUDA graph reads nothing else that differs from step to step, except the engine's block table.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from sfi_cuda._core.plan import DecodePlan, DecodeTokens, Rows, empty_plan, fill_schedule
from sfi_cuda._native.device import send
from sfi_cuda._serving.sizes import Sizes

Line = tuple[int, int, int, int, int]
"""A row's length, its slot, the length again if the slot holds a selection, its new tokens, and its
start in the launch's scratch."""


class Schedule:
    def __init__(self, sizes: Sizes, slots: int, boundaries: Tensor) -> None:
        self._sizes, rows = sizes, sizes.rows
        # A padding row has no token, and a slot that no request has.
        self._padding = np.zeros((5, rows), dtype=np.int32)
        self._padding[1] = slots + rows
        with torch.inference_mode(False):
            self._lines = torch.tensor(self._padding, device=sizes.device)
            self._seq_lens, self._slots, self._lengths, self._counts, self._starts = self._lines
            self._tokens = DecodeTokens(self._lines.new_zeros(rows), boundaries.to(sizes.device))
            self._plan = empty_plan(self._seq_lens)
            self.fast_left = self._lines.new_zeros(slots + rows + 1)
            """By slot. Setting one to 0 forgets its selection."""

    def load(self, lines: list[Line], ids: Tensor) -> None:
        """These rows consume `ids` in the next step. All later rows are padding."""
        host = self._padding.copy()
        if lines:
            host[:, : len(lines)] = list(zip(*lines, strict=True))
        send(host, self._lines)
        self._tokens.ids[: len(lines)] = ids

    def advance(self) -> None:
        """Schedules that step. A graph holds these launches too."""
        if self._sizes.selects:
            before = self.fast_left.index_select(0, self._slots)
            fill_schedule(
                self._plan, self._sizes.config, self._lengths, before, self._tokens, self._counts
            )
            self.fast_left.index_put_((self._slots,), self._plan.fast_left)

    def plan(self, part: slice, table: Tensor, room: int, counters: Tensor) -> DecodePlan:
        """Of some rows, which take at most `room` tokens of scratch. It serves later steps too."""
        rows = Rows(table, self._seq_lens[part], self._counts[part], self._slots[part])
        schedule = type(self._plan)(*(x[part] for x in self._plan)) if room else None
        plan = DecodePlan.scheduled(self._sizes.config, rows, schedule, counters)
        plan.scratch = self._starts[part], room
        return plan
