"""Sums results up as rows, and prints them."""

from __future__ import annotations

from functools import partial
from itertools import compress
from typing import Any

from sfi_cuda._tools.eval import intervals
from sfi_cuda._tools.eval.hard import HARD_TASKS
from sfi_cuda._tools.eval.store import Store
from sfi_cuda._tools.eval.suite import REASONING, Setting, part_of
from sfi_cuda._tools.eval.tasks import TASKS
from sfi_cuda._tools.eval.verdict import dense_fails, verdict
from sfi_cuda._tools.tables import print_table

Row = dict[str, Any]
_QUARTERS = 4


class Report:
    def __init__(self, store: Store, settings: list[Setting], documents: int, hard: bool) -> None:
        self._store, self._settings, self._dense = store, settings, settings[0]
        self._recall = [part_of(i) for i in range(documents)]
        self._hard = [part_of(i, is_hard=True) for i in range(documents * hard)]
        dense = self._answers(self._dense, self._recall + self._hard)["tasks"]
        self.failed = [
            task for task, x in dense.items() if dense_fails(task, intervals.Estimate(**x))
        ]
        """The tasks that the dense model cannot do."""

    def rows(self) -> list[Row]:
        return [self._row(s) for s in self._settings]

    def verdict(self, length: int) -> str:
        """A budget that covers all `length` tokens has not been tried."""
        parts = self._recall + self._hard
        counts = [task not in self.failed for task in self._joined(self._dense, parts, "tasks")]

        def right(setting: Setting) -> list[bool]:
            return list(compress(self._joined(setting, parts, "right"), counts))

        given = [s for s in self._settings if s.name == "given" and any(counts)]
        given = [s for s in given if s.config.selects_at(length)]
        dense = right(self._dense)
        changes = {s.budget or 0: intervals.paired_difference(right(s), dense) for s in given}
        return verdict(changes, sum(counts))

    def _joined(self, setting: Setting, parts: list[str], name: str) -> list[Any]:
        """Empty if a result lacks the figure."""
        values: list[Any] = [(self._store.find(p, setting.config) or {}).get(name) for p in parts]
        if None in values:
            return []
        return [x for part in values for x in part] if isinstance(values[0], list) else values

    def _answers(self, setting: Setting, parts: list[str]) -> Row:
        right, tasks = (self._joined(setting, parts, name) for name in ("right", "tasks"))
        dense = self._joined(self._dense, parts, "right")
        by_task = {t: list(compress(right, (of == t for of in tasks))) for t in TASKS + HARD_TASKS}
        return {
            "questions": len(right),
            "accuracy": intervals.share(right)._asdict(),
            "against_dense": intervals.paired_difference(right, dense)._asdict(),
            "tasks": {t: intervals.share(hits)._asdict() for t, hits in by_task.items() if hits},
        }

    def _row(self, s: Setting) -> Row:
        joined = partial(self._joined, s, self._recall)
        row: Row = {"setting": s.name, "budget": s.budget} | self._answers(s, self._recall)
        row["hard"] = self._answers(s, self._hard) if self._hard else None
        for name in ("kl", "top1", "answer_kl"):
            row[name] = intervals.mean(joined(name))._asdict() if joined(name) else None
        row["greedy_run"] = intervals.mean_run(joined("greedy"))._asdict()
        row["read"], row["slow"] = (sum(joined(x)) / len(self._recall) for x in ("read", "slow"))
        row["tokens_per_second"] = len(joined("greedy")) / sum(joined("seconds"))
        row[REASONING] = _by_position(self._joined(s, [REASONING], "kl"))
        return row


def _by_position(kl: list[float]) -> list[Row]:
    size = max(-(-len(kl) // _QUARTERS), 1)
    return [
        {"through": min(i + size, len(kl))} | intervals.mean(kl[i : i + size])._asdict()
        for i in range(0, len(kl), size)
    ]


def print_rows(rows: list[Row], failed: list[str]) -> None:
    def show(estimate: Row, style: str, factor: float = 1) -> str:
        value, low, high = (format(estimate[x] * factor, style) for x in ("value", "low", "high"))
        return f"{value} ({low} to {high})"

    def name(row: Row) -> str:
        return f"{row['setting']} {row['budget'] or ''}".strip()

    def answers(row: Row) -> list[str]:
        against = show(row["against_dense"], "+.1f", 100) if row["budget"] else ""
        tasks = (f"{task['value'] * 100:.0f}" for task in row["tasks"].values())
        return [name(row), show(row["accuracy"], ".1f", 100), against, *tasks]

    def prose(row: Row) -> list[str]:
        fit = (
            show(row["kl"], ".4f"),
            show(row["top1"], ".1f", 100),
            show(row["greedy_run"], ".0f"),
        )
        cost = (f"{row['read']:.0%}", f"{row['slow']:.1%}", f"{row['tokens_per_second']:.1f}")
        return [name(row), *fit, *cost]

    def recall(row: Row) -> list[str]:
        return [*answers(row), show(row["answer_kl"], ".4f") if row["answer_kl"] else ""]

    header = ["Setting", "All tasks", "Against dense"]
    print(f"Answers right, in % of {rows[0]['questions']} questions, with 95% intervals\n")
    print_table([*header, *rows[0]["tasks"], "KL on answers"], map(recall, rows))
    if hard := rows[0]["hard"]:
        print(f"Hard tasks, answered freely, in % of {hard['questions']} questions\n")
        print_table([*header, *hard["tasks"]], (answers(row | row["hard"]) for row in rows))
    if failed:
        print(f"The dense model fails these tasks, so they prove nothing: {', '.join(failed)}.\n")
    print("The text itself, against the dense model\n")
    header = ["Setting", "KL", "Top-1 %", "Greedy run", "Bytes read", "Slow steps", "Tokens/s"]
    print_table(header, map(prose, rows))
    if sparse := [row for row in rows if row[REASONING]]:
        print("Long reasoning: KL by position, for the budgets that do not cover it\n")
        header = ["Setting", *(f"To {part['through']}" for part in sparse[0][REASONING])]
        print_table(header, ([name(r), *(show(x, ".4f") for x in r[REASONING])] for r in sparse))
