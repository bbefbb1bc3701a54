"""Single ops: against the machine's limit and other libraries, or alone under a profiler."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from sfi_cuda import ops
from sfi_cuda._selftest.workload import Call, Heads, Workload
from sfi_cuda._tools.bench.peers import peers_of
from sfi_cuda._tools.bench.report import Row
from sfi_cuda._tools.bench.timing import Machine

SHAPES = {
    "llama-3-8b": Heads(32, 8, 128),
    "llama-3-70b": Heads(64, 8, 128),
    "qwen2.5-7b": Heads(28, 4, 128),
    "gemma-2-9b": Heads(16, 8, 256),
    "gpt-oss-20b": Heads(64, 8, 64),
    "granite-4-350m": Heads(16, 4, 64),
    "smollm2-135m": Heads(9, 3, 64),
    "deepseek-v2-lite": Heads(16, 1, 576, 512),
    "deepseek-v3": Heads(128, 1, 576, 512),
}
_WHOLE = ("dense_decode", "scored_decode", "sketch_tokens", "append_tokens", "schedule_step")
_KEEPING = ("sparse_decode:packed", "sparse_decode:indices", "mixed_decode", "scout_tokens")
OPS = (*_WHOLE, *_KEEPING, "select_tokens", "topk_blocks", "pack_tokens", "layer_step")

COLUMNS = {
    "op": ("Op", "{}"),
    "kept": ("Kept", "{:.1%}"),
    "us": ("µs", "{:.0f}"),
    "gb_s": ("GB/s", "{:.1f}"),
    "of_limit": ("Of limit", "{:.0%}"),
    "over_dense": ("Over dense", "{:.2f}x"),
    "over_peers": ("Over peers", "{:.2f}x"),
}


def measure(
    workload: Workload, names: list[str], shares: list[float], machine: Machine, rounds: int
) -> Iterator[Row]:
    """An op's limit is the time of its bytes, or for MLA of its products if they take longer."""
    calls: dict[tuple[str, float | None], Call] = {}
    runs: dict[Any, Callable[[], object]] = {}
    for share in (None, *shares):
        w = workload if share is None else keeping(workload, share)
        for name, call in w.calls(ops).items():
            if name in (*names, "dense_decode") and (name in _WHOLE) == (share is None):
                calls[name, share], runs[name, share] = call, call.run
                if name in names:
                    runs |= {(name, share, peer): run for peer, run in peers_of(name, w).items()}
    limits = machine.streams()
    if workload.heads.v_dim:
        limits |= machine.products(workload.q.dtype)
    times = machine.interleave(runs | limits, rounds)
    bandwidth, rate = machine.limits({name: times[name] for name in limits})
    for (name, share), call in calls.items():
        seconds = times[name, share]
        peers = {key[2]: times[key] for key in runs if len(key) == 3 and key[:2] == (name, share)}
        yield {
            "op": name,
            "kept": share,
            "us": seconds * 1e6,
            "gb_s": call.bytes / seconds / 1e9,
            "limit_gb_s": bandwidth / 1e9,
            "of_limit": max(call.bytes / bandwidth, call.flops / rate) / seconds,
            "over_dense": times["dense_decode", None] / seconds,
            "over_peers": {peer: theirs / seconds for peer, theirs in peers.items()},
        }


def keeping(workload: Workload, share: float) -> Workload:
    return workload.keeping(round(share * workload.lengths[0]))


def profile(workload: Workload, name: str) -> None:
    """Warms up, then runs the op once between the profiler's start and stop."""
    run = workload.calls(ops)[name].run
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
