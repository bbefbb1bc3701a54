"""Reads documents as their authors saw them."""

from __future__ import annotations

import codecs
import io
import os
import re
import sys
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sfi_cuda._extras import require
from sfi_cuda._tools.terminal import note

_EMPTY = b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
# Those in which editors save text. Short text would fit many others too.
_OLDER = [f"cp{n}" for n in (1252, 1250, 1251, 1253, 1254, 1255, 1256, 1257, 874, 932, 949)]
_OLDER += ["gb18030", "big5", "euc_jp", "koi8_r", "mac_roman"]
_WORD = {"w": "http://schemas.openxmlformats.org/wordprocessingml/2006/main"}
# What tracked changes have removed, and hidden text.
_DOCX_UNSEEN = "//w:del | //w:moveFrom | //w:r[w:rPr/w:vanish[not(@w:val='0' or @w:val='false')]]"
_DOCX_MARKS = {
    r"----(footnote|endnote)(\d+)----": r"[\1 \2]",
    r"(?m)^(footnote|endnote)(\d+)\)\t": r"[\1 \2] ",
    r"----Image alt text---->([^<]*)<": r"[image: \1]",
    r'<a href="[^"]*">(.*?)</a>': r"\1",
}
_DOCX_IMAGE = re.compile(r"----(?:\S*media/|https?:|file:)\S+?----")
_OLD_OFFICE = b"\xd0\xcf\x11\xe0", b"{\\rtf"


def read_documents(paths: Sequence[str]) -> str:
    """Several have their names. The first one's comes after it, so that it starts as if alone."""
    if len(paths) == 1:
        return read_document(paths[0])
    note(f"The documents are: {', '.join(paths)}")
    parts = []
    for path, name in zip(paths, _names(paths), strict=True):
        parts += [f"[Start of the file {name}]", read_document(path), f"[End of the file {name}]"]
    return "\n\n".join(parts[1:])


def _names(paths: Sequence[str]) -> list[str]:
    """The shortest that tell the files apart. They do not depend on how a path is spelt."""
    whole = [Path(os.path.abspath(x)) for x in paths]
    folders = (os.path.commonpath([x.parent for x in whole if x.name == y.name]) for y in whole)
    return [str(x.relative_to(folder)) for x, folder in zip(whole, folders, strict=True)]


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
    encoding, lenient = "utf_8", data.decode(errors="replace")
    if lenient.encode() != data:  # Detectors misread some valid UTF-8, so that goes first.
        is_wide = data.count(0) > len(data) / 4 or data.startswith(_EMPTY[2:])
        if not is_wide and len(re.findall("[^\0-\x7f\ufffd]", lenient)) > lenient.count("\ufffd"):
            line = lenient.partition("\ufffd")[0].count("\n") + 1
            raise ValueError(f"{path} is UTF-8 with an invalid byte in line {line}")
        detect = require("charset_normalizer", "transformers").from_bytes
        wide = detect(data, cp_isolation=_WIDE).best() if is_wide else None
        encoding = wide.encoding if wide else _older_encoding(detect, data)
    with suppress(UnicodeError):
        if "\0" not in (text := data.decode(encoding)):
            if encoding in _OLDER:
                note(f"{path} is not UTF-8, and is read as {encoding}, which is a guess.")
                note("If its accents or its script come out wrong, save it as UTF-8.")
            return text
    raise ValueError(f"{path} is not a text file, or is UTF-16 without a byte order mark")


def _older_encoding(detect: Any, data: bytes) -> str:
    """A few accents fit many encodings, so the commonest wins unless another is clearly better."""
    # The detector only samples a file, so it gets the lines that tell it something.
    sample = b"\n".join(line for line in data.splitlines() if not line.isascii())
    found = detect(sample, cp_isolation=_OLDER, threshold=1)
    if (best := found.best()) is None:
        return _OLDER[0]
    chaos = best.chaos + 1.2 / len(re.findall(rb"[\x80-\xff]", sample))
    near = (x for x in found if x.chaos < chaos and x.coherence > best.coherence - 0.05)
    return _OLDER[0] if any(_OLDER[0] in x.could_be_from_charset for x in near) else best.encoding


def _pdf(path: str, data: bytes) -> str:
    pypdf = require("pypdf", "documents", f"the PDF {path}")
    try:
        reader = pypdf.PdfReader(io.BytesIO(data))
        pages = [
            "\n".join([x.extract_text(), *_typed_on(x)]).replace("\0", "") for x in reader.pages
        ]
        has_xfa = (
            "/XFA"
            in reader.root_object.get("/AcroForm", pypdf.generic.DictionaryObject()).get_object()
        )
        images = sum(len(x.images) for x in reader.pages)
    except Exception as error:  # Each way to be damaged has an error of its own.
        raise ValueError(f"{path} is a PDF that is damaged or encrypted: {error}") from error
    blank = [str(number) for number, text in enumerate(pages, 1) if not text.strip()]
    if len(blank) == len(pages):
        raise ValueError(f"{path} is a PDF without text, such as a scan: run OCR on it first")
    if blank:
        note(f"These pages of {path} are blank or are scans, and give no text: {', '.join(blank)}.")
    if has_xfa:
        note(f"{path} has an XFA form, whose fields may not all be read.")
    _note_images(path, images)
    return "\n\n".join(pages)


def _typed_on(page: Any) -> list[str]:
    """A form's filled fields, and text boxes. Neither is part of the page's own text."""
    lines = []
    annotations = (x.get_object() for x in page.annotations or ())
    for own in (x for x in annotations if hasattr(x, "get_inherited")):  # Some are null.
        if own.get("/Subtype") == "/FreeText" and "/Contents" in own:
            lines.append(str(own["/Contents"]))
        elif own.get("/Subtype") == "/Widget" and own.get("/AS") != "/Off":
            name, value = (
                own.get_inherited("/TU") or own.get_inherited("/T"),
                own.get_inherited("/V"),
            )
            values = value if isinstance(value, list) else [value]
            if text := ", ".join(x.removeprefix("/") for x in values if isinstance(x, str)):
                lines.append(f"[field {name}: {text}]")
    return lines


def _note_images(path: str, count: int) -> None:
    if count:
        note(f"Any text in the images of {path} is not read. It has {count}.")


def _docx(path: str, data: bytes) -> str:
    library = require("docx2python", "documents", f"the .docx file {path}")
    try:
        with library.docx2python(io.BytesIO(data), duplicate_merged_cells=False) as document:
            for part in document.docx_reader.content_files():
                for gone in part.root_element.xpath(_DOCX_UNSEEN, namespaces=_WORD):
                    gone.clear()
            text = str(document.text)
    except Exception as error:
        raise ValueError(f"{path} is a zip archive, but no readable .docx file: {error}") from error
    for mark, replacement in _DOCX_MARKS.items():
        text = re.sub(mark, replacement, text)
    text, images = _DOCX_IMAGE.subn("", text)
    _note_images(path, images)
    return text
