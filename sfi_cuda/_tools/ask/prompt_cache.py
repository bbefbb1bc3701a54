"""`--prompt-cache`: a saved cache that follows its document."""

from __future__ import annotations

import hashlib
import json
from collections import deque
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

import sfi_cuda
from sfi_cuda._tools.ask.template import shared_length
from sfi_cuda._tools.driver import Driver
from sfi_cuda._tools.terminal import note
from sfi_cuda.integrations.transformers.reuse import file

_RUN, _SHARE = 8, 0.8  # tokens, and the share of such runs that two versions have in common


def saved_dtype(path: Path) -> object:
    """The name of the model's dtype. None for a file that `load_cache` would refuse."""
    with suppress(OSError, SafetensorError, ValueError, KeyError, TypeError):
        return _peek(path)[0]["model"]["dtype"]
    return None


def saved_date(path: Path) -> datetime | None:
    """The one that the chat template has shown. Any other would change the prompt's start."""
    with suppress(OSError, SafetensorError, ValueError, KeyError, TypeError):
        return datetime.fromisoformat(_peek(path)[0]["date"])
    return None


def read_through(
    path: Path, driver: Driver, ids: list[int], document: list[int], date: datetime | None
) -> None:
    """Makes the driver and the file hold `ids`, which have the `document` among them.

    After Ctrl-C, the file holds the chunks that were read.
    """
    reusable = 0
    if path.exists():
        try:
            driver.cache = sfi_cuda.load_cache(driver.model, path)
            header, held = _peek(path)
            if header["format"] == 1:  # It has only a digest of its tokens.
                is_same = header.get("prompt") == hashlib.sha256(repr(ids).encode()).hexdigest()
                if not is_same:
                    raise ValueError(f"{path} is of another document, system prompt or date")
                held = ids
            if not (held and _is_version_of(document, held, ids)):
                raise ValueError(f"{path} was saved for another document")
        except ValueError as error:
            raise ValueError(
                f"{error}. Name another --prompt-cache, or delete this one."
            ) from error
        note(f"Loaded {len(held)} tokens from {path}")
        if held == ids:
            return
        reusable = shared_length(held, ids)

    def save(source: Driver) -> None:
        file.save(source.model, source.cache, path, date.isoformat() if date else None)
        note(f"Saved {source.cache.get_seq_length()} tokens to {path}")

    latest: deque[Driver] = deque(maxlen=1)  # A copy, since Ctrl-C in a pass can spoil a cache.
    driver.after_chunk = lambda: latest.append(driver.fork())
    try:
        driver.read(ids)
    except KeyboardInterrupt:
        for partial in (x for x in latest if x.cache.get_seq_length() > reusable):
            save(partial)
        raise
    finally:
        driver.after_chunk = None
    latest.clear()
    save(driver)


def _peek(path: Path) -> tuple[dict[str, Any], list[int]]:
    """The header, and the tokens if there is one row and all are known."""
    with safe_open(path, "pt") as opened:
        header = json.loads((opened.metadata() or {})["sfi_cuda"])
        rows = opened.get_tensor("ids").tolist() if "ids" in header["tensors"] else []
    return header, rows[0] if len(rows) == 1 and min(rows[0]) >= 0 else []


def _is_version_of(document: list[int], held: list[int], prompt: list[int]) -> bool:
    """Whether most runs of the shorter text are in the other. The template's do not count."""
    own = _runs(document)
    other = _runs(held) - (_runs(prompt) - own)
    return held == prompt[: len(held)] or len(own & other) > _SHARE * min(len(own), len(other))


def _runs(ids: list[int]) -> set[tuple[int, ...]]:
    return {tuple(ids[i : i + _RUN]) for i in range(len(ids) - _RUN + 1)}
