"""Measures peak resident memory while decoding, each mode in a process of its own. Linux only.

The cache is filled with random numbers, since its contents do not change its size.
"""

from __future__ import annotations

import argparse
import ctypes
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from harness import hardware, print_table
from models import DEFAULT_MODEL, MODES, Stepper, in_mode, load

STEPS = 16


def resident(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(args: argparse.Namespace, mode: str, context: int, batch: int) -> tuple[float, float]:
    """MiB: the peak above the loaded model, and the packed buffers."""
    model = in_mode(load(args.model, args.dtype), mode)
    ids = torch.randint(model.config.vocab_size, (batch, STEPS))
    warm_up = Stepper(model)
    warm_up(ids[:1, :1])
    _, heads, _, dim = warm_up.cache.layers[0].keys.shape
    trim = ctypes.CDLL(None).malloc_trim
    trim(0)
    loaded = resident("VmRSS")

    stepper, layers = Stepper(model), model.config.num_hidden_layers
    for layer in range(layers):
        shape = (2, 1, heads, context - STEPS - 1, dim)
        stepper.cache.update(*torch.randn(shape, dtype=model.dtype), layer)
    stepper(ids[:1, :1])
    stepper.cache.batch_repeat_interleave(batch)
    trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    for column in ids.split(1, dim=1):
        stepper(column)

    config, packed = MODES[mode], 0
    if config and config.pack and config.budget:
        slots = config.sink + config.budget
        packed = slots * (context > slots + config.recent)
    token_bytes = layers * heads * 2 * dim * model.dtype.itemsize
    return resident("VmHWM") - loaded, packed * batch * token_bytes / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 8192])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    args = parser.parse_args()

    def row(context: int, batch: int) -> list[str]:
        results = {}
        for mode in MODES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results[mode] = pool.submit(measure, args, mode, context, batch).result()
        sizes = [peak for peak, _ in results.values()] + [results["sfi"][1]]
        return [str(context), str(batch), *(f"{size:.0f}" for size in sizes)]

    print(f"{hardware()}; MiB above the loaded model\n")
    rows = (row(context, batch) for context in args.contexts for batch in args.batches)
    print_table(["Context", "Batch", *MODES, "Packed buffers"], rows)


if __name__ == "__main__":
    main()
