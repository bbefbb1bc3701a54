"""A step is planned once, then run by each layer, then committed to its `SlotState`.

New tokens come as models hold them, [batch, heads, n, dim]. Results are [batch, n, heads, dim].
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sfi_cuda import ops
from sfi_cuda._core.defaults import dense_limit
from sfi_cuda._core.layer import AttentionOptions, Layer, can_bind
from sfi_cuda._core.stats import new_counters
from sfi_cuda._native import kernels
from sfi_cuda._native.faults import fault_flag
from sfi_cuda.config import Config
from sfi_cuda.ops._layer import plan_arguments
from sfi_cuda.ops._selection import empty_plan, fill_plan

_Plan = TypeVar("_Plan", bound="StepPlan")


class Rows(NamedTuple):
    """Where a step's sequences are. Each tensor has an entry for each row."""

    table: Tensor
    seq_lens: Tensor
    """With this step's tokens."""
    counts: Tensor
    """The new tokens. A row with none sits the step out."""
    slots: Tensor | None = None
    """Where the row's selection is kept. Without it, row b has slot b."""


class DecodeTokens(NamedTuple):
    """What the schedule reads of a decode step."""

    ids: Tensor
    """[batch] int32"""
    boundaries: Tensor
    """[vocabulary] bool"""


class Scouting(NamedTuple):
    """What one layer's scout saw and chose."""

    layer: Layer
    rows: Rows
    schedule: ops.Plan
    q: Tensor
    picks: Tensor


_observer: ContextVar[Callable[[Scouting], None] | None] = ContextVar("observer", default=None)


@contextmanager
def observe_scout(observer: Callable[[Scouting], None]) -> Iterator[None]:
    """For tests and plots: each uncompiled decode step inside reports its layers' picks."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def is_scout_observed() -> bool:
    return _observer.get() is not None


def empty_schedule(seq_lens: Tensor) -> ops.Plan:
    """For an owner that fills the same one in every step."""
    return empty_plan(seq_lens)


def fill_schedule(
    plan: ops.Plan,
    config: Config,
    seq_lens: Tensor,
    fast_left: Tensor,
    tokens: DecodeTokens | None,
    counts: Tensor,
) -> None:
    """Without `tokens`, every long row is slow."""
    limit = dense_limit(config)
    assert limit is not None
    ids, boundaries = (None, None) if tokens is None else tokens
    fill_plan(plan, limit, seq_lens, fast_left, config, ids, boundaries, counts)


def _tokens_first(x: Tensor) -> Tensor:
    return (x if x.stride(3) == 1 else x.contiguous()).transpose(1, 2)


class _OnDevice:
    """A plan's tensors on the device of some layers."""

    def __init__(
        self,
        config: Config,
        rows: Rows,
        schedule: ops.Plan | None,
        counters: Tensor | None,
        binds: bool,
    ) -> None:
        """Only a decode step has `counters`."""
        self.config, self.rows, self.schedule = config, rows, schedule
        self.counters, decodes = counters, counters is not None
        self.binding: Tensor | None = None
        self.observer: Callable[[Scouting], None] | None = None
        if torch.compiler.is_compiling():
            return
        if decodes and schedule is not None and config.scouted:
            self.observer = _observer.get()
        table, seq_lens, counts, slots = rows
        if decodes and binds and self.observer is None and can_bind(table):
            own = plan_arguments(table, seq_lens, schedule, config, counts, slots, self.counters)
            self.binding = kernels._bind_plan(*own, fault_flag(table))

    def store(self, layer: Layer, k: Tensor, v: Tensor | None, counts: Tensor | None) -> None:
        """`counts` replace the plan's own."""
        own = {} if counts is None else {"counts": counts.to(layer.device)}
        self._step(layer, None, k, v, attend=False, refresh=False, **own)

    def run(
        self,
        layer: Layer,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        options: AttentionOptions,
        attend: bool,
        out: Tensor | None = None,
    ) -> Tensor | None:
        c, heads = self.config, (q.shape[0], layer.buffers.k_cache.shape[2])
        own: dict[str, Any] = {"scale": options.scale, "softcap": options.softcap}
        own["sink_logits"], own["attend"], own["out"] = options.sink_logits, attend, out
        if self.observer is not None:
            length = c.scouted + (0 if c.pack else c.sink + c.selected)
            own["picks"] = q.new_empty((*heads, length), dtype=torch.int32)
        out = self._step(layer, q, k, v, **own)
        if self.observer is not None and self.schedule is not None:
            self.observer(Scouting(layer, self.rows, self.schedule, q, own["picks"]))
        return out

    def _step(
        self, layer: Layer, q: Tensor | None, k: Tensor | None, v: Tensor | None, **options: Any
    ) -> Tensor | None:
        q, k, v = (x if x is None else _tokens_first(x) for x in (q, k, v))
        table, seq_lens, counts, slots = self.rows
        rows = (table, seq_lens, self.schedule, self.config)
        options = {"counts": counts, "slots": slots, "counters": self.counters} | options
        return ops.layer_step(q, k, v, layer.buffers, *rows, **options)


