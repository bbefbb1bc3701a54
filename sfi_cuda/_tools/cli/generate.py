"""`sfi-cuda generate`: answers questions about documents."""

from __future__ import annotations

import argparse
import json
from functools import partial
from typing import TYPE_CHECKING

from sfi_cuda._tools.ask.prompts import Prompt
from sfi_cuda._tools.ask.template import shared_length
from sfi_cuda._tools.cli.answering import Screen, Setup, summary
from sfi_cuda._tools.documents import read_documents
from sfi_cuda._tools.loading import name_of
from sfi_cuda._tools.terminal import note

if TYPE_CHECKING:
    from sfi_cuda._tools.ask.answer import Answer

_QUESTION_TOKENS = 32  # of a usual one


def run(args: argparse.Namespace) -> int:
    setup, document = Setup(args), read_documents(args.documents)
    template = setup.template()
    prompts = [template.encode([template.question(x, document)]) for x in args.questions]
    start, (models, asker) = template.shared_start(document), setup.load()
    start = setup.shared(models, start, prompts)
    from sfi_cuda._tools.ask.comparison import Reading, dense_reading

    def shown(heading: str, reading: Reading, prompt: Prompt, ids: list[int]) -> Answer:
        note(heading)
        answer = reading.answer(
            asker, prompt, ids, args.seed, None if args.json else Screen()
        ).answer
        print(end="" if args.json else "\n", flush=True)
        note(summary(answer))
        return answer

    sfi = Reading(models.driver(setup.config), partial(setup.read, start=start, document=document))
    if args.compare:
        dense = dense_reading(models, sfi, start)
        own = _QUESTION_TOKENS if start else len(prompts[0])
        empty = models.stock_driver(own, asker.usual_tokens, cached=len(start))
        stock = Reading(empty.continuing(dense.driver), lambda _: None)
        dtype = name_of(stock.driver.model.dtype)

    results, status = [], 0
    for question, ids in zip(args.questions, prompts, strict=True):
        prompt = Prompt(question, [], [])
        ours = shown(f"\n{question}\n\nSlow-Fast Inference:", sfi, prompt, ids)
        if (
            setup.config.budget
            and ours.stats
            and ours.stats.dense_steps
            and not ours.stats.fast_steps
        ):
            note("Every step was dense, since the context is shorter than dense_until.")
        status |= ours.is_missing
        results.append({"question": question, "prompt_tokens": len(ids)} | ours.as_json())
        if args.compare:
            exact = dense.answer(asker, prompt, ids, args.seed).answer
            heading = f"\nStock transformers, in {dtype} (its fastest dtype here)"
            heading += ", from the same prefill:" if start else ":"
            theirs = shown(heading, stock, prompt, ids)
            note(f"\n{_agreement(ours, theirs)}{_gain(args.quantized, ours, exact, theirs)}")
            results[-1] |= {"dense": exact.as_json(), "stock": theirs.as_json()}
    if args.json:
        print(json.dumps(setup.facts() | {"answers": results}, indent=2))
    return status


def _agreement(ours: Answer, stock: Answer) -> str:
    if ours.tokens == stock.tokens:
        return "The two answers are the same."
    return f"The two answers diverge after {shared_length(ours.tokens, stock.tokens)} tokens."


def _gain(quantized: str | None, *answers: Answer) -> str:
    ours, dense, stock = (answer.tokens_per_s for answer in answers)
    if not (ours and dense and stock):
        return ""
    gain = f"\nSlow-Fast Inference decoded at {ours / stock:.2f}x the stock speed"
    if not (answers[0].stats and answers[0].stats.fast_steps):
        return f"{gain}, without sparsity."
    cause = "faster kernels and int8" if quantized else "faster kernels, which are exact"
    return (
        f"{gain}:\n  {dense / stock:.2f}x from {cause}\n  {ours / dense:.2f}x from sparse decoding"
    )
