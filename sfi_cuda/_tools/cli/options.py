"""The options that several commands share."""

from __future__ import annotations

import argparse
import ast
from dataclasses import fields
from typing import Any

import torch

from sfi_cuda._core.defaults import resolve
from sfi_cuda._native import device as _device
from sfi_cuda.config import Config

DTYPES = ("float32", "bfloat16", "float16")


def add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("--dtype", choices=DTYPES, help="default: float32 on the CPU, bfloat16 on CUDA")
    add_device(parser)
    add_settings(parser)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")


def add_settings(parser: argparse.ArgumentParser) -> None:
    text = "any other field of Config, such as scout=0; may be repeated"
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=text)


def placement(args: argparse.Namespace) -> tuple[torch.device, torch.dtype]:
    device = _device.choose(args.device)
    return device, getattr(torch, args.dtype or ("float32" if device.type == "cpu" else "bfloat16"))


def settings(args: argparse.Namespace, *own: str) -> dict[str, Any]:
    """What `--set` gives. `own` is the fields that the command has options for."""
    names, given = [f.name for f in fields(Config) if f.name not in own], {}
    for pair in args.set:
        name, _, value = pair.partition("=")
        if name not in names:
            raise ValueError(f"--set names {name!r}, but takes only: {', '.join(names)}")
        try:
            is_word = name == "cache_dtype" and value.isalnum() and value != "None"
            given[name] = value if is_word else ast.literal_eval(value)
        except (SyntaxError, ValueError) as error:
            raise ValueError(
                f"--set {name} is {value!r}, which is no number, True or False"
            ) from error
    return given


def config(args: argparse.Namespace, **own: Any) -> Config:
    """Of `own`, those that are None were not given."""
    given = {name: value for name, value in own.items() if value is not None}
    try:
        return resolve(settings(args, *own) | given)
    except TypeError as error:
        raise ValueError(error) from error


def at_least(args: argparse.Namespace, **lowest: int) -> None:
    for name, low in lowest.items():
        given = getattr(args, name)
        for value in given if isinstance(given, list) else [given]:
            if value is not None and value < low:
                option = "--" + name.replace("_", "-")
                raise ValueError(f"{option} is {value}, but must be at least {low}")
