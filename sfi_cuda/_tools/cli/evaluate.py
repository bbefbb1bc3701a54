"""`sfi-cuda eval`: what settings cost in quality, on a model and a text."""

from __future__ import annotations

import argparse
import hashlib
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import sfi_cuda
from sfi_cuda._extras import require_transformers
from sfi_cuda._native import device as _device
from sfi_cuda._tools.cli import options
from sfi_cuda._tools.cli.document import read_document
from sfi_cuda._tools.eval.fingerprint import fingerprint, last_change
from sfi_cuda._tools.eval.hard import make_hard_documents
from sfi_cuda._tools.eval.store import Store
from sfi_cuda._tools.eval.tasks import MAX_QUESTIONS, make_documents

_LENGTH = 8192


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("eval", help="measure what settings cost in answer quality")
    parser.set_defaults(run=run)
    options.add_model(parser)
    add = parser.add_argument
    add("text", help="a text file in UTF-8 or UTF-16, or - for standard input")
    add("--budget", type=int, nargs="+", default=[2048, 512], help="default: 2048 512")
    add("--length", type=int, help=f"tokens of a document (default: {_LENGTH}, or the context)")
    add("--documents", type=int, default=1, help="default: %(default)s")
    add("--questions", type=int, default=MAX_QUESTIONS, help="for each (default: %(default)s)")
    add("--reasoning-tokens", type=int, default=2000, help="0 skips that task (default: 2000)")
    add(
        "--skip",
        nargs="+",
        default=[],
        choices=("paper", "window", "hard"),
        help="leave out these settings or tasks",
    )
    add("--seed", type=int, default=0, help="default: %(default)s")
    add(
        "--out", type=Path, help="the JSON file, which a later run resumes; the plot goes beside it"
    )


def run(args: argparse.Namespace) -> int:
    configs = [options.config(args, budget=budget) for budget in dict.fromkeys(args.budget)]
    options.at_least(args, length=1, documents=1, questions=1, reasoning_tokens=0, seed=0)
    if args.questions > MAX_QUESTIONS:
        raise ValueError(f"--questions is {args.questions}, but a document holds {MAX_QUESTIONS}")
    if args.out and args.out.suffix != ".json":
        raise ValueError(f"--out is {args.out}, but must end in .json")
    device, dtype = options.placement(args)
    text = read_document(args.text)
    require_transformers()
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging

    from sfi_cuda._tools.eval import report, suite
    from sfi_cuda._tools.eval.runner import Runner

    logging.disable_progress_bar()
    model_config = AutoConfig.from_pretrained(args.model).get_text_config()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    context = getattr(model_config, "max_position_embeddings", None) or 2**28
    length, prompt = args.length or min(_LENGTH, context), len(suite.reasoning_prompt(tokenizer))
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
    facts |= {"dtype": str(dtype).removeprefix("torch."), "device": device.type}
    store = Store(args.out or Path(f"sfi-eval-{_digest(repr(facts))[:8]}.json"), facts)
    print(f"Results go to {store.path}. The same command resumes from there.", file=sys.stderr)

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    if outdated := store.measure_on(fingerprint(model, tokenizer), last_change(args.model)):
        print(
            f"{outdated} stored results came from other weights or an older rule, "
            "and are marked outdated.",
            file=sys.stderr,
        )
    settings = suite.settings_for(configs, args.skip)
    with sfi_cuda.patch(model, tokenizer):
        runner = Runner(model, tokenizer)
        suite.examine(runner, tokenizer, documents, settings, store)
        suite.examine(runner, tokenizer, hard, settings, store)
        suite.reason(runner, tokenizer, args.reasoning_tokens, args.seed, settings, store)
    summary = report.Report(store, settings, args.documents, bool(hard))
    rows, verdict = summary.rows(), summary.verdict(length)
    store.finish(rows, verdict)
    title = f"{args.model} in {facts['dtype']}, {length} tokens, on {_device.describe(device)}"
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


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
