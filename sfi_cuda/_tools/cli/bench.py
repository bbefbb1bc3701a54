"""`sfi-cuda bench`: speed and memory, from one op to a whole model."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from sfi_cuda._core.boundaries import boundary_table
from sfi_cuda._core.plan import DecodeTokens
from sfi_cuda._extras import require_transformers
from sfi_cuda._native import device as _device
from sfi_cuda._selftest.workload import Heads, Workload
from sfi_cuda._tools.bench import kernels, layer
from sfi_cuda._tools.bench.report import Row, report
from sfi_cuda._tools.bench.timing import WARM_UP, Machine
from sfi_cuda._tools.cli import options
from sfi_cuda._tools.cli.document import read_document
from sfi_cuda.config import Config

_MODES = ("stock", "dense", "sfi", "paper", "static", "paged")
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CASE = {
    "shape": ("Shape", "{}"),
    "dtype": ("dtype", "{}"),
    "batch": ("Batch", "{}"),
    "context": ("Context", "{}"),
}


def add_parser(commands: Any) -> None:
    benches = commands.add_parser("bench", help="measure speed and memory").add_subparsers(
        dest="bench", required=True
    )

    def bench(name: str, run: Any, text: str, defaults: dict[str, Any]) -> Any:
        """A list as a default makes the option a sweep."""
        parser = benches.add_parser(name, help=text, description=text)
        parser.set_defaults(run=run)
        for key, default in defaults.items():
            sweep = isinstance(default, list)
            parser.add_argument(
                f"--{key.replace('_', '-')}",
                default=default,
                type=type(default[0] if sweep else default),
                nargs="+" if sweep else None,
                choices={"dtype": options.DTYPES, "modes": _MODES, "ops": kernels.OPS}.get(key),
                help=_HELP.get(key, "") + "(default: %(default)s)",
            )
        if name != "profile":
            parser.add_argument("--json", action="store_true", help="print JSON, not a table")
        return parser

    one = {"shape": "llama-3-8b", "dtype": "bfloat16", "batch": 8, "context": 16384, "keep": 0.125}
    sweep = {key: [value] for key, value in one.items()} | {"ops": list(kernels.OPS)}
    pages = {"page_size": 128}
    _add_cache(bench("kernels", _kernels, "time every op", sweep | pages | {"rounds": 11}))
    parser = bench("profile", _profile, "run one op once, for a profiler", one | pages)
    parser.add_argument("op", choices=kernels.OPS)
    _add_cache(parser)

    own = {"shape": one["shape"], "dtype": one["dtype"], "batch": 1, "context": [131072]}
    own |= {"steps": 256, "tokenizer": _TOKENIZER}
    parser = bench("layer", _layer, "time one layer's attention over a text's schedule", own)
    options.add_device(parser)
    options.add_settings(parser)
    _add_text(parser)

    sizes: dict[str, Any] = {"batch": [1, 8], "context": [8192], "modes": list(_MODES[:3])}
    parser = bench("decode", _decode, "time a model's decode steps", sizes | {"steps": 128})
    _add_model(parser)
    _add_text(parser)
    text = "fill the cache with random numbers instead of reading a prompt"
    parser.add_argument("--synthetic", action="store_true", help=text)
    text = "another engine that takes turns, such as benchmarks/vllm_engine.py; may be repeated"
    parser.add_argument("--engine", action="append", default=[], metavar="NAME=COMMAND", help=text)
    _add_model(bench("memory", _memory, "measure a model's peak memory while decoding", sizes))
    text = "time a model's linear layers on the CPU"
    _add_model(bench("linear", _linear, text, {"batch": [1, 4, 16], "rounds": 11}))


_HELP = {
    "shape": f"Q,KV,DIM or for MLA Q,1,DIM,V_DIM, or one of: {', '.join(kernels.SHAPES)} ",
    "keep": "the share of the tokens that a fast step reads ",
    "modes": "dense is budget=None, paged is that with linear=False, paper is Config.paper(), "
    "static is stock with a StaticCache ",
}


def _add_cache(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    text = "pages of [tokens, heads, dim], not [heads, tokens, dim]"
    parser.add_argument("--token-major", action="store_true", help=text)


def _add_text(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", help="a text file (default: Python's reference manual)")


def _add_model(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--tokenizer", help="default: the model's")
    parser.add_argument("--random-weights", action="store_true", help="read only config.json")
    parser.add_argument("--int8", action="store_true", help="quantize the weights with torchao")


def _kernels(args: argparse.Namespace) -> int:
    options.at_least(args, batch=1, context=1, page_size=1, rounds=1)
    shapes = {name: _heads(name) for name in args.shape}
    _check_shares(args.keep, args.context)
    machine = Machine(_device.choose(args.device))

    def rows() -> Iterator[Row]:
        for case in itertools.product(shapes, args.dtype, args.batch, args.context):
            workload = _workload(args, *case, machine.device)
            for row in kernels.measure(workload, args.ops, args.keep, machine, args.rounds):
                yield dict(zip(_CASE, case, strict=True)) | row

    pages = f"{args.page_size} tokens, {'token' if args.token_major else 'head'}-major, shuffled"
    report(rows(), _CASE | kernels.COLUMNS, {"pages": pages}, machine.device, args.json)
    return 0


def _profile(args: argparse.Namespace) -> int:
    options.at_least(args, batch=1, context=1, page_size=1)
    _check_shares([args.keep], [args.context])
    case = (args.shape, args.dtype, args.batch, args.context, _device.choose(args.device))
    kernels.profile(kernels.keeping(_workload(args, *case), args.keep), args.op)
    return 0


def _layer(args: argparse.Namespace) -> int:
    steps = args.steps + WARM_UP
    options.at_least(args, batch=1, steps=1, context=steps + 1)
    heads, modes = _heads(args.shape), _configs(args, ["sfi", "paper"])
    if options.config(args).budget is None:
        raise ValueError("budget is None, so there is no schedule to time")
    machine = Machine(_device.choose(args.device))
    tokenizer, ids = _text(args, args.tokenizer, args.batch * steps)
    fed = ids[: args.batch * steps].view(args.batch, -1).int()
    text = DecodeTokens(
        *(x.to(machine.device) for x in (fed, boundary_table(tokenizer, len(tokenizer))))
    )
    rows = (
        {"mode": mode} | layer.measure(c, heads, getattr(torch, args.dtype), n, text, machine)
        for n in args.context
        for mode, c in modes.items()
        if c is not None
    )
    facts = {"shape": args.shape, "dtype": args.dtype, "batch": args.batch, "cache": "synthetic"}
    report(rows, layer.COLUMNS, facts, machine.device, args.json)
    return 0


def _decode(args: argparse.Namespace) -> int:
    modes, source = _configs(args, args.modes), _source(args)
    from sfi_cuda._tools.bench import decode

    steps = args.steps + WARM_UP
    options.at_least(args, batch=1, steps=1, context=steps + 1)
    engines = dict(pair.partition("=")[::2] for pair in args.engine)
    if not all(map(str.strip, engines.values())) or len(engines.keys() - modes.keys()) < len(
        args.engine
    ):
        raise ValueError("each --engine must be NAME=COMMAND, with a name of its own")
    if engines and not args.synthetic:
        raise ValueError("--engine needs --synthetic: other engines get no prompt")
    needed = max(args.batch) * steps + (16 if args.synthetic else max(args.context) - steps)
    _, text = _text(args, source.tokenizer, needed)
    decoding = decode.Decoding(source, modes, engines, options.settings(args), args.synthetic)
    rows = (row for n in args.context for row in decoding.measure(text, n, args.batch, args.steps))
    facts = _model_facts(args, source) | {"cache": "synthetic" if args.synthetic else "prefilled"}
    report(rows, decode.COLUMNS, facts, source.device, args.json)
    return 0


def _memory(args: argparse.Namespace) -> int:
    for mode in {"static", "paged"}.intersection(args.modes):
        raise ValueError(f"the {mode} mode is only for `bench decode`")
    modes, source = _configs(args, args.modes), _source(args)
    from sfi_cuda._tools.bench import memory

    options.at_least(args, batch=1, context=memory.STEPS + 1)
    rows = (
        {"context": n, "batch": batch, "mode": mode, "mib": memory.measure(source, c, n, batch)}
        for n, batch, (mode, c) in itertools.product(args.context, args.batch, modes.items())
    )
    facts = _model_facts(args, source) | {"cache": "synthetic"}
    report(rows, memory.COLUMNS, facts, source.device, args.json)
    return 0


def _linear(args: argparse.Namespace) -> int:
    options.at_least(args, batch=1, rounds=1)
    source = _source(args)
    if source.device.type != "cpu":
        raise ValueError("the linear kernel is for the CPU: pass --device cpu")
    from sfi_cuda._tools.bench import linear

    model, machine = source.load(), Machine(source.device)
    rows = (linear.measure(model, source.dtype, n, machine, args.rounds) for n in args.batch)
    report(rows, linear.COLUMNS, _model_facts(args, source), source.device, args.json)
    return 0


def _heads(shape: str) -> Heads:
    sizes = shape.split(",")
    if shape in kernels.SHAPES:
        return kernels.SHAPES[shape]
    if len(sizes) not in (3, 4) or not all(size.isdecimal() and int(size) for size in sizes):
        raise ValueError(f"--shape is {shape!r}, but must be {_HELP['shape']}")
    return Heads(*map(int, sizes))


def _check_shares(shares: list[float], contexts: list[int]) -> None:
    for share, context in itertools.product(shares, contexts):
        if not 32 <= share * context <= context:
            raise ValueError(f"--keep is {share}, but must keep from 32 to all {context} tokens")


def _workload(
    args: argparse.Namespace, shape: str, dtype: str, batch: int, context: int, device: torch.device
) -> Workload:
    layout = (args.page_size, not args.token_major)
    return Workload(_heads(shape), getattr(torch, dtype), [context] * batch, device, *layout)


def _configs(args: argparse.Namespace, modes: list[str]) -> dict[str, Config | None]:
    given = options.config(args)
    paper = replace(Config.paper(), budget=given.budget)
    dense = Config(budget=None)
    configs = dict(zip(_MODES, (None, dense, given, paper, None, dense), strict=True))
    return {mode: configs[mode] for mode in modes}


def _source(args: argparse.Namespace) -> Any:
    device, dtype = options.placement(args)
    require_transformers()
    from sfi_cuda._tools.bench.models import Source

    tokenizer = args.tokenizer or args.model
    return Source(args.model, tokenizer, dtype, device, args.random_weights, args.int8)


def _model_facts(args: argparse.Namespace, source: Any) -> Row:
    facts = {"model": args.model, "weights": "random" if args.random_weights else "trained"}
    facts |= {"quantized": "int8"} if args.int8 else {}
    return facts | {"dtype": str(source.dtype).removeprefix("torch."), "settings": args.set}


def _text(args: argparse.Namespace, name: str, needed: int) -> tuple[Any, Tensor]:
    text = read_document(args.text) if args.text else "".join(topics.values())
    require_transformers()
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = torch.tensor(tokenizer.encode(text, verbose=False))
    if len(ids) < needed:
        raise ValueError(f"the text has {len(ids)} tokens, but this needs {needed}")
    return tokenizer, ids
