"""Every command's arguments. Nothing here imports torch, so help is quick.

Each command's `run` is the module and the function that carry it out.
"""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NoReturn

from sfi_cuda._tools.bench.names import MODES, OPS, SHAPE_HELP, STEPS
from sfi_cuda._tools.eval.tasks import MAX_QUESTIONS
from sfi_cuda._tools.terminal import one_line
from sfi_cuda.config import Config

EVAL_LENGTH = 8192
REASONING_TOKENS = 8192
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DOCUMENT = "a text, PDF or .docx file"
_LIKE_A_FILE = re.compile(r"\S+\.(txt|md|pdf|docx|rst|csv|html?|json|log)", re.IGNORECASE)
_PREFIX_TOKENS = 32768
DTYPES = ("float32", "bfloat16", "float16")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {one_line(message)} (see --help)\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sfi-cuda", description="Slow-Fast Inference")
    parser.add_argument("--version", action="version", version=f"sfi-cuda {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for add in (
        _add_generate,
        _add_chat,
        _add_compare,
        _add_serve,
        _add_check,
        _add_eval,
        _add_bench,
    ):
        add(commands)
    return parser


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Questions may stand between options. One that names a file is a further document."""
    parser = make_parser()
    args, rest = parser.parse_known_args(arguments)
    if rest and (not hasattr(args, "document") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if hasattr(args, "document"):
        words = [*args.questions, *rest]
        args.documents = [args.document, *filter(os.path.lexists, words)]
        args.questions = [word for word in words if word not in args.documents[1:]]
        for word in filter(_LIKE_A_FILE.fullmatch, args.questions):
            parser.error(f"there is no file {word}")
        if args.command == "generate" and not args.questions:
            parser.error("there is no question: each argument names a file")
    return args


def _version() -> str:
    try:
        return version("sfi_cuda")
    except PackageNotFoundError:
        return "(not installed)"


def _add_generate(commands: Any) -> None:
    parser = commands.add_parser("generate", help="answer questions about a document")
    parser.set_defaults(run="generate:run")
    _add_answering(parser)
    add = parser.add_argument
    add("document", help=f"{_DOCUMENT}, or - for standard input")
    text = "further documents, and the questions; the documents are read once for all of them"
    add("questions", nargs="+", metavar="document|question", help=text)
    add("--compare", action="store_true", help="also answer in dense mode and with the stock model")
    add("--json", action="store_true", help="print one JSON document in place of the answers")
    _add_prompt_cache(parser)


def _add_chat(commands: Any) -> None:
    parser = commands.add_parser("chat", help="hold a conversation over a document")
    parser.set_defaults(run="chat:run")
    _add_answering(parser, 512)
    parser.add_argument("documents", nargs="+", metavar="document", help=_DOCUMENT)
    _add_prompt_cache(parser)


def _add_compare(commands: Any) -> None:
    text = "say whether SFI is faster on your prompts, and its answers as good"
    parser = commands.add_parser("compare", help=text, description=text)
    parser.set_defaults(run="compare:run")
    _add_answering(parser)
    add = parser.add_argument
    text = f"prompts or chat requests, as JSON Lines or a JSON array; with questions, {_DOCUMENT}"
    add("document", metavar="prompts", help=text)
    add("questions", nargs="*", default=[], metavar="question")
    text = "what the answer must contain; once for each question"
    add("--expected", action="append", default=[], metavar="TEXT", help=text)
    add("--out", type=Path, metavar="FILE", help="also write the results as JSON")


def _add_serve(commands: Any) -> None:
    text = "serve a model over the OpenAI API, one request at a time"
    parser = commands.add_parser("serve", help=text, description=text)
    parser.set_defaults(run="serve:run")
    _add_chat_model(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s, which only this machine reaches")
    add("--port", type=int, default=8000, help="default: %(default)s")
    text = "tokens of earlier requests to keep for reuse, or 0 for none (default: %(default)s)"
    add("--prefix-cache", type=int, default=_PREFIX_TOKENS, metavar="N", help=text)


def _add_check(commands: Any) -> None:
    text = "test every kernel, and find the context length from which sparse decoding is faster"
    parser = commands.add_parser("check", help=text, description=text)
    parser.set_defaults(run="check:run")
    _add_device(parser)
    text = f"the attention heads for that length: {SHAPE_HELP}(default: %(default)s)"
    parser.add_argument("--shape", default="llama-3-8b", help=text)
    text = "the batch size for that length (default: %(default)s)"
    parser.add_argument("--batch", type=int, default=1, help=text)


def _add_chat_model(parser: argparse.ArgumentParser) -> None:
    _add_model(parser)
    _add_budget(parser)
    add = parser.add_argument
    for name, meaning in {"recent": "last", "sink": "first"}.items():
        text = f"{meaning} tokens that a fast step reads (default: {getattr(Config, name)})"
        add(f"--{name}", type=int, metavar="N", help=text)
    text = """variables for the chat template, such as '{"enable_thinking": false}'"""
    add("--chat-template-kwargs", default="{}", metavar="JSON", help=text)


def _add_answering(parser: argparse.ArgumentParser, tokens: int = 128) -> None:
    _add_chat_model(parser)
    add = parser.add_argument
    parser.set_defaults(usual_tokens=tokens)
    text = f"reasoning included (default: {tokens}, after up to {REASONING_TOKENS} of reasoning)"
    add("--max-new-tokens", type=int, metavar="N", help=text)
    add("--system", metavar="TEXT", help="a system prompt")
    add("--temperature", type=float, default=0, metavar="T", help="default: 0, which is greedy")
    add("--top-p", type=float, metavar="P", help="with a temperature (default: the model's)")
    add("--top-k", type=int, metavar="K", help="with a temperature (default: the model's)")
    add("--repetition-penalty", type=float, metavar="R", help="1 is none (default: the model's)")
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")


def _add_prompt_cache(parser: argparse.ArgumentParser) -> None:
    text = "the document's cache: it is made if it is missing, and follows the document's edits"
    parser.add_argument("--prompt-cache", type=Path, metavar="FILE", help=text)


def _add_budget(parser: argparse.ArgumentParser) -> None:
    def budget(text: str) -> int | str:
        return "none" if text.lower() == "none" else int(text)

    text = (
        f"chosen tokens that a fast step reads, or none for dense mode (default: {Config.budget})"
    )
    parser.add_argument("--budget", type=budget, metavar="N", help=text)


def _add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add(
        "--dtype",
        choices=DTYPES,
        help="default: the model's own; on CUDA, bfloat16 in place of float32",
    )
    text = "8-bit weights and activations on the CPU: faster, in a little over half the memory"
    add("--int8", action="store_const", const="int8-dynamic", dest="quantized", help=text)
    _add_device(parser)
    _add_settings(parser)


def _add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    text = "any other field of Config, such as scout=0; may be repeated"
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=text)
    text = "start from the published method, Config.paper(), in place of the defaults"
    parser.add_argument("--paper", action="store_true", help=text)


def _add_eval(commands: Any) -> None:
    parser = commands.add_parser("eval", help="measure what settings cost in answer quality")
    parser.set_defaults(run="evaluate:run")
    _add_model(parser)
    add = parser.add_argument
    add("text", help=f"{_DOCUMENT}, or - for standard input")
    add("--budget", type=int, nargs="+", default=[2048, 512], help="default: 2048 512")
    add("--length", type=int, help=f"tokens of a document (default: {EVAL_LENGTH}, or the context)")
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


def _add_bench(commands: Any) -> None:
    benches = commands.add_parser("bench", help="measure speed and memory").add_subparsers(
        dest="bench", required=True
    )

    def bench(name: str, text: str, defaults: dict[str, Any]) -> Any:
        """A list as a default makes the option a sweep."""
        parser = benches.add_parser(name, help=text, description=text)
        parser.set_defaults(run=f"bench:run_{name}")
        for key, default in defaults.items():
            sweep = isinstance(default, list)
            parser.add_argument(
                f"--{key.replace('_', '-')}",
                default=default,
                type=type(default[0] if sweep else default),
                nargs=("*" if (name, key) == ("request", "modes") else "+") if sweep else None,
                choices={"dtype": DTYPES, "modes": MODES, "ops": OPS + STEPS}.get(key),
                help=_HELP.get(key, "") + "(default: %(default)s)",
            )
        if name != "profile":
            parser.add_argument("--json", action="store_true", help="print JSON, not a table")
        return parser

    one = {"shape": "llama-3-8b", "dtype": "bfloat16", "batch": 8, "context": 16384, "keep": 0.125}
    sweep = {key: [value] for key, value in one.items()} | {"ops": list(OPS)}
    pages = {"page_size": 128}
    parser = bench("kernels", "time every op", sweep | pages | {"rounds": 11})
    _add_cache(parser)
    _add_settings(parser)
    parser = bench("profile", "run one op once, for a profiler", one | pages)
    parser.add_argument("op", choices=OPS + STEPS)
    _add_cache(parser)

    own = {"shape": one["shape"], "dtype": one["dtype"], "batch": 1, "context": [131072]}
    own |= {"steps": 256, "tokenizer": _TOKENIZER}
    parser = bench("layer", "time one layer's attention over a text's schedule", own)
    _add_device(parser)
    _add_settings(parser)
    _add_budget(parser)
    _add_text(parser)

    own = {"prompt": [1024], "batch": [1], "new_tokens": 256, "modes": list(MODES[:3]), "rounds": 3}
    parser = bench("request", "time whole requests, to the first token and to the last", own)
    _add_bench_model(parser)
    _add_text(parser)
    _add_engine(parser)

    sizes: dict[str, Any] = {"batch": [1, 8], "context": [8192], "modes": list(MODES[:3])}
    parser = bench("decode", "time a model's decode steps", sizes | {"steps": 128})
    _add_bench_model(parser)
    _add_text(parser)
    text = "fill the cache with random numbers instead of reading a prompt"
    parser.add_argument("--synthetic", action="store_true", help=text)
    _add_engine(parser)
    _add_bench_model(bench("memory", "measure a model's peak memory while decoding", sizes))
    text = "time a model's linear layers on the CPU"
    _add_bench_model(bench("linear", text, {"batch": [1, 4, 16], "rounds": 11}))


_HELP = {
    "shape": SHAPE_HELP,
    "ops": f"{', '.join(STEPS)} are a whole layer's steps, with the settings of --set ",
    "prompt": "its tokens ",
    "keep": "the share of the tokens that a fast step reads ",
    "modes": "dense is budget=None, paged is that with linear=False, paper is Config.paper(), "
    "static is stock with a StaticCache ",
}


def _add_cache(parser: argparse.ArgumentParser) -> None:
    _add_device(parser)
    text = "pages of [tokens, heads, dim], not [heads, tokens, dim]"
    parser.add_argument("--token-major", action="store_true", help=text)


def _add_engine(parser: argparse.ArgumentParser) -> None:
    text = "another engine that takes turns, such as those in benchmarks/; may be repeated"
    parser.add_argument("--engine", action="append", default=[], metavar="NAME=COMMAND", help=text)


def _add_text(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", help="a text file (default: Python's reference manual)")


def _add_bench_model(parser: argparse.ArgumentParser) -> None:
    _add_model(parser)
    _add_budget(parser)
    parser.add_argument("--tokenizer", help="default: the model's")
    parser.add_argument("--random-weights", action="store_true", help="read only config.json")
    text = "8-bit weights, with exact activations"
    parser.add_argument(
        "--int8-weights", action="store_const", const="int8", dest="quantized", help=text
    )
