"""A step is planned once, then run by each layer, then committed to its `SlotState`.

New tokens come as models hold them, [batch, heads, n, dim]. Results are [batch, n, heads, dim].
"""

from __future__ import annotations

import copy
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sfi_cuda import ops
from sfi_cuda._core.layer import AttentionOptions, Layer, can_bind
from sfi_cuda._core.stats import new_counters
from sfi_cuda._native import kernels
from sfi_cuda._native.faults import fault_flag
from sfi_cuda.config import Config
from sfi_cuda.ops._layer import plan_arguments
from sfi_cuda.ops._selection import empty_plan as empty_plan
from sfi_cuda.ops._selection import fill_plan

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


class LayerRead(NamedTuple):
    """What one layer of a traced step saw and chose. Its tensors are its own."""

    queries: Tensor
    kv_heads: int
    selection: Tensor | None
    """[batch, kv_heads, n], with -1 past each list's end."""
    picks: Tensor | None


def fill_schedule(
    plan: ops.Plan,
    config: Config,
    seq_lens: Tensor,
    fast_left: Tensor,
    tokens: DecodeTokens | None,
    counts: Tensor,
) -> None:
    """Without `tokens`, every long row is slow."""
    limit = config.dense_limit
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
        scratch: tuple[Tensor, int] | None,
        binds: bool,
    ) -> None:
        """Only a decode step has `counters`."""
        self.config, self.rows, self.schedule = config, rows, schedule
        self.counters, self.scratch, self.binding = counters, scratch, None
        table, seq_lens, counts, slots = rows
        if counters is not None and binds and can_bind(table):
            own = plan_arguments(
                table, seq_lens, schedule, config, counts, slots, counters, scratch
            )
            self.binding = kernels._bind_plan(*own, fault_flag(table))

    def run(
        self,
        layer: Layer,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        options: AttentionOptions,
        **others: Any,
    ) -> Tensor | None:
        """`others` are keywords of `ops.layer_step`."""
        own = {"scale": options.scale, "softcap": options.softcap}
        return self.step(layer, q, k, v, **own, sink_logits=options.sink_logits, **others)

    def step(
        self, layer: Layer, q: Tensor | None, k: Tensor | None, v: Tensor | None, **options: Any
    ) -> Tensor | None:
        q, k, v = (x if x is None else _tokens_first(x) for x in (q, k, v))
        table, seq_lens, counts, slots = self.rows
        rows = (table, seq_lens, self.schedule, self.config)
        options = {"counts": counts, "slots": slots, "counters": self.counters} | options
        return ops.layer_step(q, k, v, layer.buffers, *rows, scratch=self.scratch, **options)


class StepPlan:
    """What decode steps and prefills share. Nothing here reads a device."""

    decodes = False
    keeps_workspace = True
    """From layer to layer. Plans that share a pass must not, or their workspaces would add up."""
    scratch: tuple[Tensor, int] | None = None
    """As in `ops.layer_step`."""

    def __init__(
        self, config: Config, rows: Rows, width: int, fast_left: Tensor, tokens: DecodeTokens | None
    ) -> None:
        """No row is longer than `width`. Without `tokens`, every long row is slow."""
        self.config, self.rows = config, rows
        self.schedule: ops.Plan | None = None
        """None if every row is short enough to stay dense."""
        self.fast_left = fast_left
        """After this step."""
        if config.selects_at(width):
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
                self.config, rows, schedule, counters, self.scratch, self.keeps_workspace
            )
        return self._devices[device]


class DecodePlan(StepPlan):
    """At most one new token in each row."""

    decodes = True
    reads: dict[int, LayerRead] | None = None
    """In a traced step, by layer."""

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

    def advance(
        self,
        seq_lens: Tensor,
        fast_left: Tensor,
        live: Tensor,
        slots: Tensor | None,
        tokens: DecodeTokens | None,
    ) -> None:
        """The same for a step that has no plan yet. The arguments are from before that step."""
        rows = self.rows
        torch.add(seq_lens, rows.counts.copy_(live), out=rows.seq_lens)
        if rows.slots is not None and slots is not None:
            rows.slots.copy_(slots)
        if self.schedule is not None:
            fill_schedule(self.schedule, self.config, rows.seq_lens, fast_left, tokens, rows.counts)

    def count_as(self, frozen: DecodePlan) -> None:
        """Takes the counters of the frozen plan that has run in its place."""
        self._devices = frozen._devices

    def _step_tensors(self) -> list[Tensor]:
        """Those that the layers read, and that differ from step to step."""
        return [x for x in (*self.rows[1:], *(self.schedule or ())[:3]) if x is not None]

    def attend(
        self, layer: Layer, q: Tensor, k: Tensor, v: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        """Stores the tokens, returns their attention, and selects anew for the slow rows.

        Eager steps bind the op's arguments once, since converting them in every layer is slow with
        cold CPU caches. Compiled steps cannot: a compiler must see every tensor that is written.
        """
        part = self._devices.get(layer.device) or self._on(layer.device)
        if self.reads is not None:
            out = self._attend_traced(self.reads, layer, q, k, v, options)
        elif part.binding is None:
            out = part.run(layer, q, k, v, options)
        else:
            scale, softcap, sink_logits, _, _ = options
            out = kernels._bound_layer_step(
                q, k, v, part.binding, layer.binding, layer.v_dim, scale, softcap, sink_logits
            )
        assert out is not None
        return out

    def _attend_traced(
        self,
        reads: dict[int, LayerRead],
        layer: Layer,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        options: AttentionOptions,
    ) -> Tensor | None:
        c, b, part = self.config, layer.buffers, self._on(layer.device)
        selection = picks = None
        if self.schedule is not None and b.selection is not None:
            slots = part.rows.slots
            selection = b.selection[: len(q)].clone() if slots is None else b.selection[slots]
            if c.scouted:
                length = c.scouted + (0 if c.pack else c.sink + c.selected)
                picks = selection.new_empty((*selection.shape[:2], length))
        reads[layer.number] = LayerRead(
            q[:, :, 0, : layer.shape.dim].clone(), layer.shape.kv_heads, selection, picks
        )
        return part.run(layer, q, k, v, options, picks=picks)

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
        result = self._on(layer.device).run(layer, q, k, v, options, out=out)
        assert result is not None
        return result
