"""Reads a text file as its author saw it."""

from __future__ import annotations

import codecs
import sys
import unicodedata
from pathlib import Path

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_document(path: str, keeps_lines: bool = False) -> str:
    """`-` is standard input. Encoding, line ends and Unicode form do not change the result.

    Blank lines at its ends are dropped, unless it `keeps_lines`.
    """
    data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 or UTF-16 text (byte {error.start} is invalid in {encoding}): "
            "save it as UTF-8, or as UTF-16 with a byte order mark"
        ) from error
    if "\0" in text:
        raise ValueError(f"{path} is not a text file: it holds NUL characters. UTF-16 needs a BOM.")
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    text = unicodedata.normalize("NFC", text)
    return text if keeps_lines else text.strip("\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, only text that is mostly ASCII shows that it is UTF-16, and which way round.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) // 4 > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
