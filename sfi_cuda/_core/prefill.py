"""The method's part of reading a prompt: store its tokens, and select from its last queries."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sfi_cuda._core.layer import AttentionOptions, Layer
from sfi_cuda._core.plan import Rows, StepPlan
from sfi_cuda.config import Config


class QueryWindow(NamedTuple):
    """The last queries of each row's prompt, which may have come in several chunks."""

    prompt_tokens: Tensor
    """[batch] int32: the tokens that the row has read since its last decode step."""
    queries: dict[int, Tensor]
    """By layer, [batch, heads, n, dim]. A row's last `prompt_tokens` places are real."""


class PrefillPlan(StepPlan):
    """Any number of new tokens in each row. The host computes their attention."""

    def __init__(
        self,
        config: Config,
        rows: Rows,
        width: int,
        fast_left: Tensor,
        before: QueryWindow,
        real: Tensor | None = None,
        selects: bool = True,
    ) -> None:
        """`real` is [batch, n], and False at padding. A prompt that goes on need not select."""
        self._before, self._real, self._size = before, real, config.observed_queries
        selects = selects and self._size > 0
        super().__init__(config, rows, width if selects else 0, fast_left, None)
        self.window = QueryWindow(before.prompt_tokens + rows.counts, {})
        """After this step."""
        # A row with too few queries of its own would be judged by padding: its next step is slow.
        enough = self.window.prompt_tokens >= self._size
        self.fast_left = self.fast_left * (enough & selects | (rows.counts == 0))

    def store(self, layer: Layer, k: Tensor, v: Tensor | None) -> None:
        def without_padding(x: Tensor) -> Tensor:
            real = self._real
            return x.detach() if real is None else _right_aligned(x.detach(), real.to(x.device))

        k, v = without_padding(k), v if v is None else without_padding(v)
        self._on(layer.device).step(layer, None, k, v, attend=False, refresh=False)

    def select(self, layer: Layer, q: Tensor, options: AttentionOptions) -> None:
        """Takes the chunk's queries or its last ones, once its tokens are stored."""
        if not self._size:
            return
        q = q.detach()
        real = (
            q.new_ones(len(q), q.shape[2], dtype=torch.bool)
            if self._real is None
            else self._real[:, -q.shape[2] :].to(q.device)
        )
        if (earlier := self._before.queries.get(layer.number)) is not None:
            from_end = torch.arange(earlier.shape[2], 0, -1, device=q.device)
            real = torch.cat(
                [from_end <= self._before.prompt_tokens.to(q.device)[:, None], real], 1
            )
            q = torch.cat([earlier.to(q.dtype), q], 2)
        queries = self.window.queries[layer.number] = _right_aligned(q, real, self._size)
        if self.schedule is not None:
            self._on(layer.device).run(layer, queries, None, None, options, attend=False)


def _right_aligned(x: Tensor, real: Tensor, keep: int = 0) -> Tensor:
    """Moves each row's real tokens to its end, and returns the last `keep` places, or all."""
    order = real.argsort(dim=1, stable=True)[:, -keep:]
    return x.transpose(1, 2)[torch.arange(len(x), device=x.device)[:, None], order].transpose(1, 2)
