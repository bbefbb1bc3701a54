"""Single ops: against the machine's limit and other libraries, or alone under a profiler."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from sfi_cuda import ops
from sfi_cuda._selftest.steps import layer_steps
from sfi_cuda._selftest.workload import Call, Workload
from sfi_cuda._tools.bench.names import STEPS, WHOLE
from sfi_cuda._tools.bench.peers import peers_of
from sfi_cuda._tools.bench.report import Row
from sfi_cuda._tools.bench.timing import Machine
from sfi_cuda.config import Config

COLUMNS = {
    "op": ("Op", "{}"),
    "kept": ("Kept", "{:.1%}"),
    "us": ("µs", "{:.0f}"),
    "gb_s": ("GB/s", "{:.1f}"),
    "limit": ("Limit", "{}"),
    "of_limit": ("Of limit", "{:.0%}"),
    "over_dense": ("Over dense", "{:.2f}x"),
    "over_peers": ("Over peers", "{:.2f}x"),
}


def measure(
    workload: Workload,
    names: list[str],
    shares: list[float],
    config: Config,
    machine: Machine,
    rounds: int,
) -> Iterator[Row]:
    """An op's limit is the time of its bytes or of its arithmetic, whichever is longer.

    The steps follow `config`, and their peers are those of dense attention.
    """
    calls: dict[tuple[str, float | None], Call] = {}
    runs: dict[Any, Callable[[], object]] = {}
    for share in (None, *shares):
        w = workload if share is None else keeping(workload, share)
        for name, call in w.calls(ops).items():
            if name in (*names, "dense_decode") and (name in WHOLE) == (share is None):
                calls[name, share], runs[name, share] = call, call.run
                if name in names:
                    runs |= {(name, share, peer): run for peer, run in peers_of(name, w).items()}
    if steps := [name for name in STEPS if name in names]:
        made = layer_steps(workload, config)
        calls |= {(name, None): made[name] for name in steps}
        runs |= {(name, None): made[name].run for name in steps}
        if "dense_decode" not in names:
            dense = peers_of("dense_decode", workload)
            runs |= {("dense_decode", None, peer): run for peer, run in dense.items()}
    limits = machine.streams() | machine.products(workload.q.dtype)
    times = machine.interleave(runs | limits, rounds)
    bandwidth, rate = machine.limits({name: times[name] for name in limits})
    for (name, share), call in calls.items():
        seconds = times[name, share]
        least = {"memory": call.bytes / bandwidth, "arithmetic": call.flops / rate}
        rival = ("dense_decode" if name in STEPS else name, share)
        peers = {key[2]: times[key] for key in runs if len(key) == 3 and key[:2] == rival}
        yield {
            "op": name,
            "kept": share,
            "us": seconds * 1e6,
            "gb_s": call.bytes / seconds / 1e9,
            "limit_gb_s": bandwidth / 1e9,
            "limit": max(least, key=least.__getitem__),
            "of_limit": max(least.values()) / seconds,
            "over_dense": times["dense_decode", None] / seconds,
            "over_peers": {peer: theirs / seconds for peer, theirs in peers.items()},
        }


def keeping(workload: Workload, share: float) -> Workload:
    return workload.keeping(round(share * workload.lengths[0]))


def profile(workload: Workload, name: str) -> None:
    """Warms up, then runs the op once between the profiler's start and stop."""
    run = (layer_steps(workload, Config()) if name in STEPS else workload.calls(ops))[name].run
    for _ in range(3):
        run()
    if workload.q.is_cpu:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            run()
        print(profiler.key_averages().table(sort_by="self_cpu_time_total"))
        return
    with torch.cuda.device(workload.q.device):
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            run()
            torch.cuda.synchronize()
    print(f"Ran {name} once between cudaProfilerStart and cudaProfilerStop.")
