"""Quality on data that others made: L-Eval, RULER and MATH-500. Commands: docs/{quality,paper}.md.

It decodes greedily, in batches, and reads each document once for all settings that share its keys.
Each answer is added to --out at once, and the same command resumes, on any machine.
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from itertools import groupby, islice, product
from pathlib import Path
from statistics import fmean
from typing import Any

import xxhash
from options import DENSE, config_of, load, parser_for
from outside_batches import Readings, can_batch, decode
from outside_report import KL_BIN, print_kl, print_scores
from outside_tasks import Question, questions_of, score, stored_text, token_limit

from sfi_cuda._tools.ask.answer import parts_of
from sfi_cuda._tools.ask.template import Template
from sfi_cuda._tools.bench.report import hardware
from sfi_cuda._tools.driver import Models

_DAY = datetime(2026, 1, 1)  # Some chat templates tell the model the date.

Numbered = tuple[int, Question]


class Run:
    """One task's results. Those that --out lacks are added to it."""

    def __init__(
        self, args: argparse.Namespace, task: str, models: Models, template: Template
    ) -> None:
        self._args, self._task, self._models, self._template = args, task, models, template
        self._limit = args.max_new_tokens or token_limit(task)
        self._known = {x["key"]: x for x in map(json.loads, args.out.read_bytes().splitlines())}
        self.questions = list(
            enumerate(islice(questions_of(args.folder, task, template), args.questions))
        )

    def find(self, kind: str, settings: str, question: Question) -> dict[str, Any] | None:
        return self._known.get(self._key(kind, settings, question))

    def complete(self) -> None:
        """Each batch is answered under all settings before the next, so that results are paired."""
        args = self._args
        size = args.batch if can_batch(self._models.stock.config) else 1
        for start, own in groupby(self.questions, lambda x: x[1].start):
            readings = Readings(self._models, start)
            for has_kl, alike in groupby(own, lambda x: x[0] < args.kl):
                for batch, name in product(_batches(alike, size), (DENSE, *args.settings)):
                    followers = args.settings if has_kl and name == DENSE else []
                    wanted = [("answer", name), *(("kl", x) for x in followers)]
                    if left := [x for x in batch if not all(self.find(*y, x[1]) for y in wanted)]:
                        self._answer(readings, left, name, followers)

    def _answer(
        self, readings: Readings, batch: list[Numbered], name: str, followers: list[str]
    ) -> None:
        config, template = config_of(name), self._template
        leader, others = readings.driver(config), [readings.driver(config_of(x)) for x in followers]
        ends = template.end_tokens(leader.model.generation_config)
        prompts = [question.ids for _, question in batch]
        limit = min(self._limit, template.context - max(map(len, prompts)))
        for row, tokens, kl in decode(leader, others, prompts, limit, ends):
            stats = leader.stats()
            assert stats is not None
            is_long = config.selects_at(len(prompts[row]) + len(tokens) - 2)
            answer = {
                "text": stored_text(self._task, parts_of(template, prompts[row], tokens, ends)[0]),
                "tokens": len(tokens),
                "is_cut": tokens[-1] not in ends,
                "is_sparse": is_long and stats.fast_steps > 0,
                "read": round(stats.kv_read_fraction, 4),  # by its batch, so far
            }
            self._add("answer", name, batch[row], answer)
            for follower, series in zip(followers, kl, strict=True):
                bins = (series[n : n + KL_BIN] for n in range(0, len(series), KL_BIN))
                means = [round(fmean(x), 6) for x in bins]
                self._add("kl", follower, batch[row], {"tokens": len(tokens), "kl": means})

    def _add(self, kind: str, settings: str, question: Numbered, result: dict[str, Any]) -> None:
        if (key := self._key(kind, settings, question[1])) in self._known:
            return
        names = {"task": self._task, "number": question[0], "settings": settings}
        where = {"hardware": hardware(self._models.stock.device), "key": key}
        self._known[key] = names | result | where
        with self._args.out.open("a") as file:
            print(json.dumps(self._known[key]), file=file)

    def _key(self, kind: str, settings: str, question: Question) -> str:
        model = self._args.model, self._args.dtype, self._args.quantized
        facts = kind, model, config_of(settings), self._limit, question.ids
        return xxhash.xxh3_128_hexdigest(repr(facts).encode())


def _batches(questions: Iterator[Numbered], size: int) -> Iterator[list[Numbered]]:
    while batch := list(islice(questions, size)):
        yield batch


def _arguments() -> argparse.Namespace:
    parser = parser_for(__doc__, ["default"])
    add = parser.add_argument
    add("folder", type=Path, help="where the data is")
    add("--tasks", nargs="+", required=True)
    add("--questions", type=int, help="the most of each task")
    add("--max-new-tokens", type=int, help="default: the task's")
    add("--batch", type=int, default=12, help="the most rows at once (default: %(default)s)")
    add("--kl", type=int, default=0, metavar="N", help="KL along the first N dense answers")
    add("--out", type=Path, default=Path("outside.jsonl"))
    args = parser.parse_args()
    if any(x is not None and x < 1 for x in (args.batch, args.questions, args.max_new_tokens)):
        parser.error("--batch, --questions and --max-new-tokens must be positive")
    return args


def main() -> None:
    args = _arguments()
    configs = {name: config_of(name) for name in (DENSE, *args.settings)}
    models = load(args)
    template = Template(models.tokenizer, None, models.stock.config, {}, _DAY)
    args.out.touch()
    answers: dict[tuple[str, str], list[Any]] = defaultdict(list)
    series: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for task in args.tasks:
        run = Run(args, task, models, template)
        run.complete()
        for (number, question), name in product(run.questions, configs):
            found = run.find("answer", name, question)
            assert found is not None
            answers[task, name].append(
                found | {"score": score(task, found["text"], question.expected)}
            )
            if number < args.kl and name != DENSE:
                series[task, name].append(run.find("kl", name, question))
    for (task, name), own in answers.items():
        if configs[name].budget is not None and not any(x["is_sparse"] for x in own):
            raise SystemExit(f"{name} took no fast step on {task}, so its result proves nothing")
    if len(args.tasks) > 1:
        for task, name in product(args.tasks, configs):
            answers["all", name] += answers[task, name]
    print_scores(answers, DENSE)
    if series:
        print_kl(series)


if __name__ == "__main__":
    main()
