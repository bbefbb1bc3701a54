"""The `sfi-cuda` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import torch

from sfi_cuda._tools.cli import bench, check, evaluate, generate


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sfi-cuda", description="Slow-Fast Inference")
    commands = parser.add_subparsers(dest="command", required=True)
    generate.add_parser(commands)
    check.add_parser(commands)
    evaluate.add_parser(commands)
    bench.add_parser(commands)
    args = parser.parse_args(arguments)
    try:
        status: int = args.run(args)
    except (ImportError, MemoryError, OSError, ValueError, torch.OutOfMemoryError) as error:
        print(f"sfi-cuda: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    return status