class StepPlan:
    """What decode steps and prefills share. Nothing here reads a device."""

    decodes = False
    keeps_workspace = True
    """From layer to layer. Plans that share a pass must not, or their workspaces would add up."""

    def __init__(
        self, config: Config, rows: Rows, width: int, fast_left: Tensor, tokens: DecodeTokens | None
    ) -> None:
        """No row is longer than `width`. Without `tokens`, every long row is slow."""
        self.config, self.rows = config, rows
        self.schedule: ops.Plan | None = None
        """None if every row is short enough to stay dense."""
        self.fast_left = fast_left
        """After this step."""
        if (limit := dense_limit(config)) is not None and width > limit:
            self.schedule = empty_plan(rows.seq_lens)
            fill_schedule(self.schedule, config, rows.seq_lens, fast_left, tokens, rows.counts)
            self.fast_left = self.schedule.fast_left
        self._devices: dict[torch.device, _OnDevice] = {}
        self._counters: Tensor | None = None

    def over(self: _Plan, table: Tensor) -> _Plan:
        """The same step, for layers that have another block table."""
        twin = copy.copy(self)
        twin.rows, twin._devices = self.rows._replace(table=table), {}
        return twin

    def counters(self) -> list[Tensor]:
        return [part.counters for part in self._devices.values() if part.counters is not None]

    def _on(self, device: torch.device) -> _OnDevice:
        if device not in self._devices:
            rows, schedule = self.rows, self.schedule
            if device != rows.table.device:
                slots = None if rows.slots is None else rows.slots.to(device)
                rows = Rows(
                    rows.table.to(device), rows.seq_lens.to(device), rows.counts.to(device), slots
                )
                schedule = None if schedule is None else ops.Plan(*(x.to(device) for x in schedule))
            counters = self._counters
            if self.decodes and counters is None:
                counters = new_counters(rows.seq_lens)
            self._devices[device] = _OnDevice(
                self.config, rows, schedule, counters, self.keeps_workspace
            )
        return self._devices[device]


class DecodePlan(StepPlan):
    """At most one new token in each row."""

    decodes = True

    @classmethod
    def scheduled(
        cls, config: Config, rows: Rows, schedule: ops.Plan | None, counters: Tensor
    ) -> DecodePlan:
        """For an owner that keeps the schedule and the counters, and so has nothing to commit."""
        plan = cls(config, rows, 0, rows.counts, None)
        plan.schedule, plan._counters = schedule, counters
        return plan

    def frozen(self) -> DecodePlan:
        """A copy with tensors of its own, for a CUDA graph. The block table stays the same one."""
        twin, (table, *others) = copy.copy(self), self.rows
        twin.rows = Rows(table, *(x if x is None else x.clone() for x in others))  # type: ignore[arg-type]
        twin.schedule = self.schedule and ops.Plan(*(x.clone() for x in self.schedule))
        twin._devices = {}
        return twin

    def copy_from(self, later: DecodePlan) -> None:
        """Makes a frozen plan stand for a later step over the same layers."""
        for own, new in zip(self._step_tensors(), later._step_tensors(), strict=True):
            own.copy_(new)

    def count_as(self, frozen: DecodePlan) -> None:
        """Takes the counters of the frozen plan that has run in its place."""
        self._devices = frozen._devices

    def _step_tensors(self) -> list[Tensor]:
        """Those that the layers read, and that differ from step to step."""
        return [x for x in (*self.rows[1:], *(self.schedule or ())[:3]) if x is not None]

    def attend(
        self, layer: Layer, q: Tensor, k: Tensor, v: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        """Stores the tokens, returns their attention, and selects anew for the slow rows."""
        part = self._devices.get(layer.device) or self._on(layer.device)
        if part.binding is None:
            out = part.run(layer, q, k, v, options, attend=True)
        else:
            scale, softcap, sink_logits, _ = options
            out = kernels._bound_layer_step(
                q, k, v, part.binding, layer.binding, layer.v_dim, scale, softcap, sink_logits
            )
        assert out is not None
        return out

    def attend_into(
        self,
        out: Tensor | None,
        layer: Layer,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        options: AttentionOptions,
    ) -> Tensor:
        """`attend`, but without `k` it stores nothing. It costs the host more."""
        result = self._on(layer.device).run(layer, q, k, v, options, attend=True, out=out)
        assert result is not None
        return result
