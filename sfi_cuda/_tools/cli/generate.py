"""`sfi-cuda generate`: answers questions about a document."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

from sfi_cuda._tools.ask.template import shared_length
from sfi_cuda._tools.cli.answering import Setup, show, summary
from sfi_cuda._tools.cli.document import read_document
from sfi_cuda._tools.terminal import note
from sfi_cuda.config import Config

if TYPE_CHECKING:
    from sfi_cuda._tools.ask.reader import Answer


def run(args: argparse.Namespace) -> int:
    setup, document = Setup(args), read_document(args.document)
    template = setup.template()
    prompts = [template.encode([template.question(x, document)]) for x in args.questions]
    start = template.shared_start([], document)
    from sfi_cuda._tools.ask.reader import Reader

    sfi = Reader(setup.speaker(), setup.config)
    sfi.read(start, args.prompt_cache)
    if args.compare:
        dense = sfi.with_config(Config(budget=None))
        dense.read(start)
        stock = dense.as_stock()

    results, stream = [], None if args.json else show
    for question, ids in zip(args.questions, prompts, strict=True):
        note(f"\n{question}\n\nSlow-Fast Inference:")
        ours = sfi.answer(ids, args.seed, stream)
        note(f"{summary(ours)}; the first token took {ours.first_token_s:.2f} s")
        limit = setup.config.dense_limit
        if limit and ours.stats and ours.stats.dense_steps and not ours.stats.fast_steps:
            note(f"Up to {limit} tokens all steps are dense: --budget changes that.")
        results.append({"question": question, "prompt_tokens": len(ids)} | ours.as_json())
        if args.compare:
            exact = dense.answer(ids, args.seed)
            note(f"\nStock transformers, dense, in {stock.dtype}, its fastest dtype here:")
            theirs = stock.answer(ids, args.seed, stream)
            note(f"{summary(theirs)}\n\n{_agreement(ours, theirs)}{_gain(ours, exact, theirs)}")
            results[-1] |= {"dense": exact.as_json(), "stock": theirs.as_json()}
    if args.json:
        print(json.dumps(setup.facts() | {"answers": results}, indent=2))
    return 0


def _agreement(ours: Answer, stock: Answer) -> str:
    if ours.tokens == stock.tokens:
        return "The two answers are the same."
    return f"The two answers part after {shared_length(ours.tokens, stock.tokens)} tokens."


def _gain(*answers: Answer) -> str:
    ours, dense, stock = (answer.tokens_per_s for answer in answers)
    if not (ours and dense and stock):
        return ""
    gain = f"\nSlow-Fast Inference decoded at {ours / stock:.2f}x the stock speed"
    if not (answers[0].stats and answers[0].stats.fast_steps):
        return f"{gain}, from its cache and kernels alone."
    return (
        f"{gain}:\n  {dense / stock:.2f}x from its cache and kernels, which lose nothing"
        f"\n  {ours / dense:.2f}x from reading less of the cache"
    )
