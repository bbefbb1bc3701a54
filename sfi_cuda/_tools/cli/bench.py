"""`sfi-cuda bench`: speed and memory, from one op to a whole model."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from sfi_cuda._core.boundaries import boundary_table
from sfi_cuda._core.plan import DecodeTokens
from sfi_cuda._extras import require_transformers
from sfi_cuda._native import device as _device
from sfi_cuda._selftest.workload import Workload
from sfi_cuda._tools import loading
from sfi_cuda._tools.bench import kernels, layer
from sfi_cuda._tools.bench.names import MODES, STEPS
from sfi_cuda._tools.bench.report import Row, report
from sfi_cuda._tools.bench.timing import WARM_UP, Machine
from sfi_cuda._tools.cli import options
from sfi_cuda._tools.documents import read_document
from sfi_cuda.config import Config

_CASE = {
    "shape": ("Shape", "{}"),
    "dtype": ("dtype", "{}"),
    "batch": ("Batch", "{}"),
    "context": ("Context", "{}"),
}


def run_kernels(args: argparse.Namespace) -> int:
    options.at_least(args, batch=1, context=1, page_size=1, rounds=1)
    shapes = {name: options.heads(name) for name in args.shape}
    _check_shares(args.keep, args.context)
    if not set(args.ops) & set(STEPS):
        _refuse_settings(args, f"only to {', '.join(STEPS)}")
    config, machine = options.config(args), Machine(_device.choose(args.device))

    def rows() -> Iterator[Row]:
        for case in itertools.product(shapes, args.dtype, args.batch, args.context):
            workload = _workload(args, *case, machine.device)
            for row in kernels.measure(workload, args.ops, args.keep, config, machine, args.rounds):
                yield dict(zip(_CASE, case, strict=True)) | row

    pages = f"{args.page_size} tokens, {'token' if args.token_major else 'head'}-major, shuffled"
    facts = {"pages": pages, "settings": ["paper"] * args.paper + args.set}
    report(rows(), _CASE | kernels.COLUMNS, facts, machine.device, args.json)
    return 0


def run_profile(args: argparse.Namespace) -> int:
    options.at_least(args, batch=1, context=1, page_size=1)
    _check_shares([args.keep], [args.context])
    case = (args.shape, args.dtype, args.batch, args.context, _device.choose(args.device))
    kernels.profile(kernels.keeping(_workload(args, *case), args.keep), args.op)
    return 0


def run_layer(args: argparse.Namespace) -> int:
    steps = args.steps + WARM_UP
    options.at_least(args, batch=1, steps=1, context=steps + 1)
    heads, modes = options.heads(args.shape), _configs(args, ["sfi", "paper"])
    if _config(args).budget is None:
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


def run_decode(args: argparse.Namespace) -> int:
    modes, source = _configs(args, args.modes), _source(args)
    from sfi_cuda._tools.bench import decode

    steps = args.steps + WARM_UP
    options.at_least(args, batch=1, steps=1, context=steps + 1)
    engines = _engines(args)
    if engines and not args.synthetic:
        raise ValueError("--engine needs --synthetic: other engines get no prompt")
    needed = max(args.batch) * steps + (16 if args.synthetic else max(args.context) - steps)
    _, text = _text(args, source.tokenizer, needed)
    loading.require_vocabulary(loading.model_config(args.model), text.tolist())
    decoding = decode.Decoding(source, modes, engines, _settings(args), args.synthetic)
    rows = (row for n in args.context for row in decoding.measure(text, n, args.batch, args.steps))
    facts = _model_facts(args, source) | {"cache": "synthetic" if args.synthetic else "prefilled"}
    report(rows, decode.COLUMNS, facts, source.device, args.json)
    return 0


def run_request(args: argparse.Namespace) -> int:
    _refuse_decode_modes(args)
    options.at_least(args, prompt=1, batch=1, new_tokens=2, rounds=1)
    if not (args.modes or args.engine):
        raise ValueError("without --modes there must be an --engine")
    modes, engines, source = _configs(args, args.modes), _engines(args), _source(args)
    from sfi_cuda._tools.bench import request

    config, needed = loading.model_config(args.model), max(args.prompt) + request.FOLLOW_UP_TOKENS
    if (longest := needed + args.new_tokens) > loading.context_of(config):
        raise ValueError(
            f"--prompt, --new-tokens and a follow-up of {request.FOLLOW_UP_TOKENS} come to "
            f"{longest} tokens, but the model's context is {loading.context_of(config)}"
        )
    _, text = _text(args, source.tokenizer, needed * max(args.batch))
    loading.require_vocabulary(config, text.tolist())
    requests = request.Requests(source, modes, engines)
    rows = (
        row
        for n, batch in itertools.product(args.prompt, args.batch)
        for row in requests.measure(text, n, batch, args.new_tokens, args.rounds)
    )
    facts = _model_facts(args, source) | {"new_tokens": args.new_tokens, "rounds": args.rounds}
    report(rows, request.COLUMNS, facts, source.device, args.json)
    return 0


def run_memory(args: argparse.Namespace) -> int:
    _refuse_decode_modes(args)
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


def run_linear(args: argparse.Namespace) -> int:
    options.at_least(args, batch=1, rounds=1)
    _refuse_settings(args, "to no linear layer")
    source = _source(args)
    if source.device.type != "cpu":
        raise ValueError("the linear kernel is for the CPU: pass --device cpu")
    from sfi_cuda._tools.bench import linear

    model, machine = source.load().stock, Machine(source.device)
    rows = (linear.measure(model, source.dtype, n, machine, args.rounds) for n in args.batch)
    report(rows, linear.COLUMNS, _model_facts(args, source), source.device, args.json)
    return 0


def _refuse_settings(args: argparse.Namespace, use: str) -> None:
    for name in ("set", "paper", "budget"):
        if getattr(args, name, None):
            raise ValueError(f"--{name} would be ignored: it applies {use}")


def _refuse_decode_modes(args: argparse.Namespace) -> None:
    for mode in {"static", "paged"}.intersection(args.modes):
        raise ValueError(f"the {mode} mode is only for `bench decode`")


def _engines(args: argparse.Namespace) -> dict[str, str]:
    engines = dict(pair.partition("=")[::2] for pair in args.engine)
    is_unique = len(engines.keys() - args.modes) == len(args.engine)
    if not (is_unique and all(map(str.strip, engines.values()))):
        raise ValueError("each --engine must be NAME=COMMAND, with a name of its own")
    return engines


def _check_shares(shares: list[float], contexts: list[int]) -> None:
    for share, context in itertools.product(shares, contexts):
        if not 32 <= share * context <= context:
            raise ValueError(f"--keep is {share}, but must keep from 32 to all {context} tokens")


def _workload(
    args: argparse.Namespace, shape: str, dtype: str, batch: int, context: int, device: torch.device
) -> Workload:
    layout = (args.page_size, not args.token_major)
    return Workload(options.heads(shape), getattr(torch, dtype), [context] * batch, device, *layout)


def _config(args: argparse.Namespace) -> Config:
    return options.config(args, **{} if args.budget is None else {"budget": args.budget})


def _configs(args: argparse.Namespace, modes: list[str]) -> dict[str, Config | None]:
    given = _config(args)
    if not ({"sfi", "paper"} & set(modes) or (args.bench == "decode" and args.engine)):
        _refuse_settings(args, "only to the modes sfi and paper")
    paper = Config.paper(**_settings(args))
    dense = Config(budget=None)
    configs = dict(zip(MODES, (None, dense, given, paper, None, dense), strict=True))
    return {mode: configs[mode] for mode in modes}


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    """Those that the options name."""
    paper = {n: x for n, x in vars(Config.paper()).items() if x != getattr(Config, n)}
    budget = {} if args.budget is None else {"budget": _config(args).budget}
    return (paper if args.paper else {}) | options.settings(args) | budget


def _source(args: argparse.Namespace) -> loading.Source:
    device = _device.choose(args.device)
    require_transformers()
    dtype = options.dtype(args, loading.model_config(args.model), device)
    tokenizer = args.tokenizer or args.model
    return loading.Source(args.model, tokenizer, dtype, device, args.random_weights, args.quantized)


def _model_facts(args: argparse.Namespace, source: loading.Source) -> Row:
    facts = {"model": args.model, "weights": "random" if args.random_weights else "trained"}
    facts |= options.quantization(args)
    settings = (
        ["paper"] * args.paper
        + args.set
        + [f"budget={_config(args).budget}"] * (args.budget is not None)
    )
    return facts | {"dtype": loading.name_of(source.dtype), "settings": settings}


def _text(args: argparse.Namespace, name: str, needed: int) -> tuple[Any, Tensor]:
    text = read_document(args.text) if args.text else "".join(topics.values())
    tokenizer = loading.tokenizer(name)
    return tokenizer, loading.encode_at_least(tokenizer, text, needed)
