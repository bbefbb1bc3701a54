"""A benchmark's rows, as a table or as JSON, with the hardware and the commit."""

from __future__ import annotations

import importlib.metadata
import json
import platform
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from sfi_cuda._native import device as _device
from sfi_cuda._tools.tables import print_table
from sfi_cuda._tools.terminal import note

Row = dict[str, Any]
Columns = dict[str, tuple[str, str]]
"""For each key of a row, its heading and its format."""


def report(
    rows: Iterable[Row], columns: Columns, facts: Row, device: torch.device, as_json: bool
) -> None:
    facts = {"hardware": hardware(device), "torch": torch.__version__, "commit": _commit()} | facts
    rows = _noted(rows, columns)
    if as_json:
        print(json.dumps({"format": 1} | facts | {"rows": list(rows)}, indent=1))
        return
    print(*(f"{name}: {value}" for name, value in facts.items()), sep="\n", end="\n\n", flush=True)
    print_table([heading for heading, _ in columns.values()], (_cells(x, columns) for x in rows))


def _noted(rows: Iterable[Row], columns: Columns) -> Iterator[Row]:
    """A run can be long, so each row also goes to standard error as soon as it is known."""
    for row in rows:
        pairs = zip(columns.values(), _cells(row, columns), strict=True)
        note("; ".join(f"{heading}: {cell}" for (heading, _), cell in pairs if cell))
        yield row


def _cells(row: Row, columns: Columns) -> list[str]:
    return [_cell(row.get(key), style) for key, (_, style) in columns.items()]


def _cell(value: Any, style: str) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{style.format(x)} {name}" for name, x in value.items())
    return "" if value is None else style.format(value)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return _device.describe(device)
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    name = names[0] if names else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads, {_device.describe(device)}"


def _commit() -> str:
    root = Path(__file__).resolve().parents[3]
    if (root / ".git").exists() and (root / "csrc").exists() and shutil.which("git"):
        command = ["git", "-C", str(root), "describe", "--always", "--dirty"]
        if found := subprocess.run(command, capture_output=True, text=True).stdout.strip():
            return found
    for package in importlib.metadata.distributions(name="sfi_cuda"):
        source = json.loads(package.read_text("direct_url.json") or "{}")
        return str(source.get("vcs_info", {}).get("commit_id", f"unknown, of {package.version}"))
    return "unknown"
