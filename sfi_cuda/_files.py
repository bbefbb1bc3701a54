"""Files that appear whole or not at all."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_DRAFTS = ".sfi-cuda-draft."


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
def replacing(path: Path, is_private: bool = False) -> Iterator[Path]:
    """Gives a draft to write. It lies beside the file, since only such a rename is atomic."""
    require_writable(path)
    path = path.resolve()
    for stale in path.parent.glob(f"{_DRAFTS}*"):  # Their writers were killed.
        with suppress(OSError), _locked(stale, fcntl.LOCK_NB):
            shutil.rmtree(stale)
    with ExitStack() as stack:
        while True:  # Another writer may sweep a folder away before it is locked.
            folder = Path(tempfile.mkdtemp(prefix=_DRAFTS, dir=path.parent))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            with suppress(OSError):  # Where there are no locks, nothing is swept either.
                stack.enter_context(_locked(folder))
            if folder.exists():
                break
        (draft := folder / path.name).touch()
        mode = (path if path.exists() else draft).stat().st_mode  # Some writers ignore the umask.
        yield draft
        draft.chmod(0o600 if is_private else mode)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    """The lock ends with its process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
