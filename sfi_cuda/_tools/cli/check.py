"""`sfi-cuda check`: tests every kernel on this machine."""

from __future__ import annotations

import argparse
import statistics

import torch

from sfi_cuda import ops
from sfi_cuda._native import device as _device
from sfi_cuda._selftest.check import errors, fp8_error, linear_error
from sfi_cuda._selftest.workload import Heads, Workload
from sfi_cuda._tools.bench.timing import timer

_HEADS = {
    64: None,
    96: None,
    128: None,
    256: None,
    512: None,
    288: 256,
    576: 512,
}  # with v_dim, for MLA
_TOKENS = 16384


def run(args: argparse.Namespace) -> int:
    device = _device.choose(args.device)
    batch = 16 if device.type == "cuda" else 2
    print(f"Checking {_device.describe(device)} against float64, on GQA and MLA heads.")
    print("Error is the worst one, as a share of what rounding explains.")
    print(
        f"Speed is at batch {batch}, {_TOKENS} tokens, 32 and 8 heads of 128, keeping an eighth.\n"
    )
    print(f"{'op':24}{'dtype':10}{'result':8}{'error':>6}{'us':>10}{'GB/s':>9}")
    failures = 0
    for name in ("bfloat16", "float16", "float32"):
        dtype = getattr(torch, name)
        lengths = [1500, 333, 130]
        by_head = [errors(device, dtype, d, lengths, v_dim) for d, v_dim in _HEADS.items()]
        large = Workload(Heads(32, 8, 128), dtype, [_TOKENS] * batch, device)
        calls = large.calls(ops)
        for op in by_head[0]:
            speed = ""
            if op in calls:
                once = timer(calls[op].run, device)
                seconds = statistics.median(once() for _ in range(5))
                speed = f"{seconds * 1e6:10.0f}{calls[op][1] / seconds / 1e9:9.1f}"
            failures += _report(op, name, max(by_op[op] for by_op in by_head), speed)
        if dtype == torch.bfloat16:  # The fp8 kernels are the same for every dtype.
            worst = max(fp8_error(device, dtype, *head) for head in _HEADS.items())
            failures += _report("layer_step:fp8", name, worst)
        if device.type == "cpu":
            failures += _report("linear", name, max(linear_error(dtype, n) for n in (1, 4, 6)))
    print(f"\n{failures} kernels are wrong." if failures else "\nAll kernels are right.")
    return 1 if failures else 0


def _report(op: str, dtype: str, error: float, speed: str = "") -> bool:
    """Returns whether the op is wrong."""
    print(f"{op:24}{dtype:10}{'WRONG' if error > 1 else 'ok':8}{error:6.2f}{speed}", flush=True)
    return error > 1
