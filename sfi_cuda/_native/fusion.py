"""Runs a function again with its small ops fused, and with its Python unchanged.

The last op of each pattern gives way to the fused kernels. Its earlier ops give empty tensors,
unless something else reads them. So kernels that torch does not dispatch still run as they did.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sfi_cuda._native.dataflow import BasicOps, Dataflow, Op, Value, instances
from sfi_cuda._native.graphs import CaptureError
from sfi_cuda._native.patterns import Replacement, Tensors, replacement_for


class Fusion(BasicOps):
    """For one more run of the function that `flow` has listed. Its results must be alive."""

    def __init__(self, flow: Dataflow) -> None:
        super().__init__()
        self._ops = flow.ops
        self.replaced: dict[Op, Replacement] = {}
        self._skipped: set[Op] = set()
        self._choose(flow)
        self._wanted: dict[int, list[tuple[int, Value]]] = defaultdict(list)
        for x in {x for own in self.replaced.values() for x in own.inputs}:
            assert x.first_use is not None
            self._wanted[x.first_use[0]].append((x.first_use[1], x))
        self._tensors: Tensors = {}
        self._count = 0

    def _choose(self, flow: Dataflow) -> None:
        """It goes backwards, so that the longest pattern wins, and all readers are known."""
        needed, inner = flow.survivors(), set[Value]()
        for op in reversed(flow.ops):
            result = op.result
            if op.function.is_view:
                continue
            if result and result in inner and result.storage not in needed:
                self._skipped.add(op)
                continue
            inputs = op.inputs
            if result and (found := replacement_for(result)):
                between = _between(op, found.inputs)
                # The kernels read their inputs later than the ops did.
                if flow.written.isdisjoint(x.storage for x in (*between, *found.inputs)):
                    self.replaced[op], inputs = found, found.inputs
                    inner |= between
            needed |= {x.storage for x in inputs}

    def warm_up(self) -> None:
        """Runs each kind of replacement once, since torch may compile a kernel at first use."""
        kinds = {
            (own.run.__code__, *((x.shape, x.dtype) for x in own.inputs)): own
            for own in self.replaced.values()
        }
        for inputs, run in kinds.values():
            run({x: torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in inputs})

    def take(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        number, self._count = self._count, self._count + 1
        if number >= len(self._ops) or (listed := self._ops[number]).function is not op:
            raise CaptureError("it runs other ops than in an earlier step")
        for place, x in self._wanted.get(number, ()):
            self._tensors[x] = instances(Tensor, [*args, *kwargs.values()])[place]
        if (like := listed.result) and listed in self._skipped:
            return torch.empty_strided(
                like.shape, like.stride, dtype=like.dtype, device=like.device
            )
        if like and listed in self.replaced:
            result = self.replaced[listed].run(self._tensors).contiguous()
            return result.as_strided(like.shape, like.stride)
        return op(*args, **kwargs)


def _between(op: Op, inputs: list[Value]) -> set[Value]:
    own = {x for x in op.inputs if x not in inputs}
    return own.union(*(_between(x.maker, inputs) for x in own if x.maker))
