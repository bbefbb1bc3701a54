"""Files that appear whole or not at all."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def require_writable(path: Path) -> None:
    """For a command to call before its work."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder")
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is no regular file, so it cannot be replaced")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"{path} cannot be written: its folder is read-only")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write. It lies beside the file, since only such a rename is atomic."""
    require_writable(path)
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".sfi-cuda.", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode  # Some writers ignore the umask.
        yield draft
        draft.chmod(mode)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
