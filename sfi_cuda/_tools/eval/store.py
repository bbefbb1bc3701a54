"""The JSON file of a run, which holds each result from the moment it is finished."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from sfi_cuda.config import Config

_FORMAT = 1


class Store:
    def __init__(self, path: Path, run: dict[str, Any]) -> None:
        """`run` is all that the results depend on, beside their settings."""
        self.path = path
        self._data: dict[str, Any] = {"format": _FORMAT, "run": run, "rows": [], "results": []}
        if path.exists():
            self._data = self._read(run)
        self._write()

    def find(self, part: str, config: Config) -> dict[str, Any] | None:
        key = (part, _fields(config))
        return next((x for x in self._data["results"] if (x["part"], x["config"]) == key), None)

    def add(self, part: str, config: Config, result: dict[str, Any]) -> None:
        self._data["results"].append({"part": part, "config": _fields(config)} | result)
        self._write()

    def finish(self, rows: list[dict[str, Any]]) -> None:
        self._data["rows"] = rows
        self._write()

    def _read(self, run: dict[str, Any]) -> dict[str, Any]:
        try:
            data: dict[str, Any] = json.loads(self.path.read_bytes())
            version, stored, _ = data["format"], dict(data["run"]), list(data["results"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self.path} is no result of eval: choose another --out") from error
        if version != _FORMAT:
            raise ValueError(f"{self.path} has format {version}, but this release reads {_FORMAT}")
        for name, value in run.items():
            if stored.get(name) != value:
                raise ValueError(
                    f"{self.path} holds a run whose {name} is {stored.get(name)!r}, not {value!r}: "
                    "choose another --out"
                )
        return data

    def _write(self) -> None:
        draft = self.path.with_name(self.path.name + ".part")
        draft.write_text(json.dumps(self._data), encoding="utf-8")
        draft.replace(self.path)


def _fields(config: Config) -> dict[str, Any]:
    return vars(config) | {"scout": config.scouted}
