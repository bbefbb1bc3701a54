"""Tells the serving state which requests and tokens each of vLLM's steps has."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch

from sfi_cuda._serving.batch import Batch, Step
from sfi_cuda._serving.requests import Entry, Requests
from sfi_cuda.integrations.vllm._hooks import Scheduled

_UNPLANNED = (
    "vLLM ran a step that sfi_cuda had not planned, so its attention would be wrong: "
    "this vLLM, or another plugin, bypasses the worker's or the model runner's methods"
)


class Planner:
    """A dummy run changes no state, and its attention is zeros. All of the start-up counts as one.

    The start-up's made-up requests may all have the same block, so their stores would race.
    """

    state: Requests

    def __init__(self) -> None:
        self.scratch_bytes = 0
        """What each layer of a dummy run takes, since on CUDA their peak sizes the cache."""
        self.has_read_prompt = False
        """In the last step."""
        self._mode: Literal["dummy", "idle", "step"] = "dummy"
        self._scheduled: Scheduled | None = None
        self._step: Step | None = None

    def begin_serving(self) -> None:
        self._mode, self.scratch_bytes = "idle", 0
        self.state.forget()

    @contextmanager
    def dummy(self) -> Iterator[None]:
        before, self._mode = self._mode, "dummy"
        try:
            yield
        finally:
            self._mode = before

    @contextmanager
    def step(self, has_tokens: bool) -> Iterator[None]:
        self.has_read_prompt = False
        if self._mode == "dummy" or not (has_tokens and self.state.sizes.layers):
            with self.dummy():
                yield
            return
        self._mode = "step"
        try:
            yield
            if self._step is None:
                raise RuntimeError(_UNPLANNED)
            self.has_read_prompt = self._step.prompts is not None
        except BaseException:
            self.state.release(self._scheduled.names if self._scheduled else ())
            raise
        finally:
            self._mode, self._scheduled, self._step = "idle", None, None

    def scheduled(self, step: Scheduled) -> None:
        if self._mode == "idle":
            raise RuntimeError(_UNPLANNED)
        self._scheduled = step if self._mode == "step" else None

    def fits_graph(self, rows: int, lengths: list[int]) -> bool:
        return self._mode == "dummy" or self.state.fits_graph(rows, lengths)

    def plan(self, common: Any) -> Batch | None:
        if self._mode == "dummy":
            return None
        if self._scheduled is None:
            raise RuntimeError(_UNPLANNED)
        if self._step is None:
            (names, ends, ids, graph_rows), admit = self._scheduled, self.state.admit
            # Without speculation the host's bound is the length itself.
            starts = common.query_start_loc_cpu.tolist()
            lengths = common.seq_lens_cpu_upper_bound.tolist()
            entries = [
                Entry(admit(name, ends[b]), b, starts[b], starts[b + 1] - starts[b], lengths[b])
                for b, name in enumerate(names)
            ]
            self._step = Step(self.state, entries, common.block_table_tensor, ids)
            if graph_rows is not None and not self._step.fits_graph(graph_rows):
                raise RuntimeError("vLLM chose a full CUDA graph that does not hold this step")
        return Batch(self.state, self._step, common.block_table_tensor)

    def plan_graph(self, common: Any) -> Batch:
        """For a capture, and for the replay of a data-parallel rank that has no request."""
        return Batch.for_graph(self.state, common.block_table_tensor)

    def skip_layer(self) -> None:
        if self._mode != "dummy":
            raise RuntimeError(_UNPLANNED)
        torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.state.sizes.device)
