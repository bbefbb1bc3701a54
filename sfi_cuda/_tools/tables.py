"""Tables of results, in Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tabulate import tabulate


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(tabulate(list(rows), header, "github", disable_numparse=True), end="\n\n", flush=True)
