"""`sfi-cuda generate`: answers questions about documents."""

from __future__ import annotations

import argparse
import json
import statistics
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from sfi_cuda._tools.ask.prompts import Prompt
from sfi_cuda._tools.ask.template import shared_length
from sfi_cuda._tools.bench.timing import WARM_UP
from sfi_cuda._tools.cli.answering import Screen, Setup, summary
from sfi_cuda._tools.documents import read_documents
from sfi_cuda._tools.loading import name_of
from sfi_cuda._tools.terminal import note

if TYPE_CHECKING:
    from sfi_cuda._tools.ask.answer import Answer
    from sfi_cuda._tools.ask.comparison import Reading

_QUESTION_TOKENS = 32  # of a usual one
_TIMED_STEPS = 72  # two runs of fast steps, each with its slow one
_ROUNDS = 3  # so that the median leaves out a round that other work has stalled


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
            note(f"\n{_agreement(ours, exact, theirs)}")
            results[-1] |= {"dense": exact.as_json(), "stock": theirs.as_json()}
    whole: dict[str, Any] = {"answers": results}
    if args.compare:
        readings = {"sfi": sfi, "dense": dense, "stock": stock}
        whole["rounds"] = _time(args.quantized, readings, start, template.context)
    if args.json:
        print(json.dumps(setup.facts() | whole, indent=2))
    return status


def _agreement(ours: Answer, dense: Answer, stock: Answer) -> str:
    if ours.tokens == stock.tokens:
        return "The two answers are the same."
    shared = shared_length(ours.tokens, stock.tokens)
    text = f"The two answers diverge after {shared} tokens."
    if ours.tokens[: shared + 1] == dense.tokens[: shared + 1]:
        return f"{text} Dense mode chooses as SFI does there, so the cause is rounding."
    return text


def _time(
    quantized: str | None, readings: dict[str, Reading], start: list[int], context: int
) -> list[dict[str, float]]:
    """Reports the gain, and returns each round's tokens per second by mode.

    Answers are too short to time, and a machine's load drifts. So the modes take turns.
    """
    from sfi_cuda._tools.bench.decode import compare_drivers

    count = WARM_UP + _TIMED_STEPS
    if not count <= len(start) <= context - count:
        note(f"Speeds are compared only after a shared prefill of {count} tokens, with room left.")
        return []
    note(f"\nTiming {_ROUNDS} rounds of decode steps after the document, with the modes in turns.")
    rounds, tokens = [], torch.tensor([start[-count:]])
    for _ in range(_ROUNDS):
        rows = compare_drivers({name: x.driver.fork() for name, x in readings.items()}, tokens)
        rounds.append({name: row["tokens_s"] for name, row in rows.items()})
    gain = f"Slow-Fast Inference decoded at {_ratio(rounds, 'sfi', 'stock')} the stock speed"
    if "fast_ms" in rows["sfi"]:
        cause = "faster kernels and int8" if quantized else "faster kernels, which are exact"
        note(f"{gain}:\n  {_ratio(rounds, 'dense', 'stock')} from {cause}")
        note(f"  {_ratio(rounds, 'sfi', 'dense')} from sparse decoding")
    else:
        note(f"{gain}, without sparsity.")
    return rounds


def _ratio(rounds: list[dict[str, float]], mode: str, baseline: str) -> str:
    """The median, and the range. All rounds do the same work, so that is the machine's noise."""
    ratios = [x[mode] / x[baseline] for x in rounds]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
