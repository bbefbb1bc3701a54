"""What the plugin needs from the private parts of one vLLM version."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor


class Scheduled(NamedTuple):
    """A step, in the order of its rows."""

    names: list[str]
    prefill_ends: list[int]
    ids: Tensor
    graph_rows: int | None = None
    """If a full graph will run it."""


class Listener(Protocol):
    def scheduled(self, step: Scheduled) -> None: ...
    def fits_graph(self, rows: int, lengths: list[int]) -> bool: ...


class Hooks(NamedTuple):
    attach: Callable[[Any, Listener], None]
    """Takes a worker."""
    resumed: Callable[[Any], Iterable[str]]
    """A step's preempted requests that come back, and are not among its new ones."""
    needs: dict[str, str]
    """Each class or module, with the attributes that the plugin uses. A method that it calls or
    overrides with arguments lists the first ones in brackets."""
    is_current: bool
    """Whether it has full graphs, hybrid models, MLA and pipelines."""


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """On this object alone. `around` gets the stock method first."""
    setattr(owner, name, partial(around, getattr(owner, name)))
