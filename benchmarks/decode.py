"""Times a real model's decode steps on the CPU, on real text, slow steps included.

The prompt is read once and its cache copied across the batch. Each row is then fed another part of
the text, so slow and fast rows mix as they do in use. The modes take turns at every step.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import CPU, Machine, hardware, print_table
from models import DEFAULT_MODEL, Stepper, in_mode, load, manual
from torch import Tensor
from transformers import AutoTokenizer

import sfi_cuda
from sfi_cuda._timing import timer

WARM_UP = 2


def measure(models: dict[str, Any], text: Tensor, args: argparse.Namespace) -> Iterator[list[str]]:
    steps = args.steps + WARM_UP
    for context in args.contexts:
        prompt = context - steps
        if prompt < 1 or len(text) < prompt + steps * max(args.batches):
            raise SystemExit(f"a text of {len(text)} tokens does not fit a context of {context}")
        prefill = Stepper(models["sfi"])
        prefill(text[None, :prompt])
        for batch in args.batches:
            rows = text[prompt : prompt + batch * steps].view(batch, steps)
            steppers = {
                mode: Stepper(m, copy.deepcopy(prefill.cache)) for mode, m in models.items()
            }
            for stepper in steppers.values():
                stepper.cache.batch_repeat_interleave(batch)
            total = dict.fromkeys(models, 0.0)
            for step, ids in enumerate(rows.split(1, dim=1)):
                for mode, stepper in steppers.items():
                    taken = timer(partial(stepper, ids), CPU)()
                    total[mode] += taken if step >= WARM_UP else 0
            stats = sfi_cuda.stats(models["sfi"])
            yield [
                str(context),
                str(batch),
                *(f"{taken / args.steps * 1e3:.1f}" for taken in total.values()),
                f"{total['stock'] / total['sfi']:.2f}x",
                f"{total['dense'] / total['sfi']:.2f}x",
                f"{stats.slow_steps / (steps * batch):.0%}",
                f"{stats.kv_read_fraction:.0%}",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--text", type=Path, help="default: Python's reference manual")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 2048, 4096, 8192])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--steps", type=int, default=64)
    args = parser.parse_args()

    text = args.text.read_text("utf-8") if args.text else manual()
    ids = torch.tensor(AutoTokenizer.from_pretrained(args.model).encode(text, verbose=False))
    model = load(args.model, args.dtype)
    models = {mode: in_mode(model, mode) for mode in ("stock", "dense", "sfi")}
    machine = Machine()
    bandwidth = machine.bandwidth(machine.interleave(machine.streams(), 5))
    print(f"{hardware()}, reads {bandwidth / 1e9:.1f} GB/s\n")
    header = ["Context", "Batch", "Stock ms", "Dense mode ms", "SFI ms", "Over stock"]
    header += ["Over dense mode", "Slow steps", "Cache read"]
    print_table(header, measure(models, ids, args))


if __name__ == "__main__":
    main()
