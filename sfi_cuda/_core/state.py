"""What the method remembers between steps. Only these methods change it."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from sfi_cuda._core.layout import HeadShape, slot_items
from sfi_cuda._core.memory import Reservation
from sfi_cuda._core.plan import StepPlan
from sfi_cuda._core.stats import Tally
from sfi_cuda._native.device import mark_static
from sfi_cuda.config import Config

_Store = dict[int, tuple[HeadShape, dict[str, Tensor]]]
_DENSE = Config(budget=None)


class SlotState:
    """Each slot's schedule, and its selection in every layer.

    A selection is read only while its slot's `fast_left` is positive. So forgetting one is setting
    that to 0, and its buffers never need clearing.
    """

    def __init__(self, config: Config, slots: int, device: torch.device, tally: Tally) -> None:
        self.config, self.tally = config, tally
        self._selections: _Store = {}
        self._exact_keys: _Store = {}
        with torch.inference_mode(False):
            self._fast_left = mark_static(torch.zeros(slots, dtype=torch.int32, device=device))

    def fast_left(self, slots: Tensor | None = None) -> Tensor:
        """The fast steps that these slots' selections, or all, can still serve. Do not write it."""
        return self._fast_left if slots is None else self._fast_left.index_select(0, slots)

    def selection_buffers(
        self, number: int, shape: HeadShape, device: torch.device
    ) -> dict[str, Tensor]:
        """Layer `number`'s, by their names in `ops.Layer`. They are allocated on first use.

        Another `shape` keeps the selection, but its owner must pack that again.
        """
        return self._buffers(self._selections, self.config, number, shape, device)

    def exact_keys(self, number: int, shape: HeadShape, device: torch.device) -> dict[str, Tensor]:
        """Those of an fp8 layer, which outlast a change of the settings."""
        return self._buffers(self._exact_keys, _DENSE, number, shape, device)

    def _buffers(
        self, store: _Store, config: Config, number: int, shape: HeadShape, device: torch.device
    ) -> dict[str, Tensor]:
        old_shape, old = store.get(number, (None, {}))
        if old_shape == shape:
            return old
        buffers, slots = {}, len(self._fast_left)
        with torch.inference_mode(False):
            for name, item in slot_items(config, shape).items():
                if (name == "exact_keys") != (store is self._exact_keys):
                    continue
                room = Reservation(slots, (item.size,), item.dtype, device)
                room.expect(
                    0 if name == "exact_keys" else slots
                )  # Short rows fill little of a ring.
                buffers[name] = mark_static(item.view(room.array).detach())
                if name in old and "packed" not in name:
                    buffers[name].copy_(old[name])
        store[number] = shape, buffers
        return buffers

    def commit(self, plan: StepPlan) -> None:
        """Ends a step that every layer has run."""
        if plan.schedule is not None or not plan.decodes:
            self.set_fast_left(plan.fast_left, plan.rows.slots)
        for counters in plan.counters():
            self.tally.add(counters)

    def abort(self, plan: StepPlan) -> None:
        """Ends a step that failed. Some layers may have replaced the slow rows' selections."""
        if plan.schedule is not None:
            slots = plan.rows.slots
            self.set_fast_left(self.fast_left(slots).masked_fill(plan.schedule.slow, 0), slots)

    def set_fast_left(self, values: Tensor, slots: Tensor | None = None) -> None:
        if slots is None:
            self._fast_left.copy_(values)
        else:
            self._fast_left.index_put_((slots,), values)

    def forget(self) -> None:
        """Makes each slot's next step slow, if it is long enough to need it."""
        self._fast_left.zero_()

    def drop_selections(self) -> None:
        """Other settings need other buffers."""
        self.forget()
        self._selections = {}

    def take_slots(self, slots: Tensor, tally: Tally, selections: bool = True) -> SlotState:
        """A copy of these slots, which may repeat."""
        source = self if selections else copy.copy(self)
        if not selections:
            source._fast_left, source._selections = torch.zeros_like(self._fast_left), {}
        new = SlotState(self.config, len(slots), self._fast_left.device, tally)
        new._copy_slots(source, slots, torch.arange(len(slots), device=slots.device))
        return new

    def copy_slots(self, sources: Tensor, targets: Tensor) -> None:
        self._copy_slots(self, sources, targets)

    def slot_bytes(self) -> int:
        stores = (*self._selections.values(), *self._exact_keys.values())
        return sum(x.nbytes // len(x) for _, buffers in stores for x in buffers.values())

    def _copy_slots(self, other: SlotState, sources: Tensor, targets: Tensor) -> None:
        self.set_fast_left(other.fast_left(sources), targets)
        kinds = (other._selections, self.selection_buffers), (other._exact_keys, self.exact_keys)
        for store, own in kinds:
            for number, (shape, buffers) in list(store.items()):
                for name, x in buffers.items():
                    own(number, shape, x.device)[name][targets.to(x.device)] = x[
                        sources.to(x.device)
                    ]
