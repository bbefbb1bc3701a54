"""The options that several commands share."""

from __future__ import annotations

import argparse
import ast
import json
from contextlib import suppress
from dataclasses import fields
from typing import Any

import torch

from sfi_cuda import ops
from sfi_cuda._selftest.workload import Heads
from sfi_cuda._tools.bench.names import SHAPE_HELP, SHAPES
from sfi_cuda._tools.cli.parser import DTYPES
from sfi_cuda.config import Config, with_settings

_MOST = 2**31 - 1


def dtype(
    args: argparse.Namespace, model_config: Any, device: torch.device, resumed: object = None
) -> torch.dtype:
    """`resumed` is the dtype's name in a file that the command goes on with."""
    own = model_config.dtype if model_config.dtype in (torch.bfloat16, torch.float16) else None
    if name := args.dtype or (resumed in DTYPES and resumed):
        own = getattr(torch, str(name))
    # The CUDA kernels have no tensor cores for fp32.
    return own or (torch.float32 if device.type == "cpu" else torch.bfloat16)


def quantization(args: argparse.Namespace) -> dict[str, str]:
    """What a JSON document says of it."""
    return {"quantized": args.quantized} if args.quantized else {}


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
                f"--set {name} is {value!r}, but must be a number, True, False or None"
            ) from error
    return given


def config(args: argparse.Namespace, **own: Any) -> Config:
    """Of `own`, those that are None were not given, and "none" stands for None."""
    given: dict[str, Any] = {
        name: None if x == "none" else x for name, x in own.items() if x is not None
    }
    try:
        return with_settings(
            Config.paper() if args.paper else Config(), settings(args, *own) | given
        )
    except TypeError as error:
        raise ValueError(error) from error


def heads(shape: str) -> Heads:
    sizes = shape.split(",")
    if shape in SHAPES:
        return Heads(*SHAPES[shape])
    if len(sizes) not in (3, 4) or not all(size.isdecimal() and int(size) for size in sizes):
        raise ValueError(f"--shape is {shape!r}, but must be {SHAPE_HELP}")
    given = Heads(*map(int, sizes))
    if given.q % given.kv or (given.v_dim and given.kv > 1):
        raise ValueError(f"--shape is {shape}, but Q must be a multiple of KV, which is 1 for MLA")
    try:
        sizes_of = {"kv_heads": given.kv, "head_dim": given.dim, "v_dim": given.v_dim}
        ops.Layer.empty(Config(), pages=0, slots=0, dtype=torch.float32, **sizes_of)  # type: ignore[arg-type]
    except ValueError as error:
        raise ValueError(f"--shape is {shape}: {error}") from error
    return given


def template_variables(args: argparse.Namespace) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(variables := json.loads(args.chat_template_kwargs), dict):
            return variables
    raise ValueError(
        f"--chat-template-kwargs is {args.chat_template_kwargs!r}, but must be a JSON object, "
        'such as {"enable_thinking": false}'
    )


def at_least(args: argparse.Namespace, **lowest: int) -> None:
    for name, low in lowest.items():
        given = getattr(args, name)
        for value in given if isinstance(given, list) else [given]:
            option = "--" + name.replace("_", "-")
            if value is not None and value < low:
                raise ValueError(f"{option} is {value}, but must be at least {low}")
            if value is not None and value > _MOST and name != "seed":
                raise ValueError(f"{option} is {value}, but must be at most {_MOST}")
