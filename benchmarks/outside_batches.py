"""Decodes a batch of questions greedily, and drops each row as soon as it has ended."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_cuda import Config
from sfi_cuda._tools.driver import Driver, Models, divergence


class Ended(NamedTuple):
    row: int
    tokens: list[int]
    kl: list[list[float]]
    """For each follower, at each token."""


class Readings:
    """The caches of the tokens that some questions share."""

    def __init__(self, models: Models, start: list[int]) -> None:
        self._models, self._start = models, start
        self._readers: dict[Config, Driver] = {}

    def driver(self, config: Config) -> Driver:
        keys = Config(
            budget=None, prompt_budget=config.prompt_budget, cache_dtype=config.cache_dtype
        )
        if keys not in self._readers:
            self._readers[keys] = self._models.driver(keys)
            self._readers[keys].read(self._start)
        return self._models.driver(config).continuing(self._readers[keys])


def can_batch(model_config: Any) -> bool:
    """Rows are padded after their shared start, which windows and recurrent layers would count."""
    config = model_config.get_text_config()
    usual = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return set(getattr(config, "layer_types", None) or [usual]) == {"full_attention"}


def decode(
    leader: Driver,
    followers: Sequence[Driver],
    prompts: list[list[int]],
    limit: int,
    ends: list[int],
) -> Iterator[Ended]:
    """The drivers have read the prompts' shared start. `followers` are fed the leader's tokens."""
    drivers, device = [leader, *followers], leader.model.device
    start, width = int(leader.cache.get_seq_length()), max(map(len, prompts))
    padded = [[-1] * (width - len(x)) + x[start:] for x in prompts]
    ids = torch.tensor(padded, device=device)
    mask = torch.nn.functional.pad(ids >= 0, (start, 0), value=True)
    for driver in drivers:
        driver.cache.batch_repeat_interleave(len(prompts))
    rows = [Ended(n, [], [[] for _ in followers]) for n in range(len(prompts))]
    while rows:
        exact, *others = (_logits(x, ids.clamp(min=0), mask) for x in drivers)
        ids = exact.argmax(1, keepdim=True)
        for row, token, *kl in zip(
            rows, ids[:, 0].tolist(), *(divergence(exact, x) for x in others), strict=True
        ):
            row.tokens.append(token)
            for series, value in zip(row.kl, kl, strict=True):
                series.append(value)
        kept = [n for n, x in enumerate(rows) if x.tokens[-1] not in ends and len(x.tokens) < limit]
        yield from (row for n, row in enumerate(rows) if n not in kept)
        if 0 < len(kept) < len(rows):
            for driver in drivers:
                driver.cache.batch_select_indices(torch.tensor(kept, device=device))
        rows, ids = [rows[n] for n in kept], ids[kept]
        mask = torch.nn.functional.pad(mask[kept], (0, 1), value=True)


def _logits(driver: Driver, ids: Tensor, mask: Tensor) -> Tensor:
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    return driver.feed(ids, attention_mask=mask, position_ids=positions)[:, -1]
