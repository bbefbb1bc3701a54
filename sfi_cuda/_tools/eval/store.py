"""The JSON file of a run, which holds each result from the moment it is finished."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from sfi_cuda._files import replacing
from sfi_cuda.config import Config

_FORMAT = 1
_RULE = 2  # Raise it when the same settings or tasks would give other results.


def stored_run(path: Path) -> object:
    """None unless the file holds a run."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(path.read_bytes())["run"]
    return None


class Store:
    def __init__(self, path: Path, run: dict[str, Any]) -> None:
        """`run` is all that the results depend on, beside their settings."""
        self.path = path
        self._data: dict[str, Any] = {"format": _FORMAT, "run": run, "rows": [], "results": []}
        self._stamp: dict[str, Any] = {}
        if path.exists():
            self._data = self._read(run)
        else:
            self._write()

    def measure_on(self, model: str) -> int:
        """Marks all results as outdated but those of this fingerprint and rule, and counts them."""
        self._stamp = {"model": model, "rule": _RULE}
        outdated = [x for x in self._current() if not self._stamp.items() <= x.items()]
        for x in outdated:
            x["outdated"] = True
        if outdated:
            self._data |= {"rows": [], "verdict": None}
        self._write()
        return len(outdated)

    def find(self, part: str, config: Config) -> dict[str, Any] | None:
        key = (part, _fields(config))
        return next((x for x in self._current() if (x["part"], x["config"]) == key), None)

    def add(self, part: str, config: Config, result: dict[str, Any]) -> None:
        entry = {"part": part, "config": _fields(config)} | self._stamp
        self._data["results"].append(entry | result)
        self._write()

    def finish(self, rows: list[dict[str, Any]], verdict: str) -> None:
        self._data |= {"rows": rows, "verdict": verdict}
        self._write()

    def _current(self) -> list[dict[str, Any]]:
        return [x for x in self._data["results"] if not x.get("outdated")]

    def _read(self, run: dict[str, Any]) -> dict[str, Any]:
        try:
            data: dict[str, Any] = json.loads(self.path.read_bytes())
            version, stored = data["format"], dict(data["run"])
            if version == _FORMAT:
                _ = [(x["part"], x["config"]["scout"]) for x in data["results"]]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{self.path} was not written by eval: choose another --out"
            ) from error
        if version != _FORMAT:
            raise ValueError(f"{self.path} has format {version}, but this release reads {_FORMAT}")
        for name, value in ({"quantized": None} | run).items():
            if stored.get(name) != value:
                raise ValueError(
                    f"{self.path} holds a run whose {name} is {stored.get(name)!r}, not {value!r}: "
                    "choose another --out"
                )
        return data

    def _write(self) -> None:
        with replacing(self.path) as draft:
            draft.write_text(json.dumps(self._data), encoding="utf-8")


def _fields(config: Config) -> dict[str, Any]:
    """Those that have an effect."""
    idle: tuple[str, ...] = () if config.scouted else ("fine_sketch", "estimate_unread")
    optional = ("cache_dtype", "dense_until", "prompt_budget")
    idle += tuple(name for name in optional if not getattr(config, name))
    own = {k: x for k, x in vars(config).items() if k not in idle} | {"scout": config.scouted}
    if config.prefill_queries is None:
        own["prefill_queries"] = 0 if config.scouted else 16
    return own
