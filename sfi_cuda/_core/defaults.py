"""The length up to which a row stays dense, which is longer if the user has chosen no budget."""

from __future__ import annotations

from typing import Any

from sfi_cuda.config import Config

# Below this, the default budget leaves out too few tokens to pay for the scan and the gathers.
DENSE_TOKENS = 6144


class _NoBudgetGiven(Config):
    """It equals no `Config`, so a cache that changes between the two selects anew."""

    def __repr__(self) -> str:
        return f"{Config(**vars(self))}, dense up to {dense_limit(self)} tokens"


def resolve(settings: dict[str, Any], config: Config | None = None) -> Config:
    """`settings` replace the fields of `config`, or the defaults."""
    is_given = "budget" in settings or (config is not None and is_budget_given(config))
    return (Config if is_given else _NoBudgetGiven)(**(vars(config or Config()) | settings))


def is_budget_given(config: Config) -> bool:
    return not isinstance(config, _NoBudgetGiven)


def dense_limit(config: Config) -> int | None:
    """The longest sequence that needs no selection."""
    if config.budget is None:
        return None
    covered = config.sink + config.budget + config.recent
    return max(covered, DENSE_TOKENS) if isinstance(config, _NoBudgetGiven) else covered


def needs_selection(config: Config, width: int) -> bool:
    limit = dense_limit(config)
    return limit is not None and width > limit
