"""Which page holds which tokens. Tables are [batch, columns] on the host, with -1 for no page.

No count of references is kept. A page is free if no table names it, and shared if two entries do.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sfi_cuda._core.layout import PAGE_SIZE

Ints = NDArray[np.int64]


class Assignment(NamedTuple):
    table: Ints
    sources: Ints
    """The pages to copy before `table` holds, and the pages to copy them to."""
    targets: Ints


def named_pages(*tables: Ints) -> Ints:
    """In ascending order, each once."""
    pages = np.unique(np.concatenate([table.ravel() for table in tables]))
    return pages[pages >= 0]


def first_occurrences(values: Ints) -> NDArray[np.bool_]:
    is_first = np.zeros(values.shape, dtype=np.bool_)
    is_first.flat[np.unique(values, return_index=True)[1]] = True
    return is_first


def assign(
    old: Ints,
    others: list[Ints],
    counts: Ints,
    columns: int,
    lengths: Ints | None = None,
    shares: bool = True,
) -> Assignment:
    """Gives each row `counts` pages, and keeps off those of the `others`.

    With the rows' `lengths`, each page that a row will write becomes its own. Unless it `shares`,
    they all do. The old table stays valid, since none of its pages is dealt out again.
    """
    column, batch = np.arange(columns), len(old)
    table = np.full((batch, columns), -1)
    table[:, : old.shape[1]] = old[:, :columns]
    wanted = column < counts[:, None]
    table[~wanted] = -1

    copied, fresh = np.zeros_like(wanted), wanted & (table < 0)
    if lengths is not None:
        written = (table >= 0) & (column >= shares * lengths[:, None] // PAGE_SIZE)
        own, only_read = table[written], named_pages(table[~written], *others)
        fresh[written] = ~first_occurrences(own) | np.isin(own, only_read)
        copied = fresh & written & (column * PAGE_SIZE < lengths[:, None])

    sources, used, needed = table[copied], named_pages(old, *others), int(fresh.sum())
    table[fresh] = np.setdiff1d(np.arange(len(used) + needed), used)[:needed]
    return Assignment(table, sources, table[copied])


def compacted(table: Ints) -> tuple[Ints, Ints]:
    """The table with its pages numbered from 0, and their former numbers."""
    pages = named_pages(table)
    return np.where(table < 0, -1, np.searchsorted(pages, table)), pages


def moved_slots(slots: Ints, rows: Ints) -> Assignment:
    """Rows keep their slots as they move. A repeated row takes one that has come free."""
    new = slots[rows]
    repeated = ~first_occurrences(new)
    sources = new[repeated]
    new[repeated] = np.setdiff1d(slots, new)
    return Assignment(new, sources, new[repeated])
