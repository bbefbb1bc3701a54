"""Decode throughput over dense mode, for batches whose caches do not fit in memory together.

`sfi-cuda bench decode` keeps one cache for each mode, and alternates their steps. Here the modes
alternate whole rounds, so that one cache exists at a time, and the rounds give paired intervals.
"""

from __future__ import annotations

import argparse
import gc
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from options import DENSE, config_of, load, parser_for
from outside_report import ratio_cell
from torch import Tensor

from sfi_cuda._tools import loading
from sfi_cuda._tools.bench.decode import compare_drivers
from sfi_cuda._tools.bench.prompt import Prompt
from sfi_cuda._tools.bench.report import Row, report
from sfi_cuda._tools.bench.timing import WARM_UP
from sfi_cuda._tools.documents import read_document
from sfi_cuda._tools.driver import Driver

_COLUMNS = {
    "context": ("Context", "{}"),
    "settings": ("Settings", "{}"),
    "ms": ("A step, ms", "{:.0f}"),
    "tokens_s": ("Tokens/s", "{:.1f}"),
    "over_dense": ("Over dense mode", "{}"),
    "slow": ("Slow steps", "{:.1%}"),
    "read": ("Cache read", "{:.0%}"),
}


def measure(prompt: Prompt, drivers: dict[str, Driver], rounds: Tensor) -> Iterator[Row]:
    """`rounds` has the tokens to feed, as [rounds, batch, steps]."""
    timed: dict[str, list[Row]] = {name: [] for name in drivers}
    for tokens in rounds:
        for name, empty in drivers.items():
            gc.collect()  # the previous cache
            timed[name] += compare_drivers({name: prompt.fill(empty, len(tokens))}, tokens).values()
    for name, own in timed.items():
        means = {key: fmean(x[key] for x in own) for key in ("ms", "slow", "read") if key in own[0]}
        row: Row = {"settings": name, "tokens_s": 1e3 * rounds.shape[1] / means["ms"]} | means
        if name != DENSE:
            pairs = zip(timed[DENSE], own, strict=True)
            row["over_dense"] = ratio_cell([dense["ms"] / ours["ms"] for dense, ours in pairs])
        yield row


def _arguments() -> argparse.Namespace:
    parser = parser_for(__doc__, ["default", "paper"])
    add = parser.add_argument
    add("text", type=Path, help="its start is the prompt, and each row is fed a later passage")
    add("--context", type=int, nargs="+", default=[4096, 8192, 16384], help="with the steps")
    add("--batch", type=int, default=8, help="default: %(default)s")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--steps", type=int, default=36, help="timed in each round (default: %(default)s)")
    args = parser.parse_args()
    if min(args.batch, args.rounds, args.steps, min(args.context) - WARM_UP - args.steps) < 1:
        parser.error(f"sizes must be positive, and --context more than --steps plus {WARM_UP}")
    return args


def main() -> None:
    args = _arguments()
    configs = {name: config_of(name) for name in (DENSE, *args.settings)}
    steps, longest = WARM_UP + args.steps, max(args.context)
    needed = longest + args.rounds * args.batch * steps
    try:
        ids = loading.encode_at_least(
            loading.tokenizer(args.model), read_document(str(args.text)), needed
        )
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    text = ids[:needed]
    fed = text[longest:].view(args.rounds, args.batch, steps)
    models = load(args)
    drivers = {name: models.driver(config) for name, config in configs.items()}

    def rows() -> Iterator[Row]:
        prompt = None
        for context in sorted(set(args.context)):
            length = context - steps
            prompt = Prompt(models, text[:length], length, steps, synthetic=False, shorter=prompt)
            yield from ({"context": context} | row for row in measure(prompt, drivers, fed))

    facts = {name: getattr(args, name) for name in ("model", "dtype", "quantized", "batch")}
    report(rows(), _COLUMNS, facts, models.stock.device, as_json=False)


if __name__ == "__main__":
    main()
