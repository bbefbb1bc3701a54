"""The `sfi-cuda` command."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module

from sfi_cuda._tools.cli.parser import parse
from sfi_cuda._tools.terminal import one_line

# torch raises a plain RuntimeError for most allocations that fail.
_NO_MEMORY = re.compile("out of memory|can't allocate|size calculation overflowed", re.IGNORECASE)


def main(arguments: Sequence[str] | None = None) -> int:
    args = parse(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    module, function = args.run.split(":")
    try:
        from sfi_cuda.integrations.transformers.shortcuts import own_program

        with own_program():
            status: int = getattr(import_module(f"{__name__}.{module}"), function)(args)
    except BrokenPipeError:  # The reader has left, so Python must not flush to it either.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ImportError, MemoryError, OSError, ValueError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
            raise
        print(f"sfi-cuda: error: {one_line(str(error) or 'out of memory')}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    return status
