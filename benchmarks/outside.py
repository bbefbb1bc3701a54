"""Quality on data that others made: L-Eval and RULER. docs/quality.md has the commands.

It answers as `sfi-cuda compare` does, greedily, and reads each document once for all settings that
share its keys. Each answer is added to --out at once, and the same command resumes.
"""

from __future__ import annotations

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice, product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
import xxhash

from sfi_cuda import Config
from sfi_cuda._tools import loading
from sfi_cuda._tools.ask.answer import Asker
from sfi_cuda._tools.ask.comparison import contains
from sfi_cuda._tools.ask.template import Template
from sfi_cuda._tools.driver import Driver, Models
from sfi_cuda._tools.eval.intervals import paired_difference
from sfi_cuda._tools.tables import print_table

_REASONING = "gsm100"
_DENSE = "budget=null"
_LENGTHS = range(8000, 20001)  # the tokens of L-Eval's other documents
_OWN = 16  # The paper's method selects from so many of the prompt's last tokens.
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


class Question(NamedTuple):
    start: list[int]
    """The tokens that it shares with others."""
    ids: list[int]
    expected: list[str]


def questions_of(folder: Path, task: str, template: Template) -> Iterator[Question]:
    """L-Eval's task is a file of that name, and RULER's a folder."""
    paths = [*folder.rglob(f"{task}.jsonl"), *folder.rglob(f"{task}/validation.jsonl")]
    if len(paths) != 1:
        raise SystemExit(f"{folder} has {len(paths)} files of the task {task}, but must have one")
    encode = template.tokenizer.encode
    for row in map(json.loads, paths[0].read_bytes().splitlines()):
        text = row["input"]
        if "answer_prefix" in row:
            ids = template.encode([template.question(text)])
            ids += encode(row["answer_prefix"].strip(), add_special_tokens=False)
            yield Question(ids[:-_OWN], ids, row["outputs"])
        elif task == _REASONING or len(encode(text, verbose=False)) in _LENGTHS:
            for question, expected in zip(row["instructions"], row["outputs"], strict=True):
                ids = template.encode([template.question(question, text)])
                # The data has a space before each punctuation mark.
                yield Question(
                    template.shared_start(text), ids, [re.sub(r" (?=[,.;'])", "", expected)]
                )


def score(task: str, text: str, expected: list[str]) -> float:
    """The share of the expected texts that it has. A problem's answer is its last number."""
    if task == _REASONING:
        text = "".join(_NUMBER.findall(text)[-1:]).replace(",", "")
    return fmean(contains(text, x) for x in expected)


class Readings:
    """One document's caches."""

    def __init__(self, models: Models, start: list[int]) -> None:
        self._models, self._start = models, start
        self._readers: dict[Config, Driver] = {}

    def driver(self, config: Config) -> Driver:
        keys = Config(
            budget=None, prompt_budget=config.prompt_budget, cache_dtype=config.cache_dtype
        )
        if keys not in self._readers:
            self._readers[keys] = self._models.driver(keys)
            self._readers[keys].read(self._start)
        return self._models.driver(config).continuing(self._readers[keys])


def config_of(settings: str) -> Config:
    """As in `budget=256,recent=64`, `default` or `paper,budget=256`."""
    parts = settings.split(",")
    pairs = (x.split("=") for x in parts if x not in ("default", "paper"))
    given = {name: json.loads(value) for name, value in pairs}
    return replace(Config.paper(), **given) if "paper" in parts else Config(**given)


def summary(task: str, name: str, ours: list[Any], dense: list[Any]) -> list[str]:
    right, exact = ([x["score"] for x in run] for run in (ours, dense))
    change, fast = paired_difference(right, exact), sum(x["fast_steps"] > 0 for x in ours)
    if config_of(name).budget is not None and not fast:
        raise SystemExit(f"{name} took no fast step on {task}, so its result would prove nothing")
    length = sum(x["tokens"] for x in ours) / sum(x["tokens"] for x in dense)
    same = fmean(a["text"] == b["text"] for a, b in zip(ours, dense, strict=True))
    return [
        *(task, name, str(len(ours)), f"{100 * fmean(right):.1f}"),
        "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * x for x in change)),
        *(f"{same:.0%}", f"{length:.2f}x", str(sum(x["is_cut"] for x in ours)), str(fast)),
        f"{fmean(x['read'] for x in ours):.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="where the data is")
    parser.add_argument("--tasks", nargs="+", required=True)
    parser.add_argument("--settings", nargs="+", default=["default"], help=config_of.__doc__)
    parser.add_argument("--questions", type=int, help="the most of each task")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--int8", action="store_const", const="int8-dynamic", dest="quantized")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("outside.jsonl"))
    args = parser.parse_args()

    configs = {name: config_of(name) for name in (_DENSE, *args.settings)}
    dtype, device = getattr(torch, args.dtype), torch.device(args.device)
    models = loading.Source(args.model, args.model, dtype, device, quantized=args.quantized).load()
    template = Template(models.tokenizer, None, models.stock.config, {})
    args.out.touch()
    known = {x["key"]: x for x in map(json.loads, args.out.read_bytes().splitlines())}
    runs: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for task in args.tasks:
        limit = 400 if task == _REASONING else 64
        asker = Asker(template, {"max_new_tokens": limit, "do_sample": False})
        questions = islice(questions_of(args.folder, task, template), args.questions)
        for start, own in groupby(questions, lambda question: question.start):
            readings = Readings(models, start)
            for question, (name, config) in product(own, configs.items()):
                facts = (args.model, args.dtype + (args.quantized or ""), config, question.ids)
                if (key := xxhash.xxh3_128_hexdigest(repr(facts).encode())) not in known:
                    answer = asker.ask(readings.driver(config), question.ids, seed=0)
                    assert answer.stats is not None
                    known[key] = {
                        "key": key,
                        "text": answer.text,
                        "tokens": len(answer.tokens),
                        "is_cut": answer.finish_reason == "length",
                        "fast_steps": answer.stats.fast_steps,
                        "read": answer.stats.kv_read_fraction,
                    }
                    with args.out.open("a") as file:
                        print(json.dumps(known[key]), file=file)
                right = score(task, known[key]["text"], question.expected)
                runs[task, name].append(known[key] | {"score": right})
    if len(args.tasks) > 1:
        for task, name in product(args.tasks, configs):
            runs["all", name] += runs[task, name]
    table = [summary(task, name, run, runs[task, _DENSE]) for (task, name), run in runs.items()]
    header = ("Task", "Settings", "Answers", "Right %", "Against dense", "Same text", "Length")
    print_table((*header, "Cut off", "With fast steps", "Cache read"), table)


if __name__ == "__main__":
    main()
