"""Reads documents as their authors saw them."""

from __future__ import annotations

import codecs
import io
import re
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from sfi_cuda._extras import require
from sfi_cuda._tools.terminal import note

_EMPTY = b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_OLD_OFFICE = b"\xd0\xcf\x11\xe0", b"{\\rtf"


def read_documents(paths: Sequence[str]) -> str:
    """Several stand each under its name."""
    if len(paths) == 1:
        return read_document(paths[0])
    note(f"The documents are: {', '.join(paths)}")
    return "\n\n".join(f"File: {path}\n\n{read_document(path)}" for path in paths)


def read_document(path: str, keeps_lines: bool = False) -> str:
    """`-` is standard input. Encoding, line ends and Unicode form do not change the result.

    Blank lines at its ends are dropped, unless it `keeps_lines`.
    """
    data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    if data.startswith(_OLD_OFFICE):
        raise ValueError(f"{path} is RTF, or an old or encrypted Office file: save it as .docx")
    if data.lstrip().startswith(b"%PDF-"):
        text = _pdf(path, data)
    elif data.startswith(b"PK\3\4"):
        text = _docx(path, data)
    else:
        text = _plain(path, data) if data not in _EMPTY else ""
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    text = unicodedata.normalize("NFC", text)
    return text if keeps_lines else text.strip("\n")


def _plain(path: str, data: bytes) -> str:
    # Left to themselves, detectors misread some valid UTF-8, so that goes first.
    found = require("bs4", "transformers").UnicodeDammit(data, user_encodings=["utf-8"])
    text: str = found.unicode_markup
    if "\0" in text or found.contains_replacement_characters:
        raise ValueError(f"{path} is not a text file, or is UTF-16 without a byte order mark")
    if not found.original_encoding.startswith("utf"):
        lenient = data.decode(errors="replace")
        if len(re.findall("[^\0-\x7f\ufffd]", lenient)) > lenient.count("\ufffd"):
            line = lenient.partition("\ufffd")[0].count("\n") + 1
            raise ValueError(f"{path} is UTF-8 with an invalid byte in line {line}")
        note(f"{path} is not UTF-8, and is read as {found.original_encoding}.")
    return text


def _pdf(path: str, data: bytes) -> str:
    pypdf = require("pypdf", "documents", f"the PDF {path}")
    try:
        pages = [
            x.extract_text().replace("\0", "") for x in pypdf.PdfReader(io.BytesIO(data)).pages
        ]
    except Exception as error:  # Each way to be damaged has an error of its own.
        raise ValueError(f"{path} is a PDF that is damaged or encrypted: {error}") from error
    blank = [str(number) for number, text in enumerate(pages, 1) if not text.strip()]
    if len(blank) == len(pages):
        raise ValueError(f"{path} is a PDF without text, such as a scan: run OCR on it first")
    if blank:
        note(f"These pages of {path} are blank or are scans, and give no text: {', '.join(blank)}.")
    return "\n\n".join(pages)


def _docx(path: str, data: bytes) -> str:
    library = require("docx2python", "documents", f"the .docx file {path}")
    try:
        with library.docx2python(io.BytesIO(data), duplicate_merged_cells=False) as document:
            return str(document.text)
    except Exception as error:
        raise ValueError(f"{path} is a zip archive, but no readable .docx file: {error}") from error
