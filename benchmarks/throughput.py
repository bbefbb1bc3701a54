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

import torch
from outside import config_of
from outside_report import ratio_cell
from torch import Tensor

from sfi_cuda._tools import loading
from sfi_cuda._tools.bench.decode import compare_drivers
from sfi_cuda._tools.bench.prompt import Prompt
from sfi_cuda._tools.bench.report import Row, report
from sfi_cuda._tools.bench.timing import WARM_UP
from sfi_cuda._tools.documents import read_document
from sfi_cuda._tools.driver import Driver

_DENSE = "budget=null"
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
        if name != _DENSE:
            pairs = zip(timed[_DENSE], own, strict=True)
            row["over_dense"] = ratio_cell([dense["ms"] / ours["ms"] for dense, ours in pairs])
        yield row


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model")
    add("text", type=Path, help="its start is the prompt, and each row is fed a later passage")
    add("--settings", nargs="+", default=["default", "paper"], help=config_of.__doc__)
    add("--context", type=int, nargs="+", default=[4096, 8192, 16384], help="with the steps")
    add("--batch", type=int, default=8, help="default: %(default)s")
    add("--rounds", type=int, default=4, help="default: %(default)s")
    add("--steps", type=int, default=72, help="timed in each round (default: %(default)s)")
    add("--dtype", default="bfloat16")
    add("--int8", action="store_const", const="int8-dynamic", dest="quantized")
    add("--device", default="cpu")
    args = parser.parse_args()
    if min(args.batch, args.rounds, args.steps, min(args.context) - WARM_UP - args.steps) < 1:
        parser.error(f"sizes must be positive, and --context more than --steps plus {WARM_UP}")
    return args


def main() -> None:
    args = _arguments()
    configs = {name: config_of(name) for name in (_DENSE, *args.settings)}
    steps, longest = WARM_UP + args.steps, max(args.context)
    needed = longest + args.rounds * args.batch * steps
    ids = loading.encode_start(loading.tokenizer(args.model), read_document(str(args.text)), needed)
    if len(ids) < needed:
        raise SystemExit(f"{args.text} has {len(ids)} tokens, but this needs {needed}")
    text = torch.tensor(ids[:needed])
    fed = text[longest:].view(args.rounds, args.batch, steps)
    dtype, device = getattr(torch, args.dtype), torch.device(args.device)
    models = loading.Source(args.model, args.model, dtype, device, quantized=args.quantized).load()
    drivers = {name: models.driver(config) for name, config in configs.items()}

    def rows() -> Iterator[Row]:
        prompt = None
        for context in sorted(set(args.context)):
            length = context - steps
            prompt = Prompt(models, text[:length], length, steps, synthetic=False, shorter=prompt)
            yield from ({"context": context} | row for row in measure(prompt, drivers, fed))

    facts = {name: getattr(args, name) for name in ("model", "dtype", "quantized", "batch")}
    report(rows(), _COLUMNS, facts, device, as_json=False)


if __name__ == "__main__":
    main()
