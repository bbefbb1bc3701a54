"""`sfi-cuda compare`: on these prompts, is SFI faster, and are its answers as good?"""

from __future__ import annotations

import argparse
import json
import textwrap
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sfi_cuda._files import replacing, require_writable
from sfi_cuda._tools.ask.prompts import Prompt, parse_prompts
from sfi_cuda._tools.ask.template import Template
from sfi_cuda._tools.cli.answering import Setup
from sfi_cuda._tools.documents import read_document, read_documents
from sfi_cuda._tools.tables import print_table
from sfi_cuda._tools.terminal import one_line, printable

if TYPE_CHECKING:
    from sfi_cuda._tools.ask.comparison import Result

    Group = tuple[list[int], list[tuple[Prompt, list[int]]]]
    """The start that some prompts share, and each with its tokens."""

_HEADER = ("Mode", "Request s", "First token s", "Tokens/s", "MiB", "Cache read", "Against dense")
_LEGEND = """\
Request s:     time to the last token, for an answer as long as dense mode's
First token s: time to the first token; a document's prefill counts for its first question only
MiB:           peak memory while decoding, KV cache included, without the model's weights
Cache read:    bytes of the KV cache that were read, as a share of what dense attention reads
dense again:   dense mode with another seed, to show how much two runs differ by chance"""
_OWN = 16  # Each answer reads so many of its prompt's tokens itself, and selects from them.
_COLUMN, _LINES, _BEFORE = 46, 6, 8


def run(args: argparse.Namespace) -> int:
    setup = Setup(args)
    if setup.config.budget is None and not setup.config.changes_prompts:
        raise ValueError("--budget is none, but compare always runs dense mode: give SFI's budget")
    if args.expected and (
        len(args.expected) != len(args.questions) or not all(map(str.strip, args.expected))
    ):
        raise ValueError("give one --expected text for each question")
    if args.out:
        require_writable(args.out)
        if args.out.resolve() in (Path(x).resolve() for x in args.documents):
            raise ValueError(f"--out is {args.out}, which holds the prompts")
    groups = _groups(args, setup)
    from sfi_cuda._tools.ask.comparison import compare
    from sfi_cuda._tools.ask.verdict import mean_divergence, verdict

    (models, asker), results, stored = setup.load(), [], []
    for start, prompts in groups:
        shared = setup.shared(models, start, [ids for _, ids in prompts])
        answers = compare(models, asker, setup.config, shared, prompts, args.seed)
        for (prompt, ids), own in zip(prompts, answers, strict=True):
            print(f"\n{one_line(prompt.name)}: {len(ids)} tokens\n")
            print_table((*_HEADER, "Right"), (_row(own, mode) for mode in own.modes))
            _print_parting(own, models.tokenizer)
            results.append(own)
            stored.append({"name": prompt.name, "prompt_tokens": len(ids), "kl": own.kl})
            stored[-1] |= {"modes": {mode: own.as_json(mode) for mode in own.modes}}
    choice, reasons = verdict(results, setup.config)
    print(f"\n{_LEGEND}\n\nVerdict: {choice}.")
    for reason in reasons:
        print(printable(textwrap.fill(reason, 100, initial_indent="- ", subsequent_indent="  ")))
    if args.out:
        whole: dict[str, Any] = {"verdict": choice, "reason": " ".join(reasons), "prompts": stored}
        whole["kl"] = mean_divergence(results)
        with replacing(args.out) as draft:
            draft.write_text(json.dumps(setup.facts() | whole, indent=2), encoding="utf-8")
    return 0


def _groups(args: argparse.Namespace, setup: Setup) -> list[Group]:
    """Every prompt is checked before the first is answered."""
    if not args.questions:
        if len(args.documents) > 1:
            raise ValueError("give either one file of prompts, or documents and a question")
        (path,) = args.documents
        prompts, template = parse_prompts(read_document(path, True), path), setup.template()
        encoded = [(x, _encoded(template, x, path)) for x in prompts]
        return [(ids[:-_OWN], [(prompt, ids)]) for prompt, ids in encoded]
    text, template = read_documents(args.documents), setup.template()
    prompts = [
        Prompt(question, [template.question(question, text)], args.expected[n : n + 1])
        for n, question in enumerate(args.questions)
    ]
    encoded = [(prompt, template.encode(prompt.messages)) for prompt in prompts]
    return [(template.shared_start(text), encoded)]


def _encoded(template: Template, prompt: Prompt, path: str) -> list[int]:
    try:
        return template.encode(prompt.messages, prompt.tools)
    except ValueError as error:
        raise ValueError(f"{path}, {prompt.name}: {error}") from error


def _row(result: Result, mode: str) -> list[str]:
    own, dense = result.modes[mode], result.modes["dense"].answer
    answer, against = own.answer, f"diverges at token {result.shared_tokens(mode) + 1}"
    if answer.tokens == dense.tokens:
        against = "" if answer is dense else "the same"
    marks = [{None: "", True: "yes", False: "no"}[own.is_right]]
    marks += ["cut off"] * (answer.finish_reason == "length")
    return [
        mode if answer.dtype == dense.dtype else f"{mode}, in {answer.dtype}",
        f"{result.request_s(mode):.2f}",
        f"{answer.first_token_s:.2f}",
        f"{answer.tokens_per_s:.1f}" if answer.tokens_per_s else "",
        str(own.memory >> 20),
        f"{answer.stats.kv_read_fraction if answer.stats else 1:.0%}",
        against,
        ", ".join(filter(None, marks)),
    ]


def _print_parting(own: Result, tokenizer: Any) -> None:
    """The two texts side by side, from a little before they part."""
    dense, ours = own.modes["dense"].answer, own.modes["sfi"].answer
    if dense.tokens == ours.tokens:
        print(textwrap.fill(f"Both: {one_line(ours.text)}", 2 * _COLUMN, max_lines=_LINES))
        return
    first, columns = max(own.shared_tokens("sfi") - _BEFORE, 0), []
    for name, answer in (("Dense", dense), ("SFI", ours)):
        text = "... " * bool(first) + tokenizer.decode(
            answer.tokens[first:], skip_special_tokens=True
        )
        columns.append([f"{name}:", *textwrap.wrap(one_line(text), _COLUMN, max_lines=_LINES)])
    for left, right in zip_longest(*columns, fillvalue=""):
        print(f"{left:{_COLUMN}}    {right}".rstrip())
