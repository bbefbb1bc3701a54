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
from sfi_cuda._tools.cli.document import read_document
from sfi_cuda._tools.tables import print_table
from sfi_cuda._tools.terminal import one_line

if TYPE_CHECKING:
    from sfi_cuda._tools.ask.comparison import Outcome, Outcomes

    Group = tuple[list[int], list[tuple[Prompt, list[int]]]]
    """The start that some prompts share, and each with its tokens."""

_HEADER = ("Mode", "Tokens/s", "First token s", "MiB", "Cache read", "Against dense", "Right")
_OWN = 16  # Each answer reads so many of its prompt's tokens itself, and selects from them.
_COLUMN, _LINES, _BEFORE = 46, 6, 8


def run(args: argparse.Namespace) -> int:
    setup = Setup(args)
    is_fp8 = setup.config.cache_dtype == "fp8"
    if setup.config.budget is None and not is_fp8:
        raise ValueError("--budget is none, but compare always runs dense mode: give SFI's budget")
    if args.expected and (
        len(args.expected) != len(args.questions) or not all(map(str.strip, args.expected))
    ):
        raise ValueError("--expected needs a text, once for each question")
    if args.out:
        require_writable(args.out)
        if args.out.resolve() == Path(args.prompts).resolve():
            raise ValueError(f"--out is {args.out}, which holds the prompts")
    groups = _groups(args, setup)
    from sfi_cuda._tools.ask.comparison import compare
    from sfi_cuda._tools.ask.verdict import divergence, verdict

    speaker, results, stored = setup.speaker(), [], []
    for start, prompts in groups:
        answers = compare(speaker, setup.config, start, prompts, args.seed)
        for (prompt, ids), own in zip(prompts, answers, strict=True):
            print(f"\n{one_line(prompt.name)}: {len(ids)} tokens\n")
            print_table(_HEADER, (_row(mode, x, own["dense"]) for mode, x in own.items()))
            _print_parting(own, speaker.tokenizer)
            results.append(own)
            stored.append({"name": prompt.name, "prompt_tokens": len(ids)})
            stored[-1] |= {"modes": {mode: x.as_json() for mode, x in own.items()}}
    choice, reason = verdict(results, is_fp8)
    print(f"\nVerdict: {choice}.\n{textwrap.fill(reason, 100)}")
    if args.out:
        whole = {
            "verdict": choice,
            "reason": reason,
            "kl": divergence(results, is_fp8),
            "prompts": stored,
        }
        with replacing(args.out) as draft:
            draft.write_text(json.dumps(setup.facts() | whole, indent=2), encoding="utf-8")
    return 0


def _groups(args: argparse.Namespace, setup: Setup) -> list[Group]:
    """Every prompt is checked before the first is answered."""
    text = read_document(args.prompts, keeps_lines=not args.questions)
    if not args.questions:
        prompts, template = parse_prompts(text, args.prompts), setup.template()
        encoded = [(x, _encoded(template, x, args.prompts)) for x in prompts]
        return [(ids[:-_OWN], [(prompt, ids)]) for prompt, ids in encoded]
    template = setup.template()
    prompts = [
        Prompt(question, [template.question(question, text)], args.expected[n : n + 1])
        for n, question in enumerate(args.questions)
    ]
    encoded = [(prompt, template.encode(prompt.messages)) for prompt in prompts]
    return [(template.shared_start([], text), encoded)]


def _encoded(template: Template, prompt: Prompt, path: str) -> list[int]:
    try:
        return template.encode(prompt.messages)
    except ValueError as error:
        raise ValueError(f"{path}, {prompt.name}: {error}") from error


def _row(mode: str, own: Outcome, dense: Outcome) -> list[str]:
    answer, is_same = own.answer, own.answer.tokens == dense.answer.tokens
    return [
        mode if answer.dtype == dense.answer.dtype else f"{mode}, in {answer.dtype}",
        f"{answer.tokens_per_s:.1f}" if answer.tokens_per_s else "",
        "" if mode == "dense again" else f"{answer.first_token_s:.2f}",
        str(own.memory >> 20),
        f"{answer.stats.kv_read_fraction if answer.stats else 1:.0%}",
        ""
        if own is dense
        else "the same"
        if is_same
        else f"parts at token {own.shared_tokens + 1}",
        {None: "", True: "yes", False: "no"}[own.is_right],
    ]


def _print_parting(own: Outcomes, tokenizer: Any) -> None:
    """The two texts side by side, from a little before they part."""
    dense, ours = own["dense"].answer, own["sfi"].answer
    if dense.tokens == ours.tokens:
        print(textwrap.fill(f"Both: {one_line(ours.text)}", 2 * _COLUMN, max_lines=_LINES))
        return
    first, columns = max(own["sfi"].shared_tokens - _BEFORE, 0), []
    for name, answer in (("Dense", dense), ("SFI", ours)):
        text = "... " * bool(first) + tokenizer.decode(
            answer.tokens[first:], skip_special_tokens=True
        )
        columns.append([f"{name}:", *textwrap.wrap(one_line(text), _COLUMN, max_lines=_LINES)])
    for left, right in zip_longest(*columns, fillvalue=""):
        print(f"{left:{_COLUMN}}    {right}".rstrip())
