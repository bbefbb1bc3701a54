"""What outside.py and throughput.py both take: a model, and settings to compare with dense mode."""

from __future__ import annotations

import argparse
import json

import torch

from sfi_cuda import Config
from sfi_cuda._tools import loading
from sfi_cuda._tools.cli.parser import DTYPES
from sfi_cuda._tools.driver import Models

DENSE = "budget=null"


def config_of(settings: str) -> Config:
    """As in `budget=256,recent=64`, `default` or `paper,budget=256`."""
    parts = settings.split(",")
    pairs = [x.partition("=")[::2] for x in parts if x not in ("default", "paper")]
    if bare := [name for name, value in pairs if not value]:
        raise ValueError(f"{bare[0]} has no value")
    given = {name: json.loads(value) for name, value in pairs}
    return Config.paper(**given) if "paper" in parts else Config(**given)


def _checked(settings: str) -> str:
    try:
        config_of(settings)
    except (TypeError, ValueError) as error:
        hint = "Write settings as in budget=256,recent=64"
        raise argparse.ArgumentTypeError(f"{settings!r}: {error}. {hint}") from None
    return settings


def parser_for(description: str | None, settings: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("model")
    add("--settings", type=_checked, nargs="+", default=settings, help=config_of.__doc__)
    add("--dtype", choices=DTYPES, default="bfloat16")
    add("--int8", action="store_const", const="int8-dynamic", dest="quantized")
    add("--device", default="cpu")
    return parser


def load(args: argparse.Namespace) -> Models:
    dtype, device = getattr(torch, args.dtype), torch.device(args.device)
    return loading.Source(args.model, args.model, dtype, device, quantized=args.quantized).load()
