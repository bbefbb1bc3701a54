"""Sums results up as rows, and prints them."""

from __future__ import annotations

from typing import Any

from sfi_cuda._tools.eval import intervals
from sfi_cuda._tools.eval.store import Store
from sfi_cuda._tools.eval.suite import REASONING, Setting, part_of
from sfi_cuda._tools.eval.tasks import TASKS
from sfi_cuda._tools.tables import print_table

Row = dict[str, Any]
_QUARTERS = 4


def rows_of(store: Store, settings: list[Setting], documents: int) -> list[Row]:
    def joined(setting: Setting, name: str) -> list[Any]:
        results = (store.find(part_of(i), setting.config) or {} for i in range(documents))
        values = [result[name] for result in results]
        return [x for part in values for x in part] if isinstance(values[0], list) else values

    rows, dense, tasks = [], joined(settings[0], "right"), joined(settings[0], "tasks")
    for s in settings:
        right, greedy = joined(s, "right"), joined(s, "greedy")
        by_task = {t: [x for x, of in zip(right, tasks, strict=True) if of == t] for t in TASKS}
        estimates = {
            "accuracy": intervals.share(right),
            "against_dense": intervals.paired_difference(right, dense),
            "kl": intervals.mean(joined(s, "kl")),
            "top1": intervals.mean(joined(s, "top1")),
            "greedy_run": intervals.mean_run(greedy),
        }
        row: Row = {"setting": s.name, "budget": s.budget, "questions": len(right)}
        row |= {name: estimate._asdict() for name, estimate in estimates.items()}
        row["tasks"] = {t: intervals.share(hits)._asdict() for t, hits in by_task.items() if hits}
        row["read"], row["slow"] = (sum(joined(s, x)) / documents for x in ("read", "slow"))
        row["tokens_per_second"] = len(greedy) / sum(joined(s, "seconds"))
        row[REASONING] = _by_position((store.find(REASONING, s.config) or {}).get("kl", []))
        rows.append(row)
    return rows


def _by_position(kl: list[float]) -> list[Row]:
    size = max(-(-len(kl) // _QUARTERS), 1)
    return [
        {"through": min(i + size, len(kl))} | intervals.mean(kl[i : i + size])._asdict()
        for i in range(0, len(kl), size)
    ]


def print_rows(rows: list[Row]) -> None:
    def show(estimate: Row, style: str, factor: float = 1) -> str:
        value, low, high = (format(estimate[x] * factor, style) for x in ("value", "low", "high"))
        return f"{value} ({low} to {high})"

    def name(row: Row) -> str:
        return f"{row['setting']} {row['budget'] or ''}".strip()

    def recall(row: Row) -> list[str]:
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

    print(f"Answers right, in % of {rows[0]['questions']} questions, with 95% intervals\n")
    print_table(["Setting", "All tasks", "Against dense", *rows[0]["tasks"]], map(recall, rows))
    print("The text itself, against the dense model\n")
    header = ["Setting", "KL", "Top-1 %", "Greedy run", "Bytes read", "Slow steps", "Tokens/s"]
    print_table(header, map(prose, rows))
    if sparse := [row for row in rows if row[REASONING]]:
        print("Long reasoning: KL by position, for the budgets that do not cover it\n")
        header = ["Setting", *(f"To {part['through']}" for part in sparse[0][REASONING])]
        print_table(header, ([name(r), *(show(x, ".4f") for x in r[REASONING])] for r in sparse))
