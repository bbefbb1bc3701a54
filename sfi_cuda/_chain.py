"""Several steps in one forward pass."""

from __future__ import annotations

import torch
from torch import Tensor

from sfi_cuda._controller import Undo
from sfi_cuda._method import Options
from sfi_cuda._steps import Decode, Step


class Chain:
    """Steps that share one forward pass, such as a prompt and a draft to verify.

    Each draft token takes the step that it would take alone, and `crop` can take them back.
    """

    def __init__(self, steps: list[Step]) -> None:
        self.controller, self._steps = steps[0].controller, steps
        self._replaced: dict[Step, dict[int, tuple[Tensor, Tensor]]] = {
            step: {} for step in steps if isinstance(step, Decode)
        }
        for step in steps[1:]:
            step.layers = steps[0].layers
        self.layers, self.prefills = steps[0].layers, steps[0].prefills

    def attend(
        self, number: int, q: Tensor, k: Tensor, v: Tensor | None, options: Options
    ) -> Tensor:
        outs, end = [], 0
        for step in self._steps:
            part = slice(end, end := end + step.tokens)
            layer = step.layer(number)
            if step in self._replaced and step.rows.selects and layer is not None:
                indices, counts, _ = layer.select_with(self.controller.config)
                self._replaced[step][number] = (indices.clone(), counts.clone())
            outs.append(
                step.attend(number, q[:, part], k[:, part], v if v is None else v[:, part], options)
            )
            step.join()
        return torch.cat(outs, 1)

    def commit(self) -> None:
        undo = []
        for step in self._steps:
            if isinstance(step, Decode):
                undo.append(Undo(self.controller.state, self._replaced[step]))
            step.commit()
        self.controller.undo = undo

    def abort(self) -> None:
        for step in self._steps:
            step.abort()
