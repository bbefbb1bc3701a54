"""`sfi-cuda check`: tests every kernel on this machine, and finds where sparse decoding gains."""

from __future__ import annotations

import argparse
import statistics

import torch

from sfi_cuda import ops
from sfi_cuda._native import device as _device
from sfi_cuda._selftest.check import errors, fp8_error, linear_error, worst
from sfi_cuda._selftest.steps import kinds_in_use, layer_steps, mean_seconds
from sfi_cuda._selftest.workload import Heads, Workload
from sfi_cuda._tools.bench.timing import Machine, timer
from sfi_cuda._tools.cli import options
from sfi_cuda.config import Config

# Each head size, with its v_dim for MLA.
_HEADS = {64: None, 96: None, 128: None, 256: None, 512: None, 288: 256, 576: 512}
_TOKENS = 16384
_CONTEXTS = [1024 * n for n in (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)]


def run(args: argparse.Namespace) -> int:
    options.at_least(args, batch=1)
    heads, device = options.heads(args.shape), _device.choose(args.device)
    batch = 16 if device.type == "cuda" else 2
    print(f"Checking {_device.describe(device)} against float64, on GQA and MLA heads.")
    print("The error is the largest one, divided by what rounding allows: above 1 is wrong.")
    print(f"Speed is at batch size {batch}, {_TOKENS} tokens, and 32 query and 8 KV heads of 128.")
    print("Sparse ops read an eighth of the tokens.\n")
    print(f"{'op':24}{'dtype':10}{'result':8}{'error':>6}{'us':>10}{'GB/s':>9}")
    failures = 0
    for name in ("bfloat16", "float16", "float32"):
        dtype = getattr(torch, name)
        lengths = [1500, 333, 130]
        by_head = [errors(device, dtype, d, lengths, v_dim) for d, v_dim in _HEADS.items()]
        large = Workload(Heads(32, 8, 128), dtype, [_TOKENS] * batch, device)
        calls = large.calls(ops)
        calls["layer_step:scouted"] = layer_steps(large, Config(budget=_TOKENS // 8))[
            "layer_step:fast"
        ]
        for op in by_head[0]:
            speed = ""
            if op in calls:
                once = timer(calls[op].run, device)
                seconds = statistics.median(once() for _ in range(5))
                speed = f"{seconds * 1e6:10.0f}{calls[op][1] / seconds / 1e9:9.1f}"
            failures += _report(op, name, worst(by_op[op] for by_op in by_head), speed)
        if dtype == torch.bfloat16:  # The fp8 kernels are the same for every dtype.
            error = worst(fp8_error(device, dtype, *head) for head in _HEADS.items())
            failures += _report("layer_step:fp8", name, error)
        if device.type == "cpu":
            failures += _report("linear", name, worst(linear_error(dtype, n) for n in (1, 4, 6)))
    print(f"\n{failures} kernels are wrong." if failures else "\nAll kernels are right.")
    if failures:
        return 1
    del large, calls
    print(f"\nOne layer of {args.shape} in bfloat16, at batch size {args.batch}:")
    print(_break_even(heads, args.batch, Machine(device)))
    return 0


def _break_even(heads: Heads, batch: int, machine: Machine) -> str:
    """Advises on `dense_until`. A sparse step's time is the mean of fast and slow ones."""
    print(f"{'tokens':>8}{'sparse us':>12}{'dense us':>12}")
    for context in _CONTEXTS:
        w = Workload(heads, torch.bfloat16, [context] * batch, machine.device, ops.SKETCH_TOKENS)
        steps = layer_steps(w, Config())
        runs = {kind: steps[f"layer_step:{kind}"].run for kind in kinds_in_use(batch)}
        times = machine.interleave(runs, 5)
        sparse, dense = mean_seconds(times, batch), times["dense"]
        print(f"{context:8}{sparse * 1e6:12.0f}{dense * 1e6:12.0f}", flush=True)
        if sparse < dense:
            return f"Sparse decoding is faster from {context} tokens: use dense_until={context}."
    return f"Sparse decoding is not faster up to {_CONTEXTS[-1]} tokens: use budget=None."


def _report(op: str, dtype: str, error: float, speed: str = "") -> bool:
    """Returns whether the op is wrong."""
    print(f"{op:24}{dtype:10}{'WRONG' if error > 1 else 'ok':8}{error:6.2f}{speed}", flush=True)
    return error > 1
