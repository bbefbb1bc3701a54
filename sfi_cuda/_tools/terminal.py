"""Text from a document or a model must not drive the terminal."""

from __future__ import annotations

import re
import sys

# Control characters but tab and newline, and those that reorder a line.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def note(text: str = "") -> None:
    """Only results go to standard output."""
    print(printable(text), file=sys.stderr, flush=True)
