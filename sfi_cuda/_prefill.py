"""The step that reads a prompt."""

from __future__ import annotations

import torch
from torch import Tensor

from sfi_cuda._cache import LayerCache
from sfi_cuda._controller import Controller, State
from sfi_cuda._dense import staircase
from sfi_cuda._gradients import without_gradient
from sfi_cuda._method import Options
from sfi_cuda._steps import Step


class Prefill(Step):
    """Any number of new tokens. Attention is dense, and the last queries make the selection."""

    prefills = True

    def __init__(self, controller: Controller, before: State, mask: Tensor) -> None:
        self._new = new = mask[:, before.mask.shape[1] :]
        super().__init__(controller, before, mask, new, None)
        self._past: list[int] = before.seq_lens.tolist()
        self.is_first = not any(self._past)
        self._plain = self.is_first and bool(new.all())
        self._seen: list[list[int]] = (before.seq_lens[:, None] + new.cumsum(1)).tolist()
        self._last_queries: dict[int, Tensor] = {}

        # A row with too few queries of its own would be judged by padding: its next step is slow.
        self._window = min(controller.config.prefill_queries, controller.config.recent)
        prefilled = before.prefilled + self.rows.counts
        usable = (prefilled >= self._window) | (self.rows.counts == 0)
        self.after = self.after._replace(
            prefilled=prefilled, fast_left=self.after.fast_left * usable
        )

    def attend(
        self, number: int, q: Tensor, k: Tensor, v: Tensor | None, options: Options
    ) -> Tensor:
        layer = self.observe(number, q, k, v, options)
        if self.is_first:
            return self.attend_to_new(q, k, k[..., : options.v_dim] if v is None else v, options)
        rows = []
        for b, seen in enumerate(self._seen):
            keys, *values = (x[None] for x in layer.read(b, seen[-1]))
            out = staircase(q[b, None].transpose(1, 2), keys, (values or [keys])[0], seen, options)
            rows.append(out[..., : options.v_dim].transpose(1, 2))
        out = torch.cat(rows)
        return without_gradient(out, q, k, v) if torch.is_grad_enabled() else out

    def attend_to_new(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """The attention of a first prefill, which needs no cache and keeps its gradient."""
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if self._plain:
            return staircase(q, k, v, self._seen[0], options).transpose(1, 2)
        rows = [
            staircase(q[b, None], k[b, None][:, :, real], v[b, None][:, :, real], seen, options)
            for b, (real, seen) in enumerate(zip(self._new.to(q.device), self._seen, strict=True))
        ]
        return torch.cat(rows).transpose(1, 2)

    def observe(
        self, number: int, q: Tensor, k: Tensor, v: Tensor | None, options: Options
    ) -> LayerCache:
        """Stores the tokens, and selects from the last queries."""
        layer = self.store(number, k, v, options.v_dim)
        if self.controller.config.budget is None:
            return layer
        q, real = q.detach(), self._new.to(q.device)
        if layer.last_queries is not None:  # the window may reach back into the previous chunk
            earlier = layer.last_queries.shape[1]
            places = torch.arange(earlier, 0, -1, device=q.device)
            real = torch.cat([places <= self.before.prefilled.to(q.device)[:, None], real], 1)
            q = torch.cat([layer.last_queries, q], 1)
        queries = self._last_queries[number] = _right_aligned(q, real, self._window)
        if self.rows.selects:
            self._rows_at(layer).attend(layer, queries, options)
        return layer

    def store(self, number: int, k: Tensor, v: Tensor | None, v_dim: int | None) -> LayerCache:
        def compact(x: Tensor) -> Tensor:
            return x.detach() if self._plain else _right_aligned(x.detach(), self._new.to(x.device))

        layer = self._append(number, compact(k), v if v is None else compact(v), v_dim)
        if self.rows.plan is not None:
            layer.select_with(self.controller.config)  # a compiled step could not allocate it
        return layer

    def commit(self) -> None:
        super().commit()
        for number, layer in self.layers.items():
            layer.last_queries = self._last_queries.get(number)


def _right_aligned(x: Tensor, real: Tensor, keep: int = 0) -> Tensor:
    """Moves each row's real tokens to its end, and returns the last `keep` places, or all."""
    order = real.argsort(dim=1, stable=True)[:, -keep:]
    return x[torch.arange(len(x), device=x.device)[:, None], order]
