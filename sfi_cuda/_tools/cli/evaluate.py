"""`sfi-cuda eval`: what settings cost in quality, on a model and a text."""

from __future__ import annotations

import argparse
import hashlib
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from sfi_cuda._core.free_memory import require_room
from sfi_cuda._files import require_writable
from sfi_cuda._native import device as _device
from sfi_cuda._tools import loading
from sfi_cuda._tools.cli import options
from sfi_cuda._tools.cli.parser import DTYPES, EVAL_LENGTH
from sfi_cuda._tools.documents import read_document
from sfi_cuda._tools.eval.fingerprint import fingerprint
from sfi_cuda._tools.eval.hard import make_hard_documents
from sfi_cuda._tools.eval.store import Store, stored_run
from sfi_cuda._tools.eval.tasks import MAX_QUESTIONS, make_documents

_TOKENIZING = 150  # bytes of memory for each character, roughly


def run(args: argparse.Namespace) -> int:
    configs = [options.config(args, budget=budget) for budget in dict.fromkeys(args.budget)]
    # A budget is tried on every row that it does not cover, even where that gains no speed.
    configs = [replace(x, dense_until=x.dense_until or 0) for x in configs]
    options.at_least(args, length=1, documents=1, questions=1, reasoning_tokens=0, seed=0)
    if args.questions > MAX_QUESTIONS:
        raise ValueError(f"--questions is {args.questions}, but a document holds {MAX_QUESTIONS}")
    if args.out and args.out.suffix != ".json":
        raise ValueError(f"--out is {args.out}, but must end in .json")
    if args.out:
        require_writable(args.out)
    device = _device.choose(args.device)
    text = read_document(args.text)
    try:
        require_room(_TOKENIZING * len(text), torch.device("cpu"))
    except MemoryError as error:
        raise ValueError(f"{args.text} is too long to tokenize in the free memory") from error
    model_config, tokenizer = loading.model_config(args.model), loading.tokenizer(args.model)
    from sfi_cuda._tools.eval import report, suite
    from sfi_cuda._tools.eval.runner import Runner

    context = loading.context_of(model_config)
    length, prompt = (
        args.length or min(EVAL_LENGTH, context),
        len(suite.reasoning_prompt(tokenizer)),
    )
    if length > context:
        raise ValueError(f"--length is {length}, but the model's context is {context}")
    if args.reasoning_tokens and prompt + args.reasoning_tokens > context:
        raise ValueError(
            f"--reasoning-tokens is {args.reasoning_tokens} after a prompt of {prompt}, "
            f"but the model's context is {context}"
        )
    sizes = (length, args.documents, args.questions, args.seed)
    documents = make_documents(text, tokenizer, *sizes)
    hard = [] if "hard" in args.skip else make_hard_documents(text, tokenizer, *sizes)
    if not hard and "hard" not in args.skip:
        print(f"The hard tasks do not fit in {length} tokens, and are left out.", file=sys.stderr)

    facts = {n: getattr(args, n) for n in ("model", "documents", "questions", "reasoning_tokens")}
    facts |= {"seed": args.seed, "length": length, "text_sha256": _digest(text)}
    facts |= options.quantization(args)
    dtype = options.dtype(args, model_config, device)
    # A run of this command in another dtype is resumed in that one.
    names = dict.fromkeys([loading.name_of(dtype), *(() if args.dtype else DTYPES)])
    runs = [facts | {"dtype": name, "device": device.type} for name in names]
    facts = next((x for x in runs if stored_run(_path(args, x)) == x), runs[0])
    store, dtype = Store(_path(args, facts), facts), getattr(torch, facts["dtype"])
    print(f"Results go to {store.path}. The same command resumes from there.", file=sys.stderr)

    models = loading.Source(args.model, args.model, dtype, device, quantized=args.quantized).load()
    if outdated := store.measure_on(fingerprint(models.stock, tokenizer)):
        print(
            f"{outdated} stored results came from other weights or an older rule, "
            "and are marked outdated.",
            file=sys.stderr,
        )
    settings = suite.settings_for(configs, args.skip)
    runner = Runner(models)
    suite.examine(runner, tokenizer, documents, settings, store)
    suite.examine(runner, tokenizer, hard, settings, store)
    suite.reason(runner, tokenizer, args.reasoning_tokens, args.seed, settings, store)
    summary = report.Report(store, settings, args.documents, bool(hard))
    rows, verdict = summary.rows(), summary.verdict(length)
    store.finish(rows, verdict)
    numbers = " and ".join(filter(None, (facts["dtype"], args.quantized)))
    title = f"{args.model} in {numbers}, {length} tokens, on {_device.describe(device)}"
    print(title, end="\n\n")
    report.print_rows(rows, summary.failed)
    print(verdict)
    if find_spec("matplotlib") is None:
        print(f"Wrote {store.path}. For a plot too, install the [eval] extra.", file=sys.stderr)
        return 0
    from sfi_cuda._tools.eval.plot import plot

    plot(rows, title, store.path.with_suffix(".png"))
    print(f"Wrote {store.path} and {store.path.with_suffix('.png')}", file=sys.stderr)
    return 0


def _path(args: argparse.Namespace, facts: dict[str, Any]) -> Path:
    return Path(args.out or f"sfi-eval-{_digest(repr(facts))[:8]}.json")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
