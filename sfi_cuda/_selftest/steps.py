"""A layer's three kinds of decode step, as a model takes them, to time or to count."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from sfi_cuda import ops
from sfi_cuda._selftest.workload import Call, Workload
from sfi_cuda.config import Config

SLOW_SHARE = 1 / 37
"""Of the decode steps, on prose."""
_BYTES_READ = 3  # SFI_BYTES_READ


def layer_steps(w: Workload, config: Config) -> dict[str, Call]:
    """`layer_step:fast`, `:slow` and `:dense`, over a copy of the workload's tokens.

    A batch also has `:one_slow` and `:two_slow`, in which the other rows are fast.
    """
    config, heads, batch = replace(config, dense_until=0), w.heads, len(w.q)
    if not config.selects_at(min(w.lengths)):
        raise ValueError(f"no step is fast at {min(w.lengths)} tokens: the budget covers them")
    shape: dict[str, Any] = {"kv_heads": heads.kv, "head_dim": heads.dim, "v_dim": heads.v_dim}
    shape |= {"pages": len(w.k), "page_size": w.k.shape[1], "dtype": w.q.dtype}
    layer = ops.Layer.empty(config, slots=batch, device=w.q.device, **shape)
    counters = w.lens.new_zeros(5, dtype=torch.int64)
    step = partial(ops.layer_step, sketch_table=w.groups, counters=counters)
    k, v = (
        pool[w.table].flatten(1, 2)[:, : w.lengths[0]] if torch.is_tensor(pool) else None
        for pool in (w.k, w.v)
    )
    step(None, k, v, layer, w.table, w.lens, None, config, attend=False)

    zeros = torch.zeros_like(w.lens)
    slow = ops.schedule_step(w.lens, zeros, config)

    def with_slow_rows(count: int) -> ops.Plan:
        left = torch.cat([zeros[:count], slow.fast_left[count:]])
        return ops.schedule_step(w.lens, left, config, tokens=zeros, boundaries=w.slow[:0])

    plans = {"slow": slow, "fast": (fast := with_slow_rows(0)), "dense": None}
    if batch > 1:
        plans |= {"one_slow": with_slow_rows(1), "two_slow": with_slow_rows(2)}
    token = (w.q, w.new[:, :1], None if heads.v_dim else w.new[:, 1:2])
    calls = {}
    for kind, plan in plans.items():
        settings = config if plan else replace(config, budget=None)
        run = partial(step, *token, layer, w.table, w.lens, plan, settings)
        counters.zero_()
        run()
        flops = w.attention_flops(sum(w.lengths))
        if plan is fast:
            in_view = config.sink + (config.budget or 0) + config.recent
            flops = w.attention_flops(batch * in_view) + w.scan_flops() * bool(config.scouted)
        calls[f"layer_step:{kind}"] = Call(run, int(counters[_BYTES_READ]), flops)
    return calls


def kinds_in_use(batch: int) -> tuple[str, ...]:
    """The steps whose times `mean_seconds` needs, and the dense one."""
    return ("fast", "dense", *(["slow"] if batch == 1 else ["one_slow", "two_slow"]))


def mean_seconds(times: Mapping[str, float], batch: int) -> float:
    """Of a layer with sparse decoding. Rows turn slow independently of each other.

    A step's first slow row pays the fixed cost of selecting. Further ones cost what a second does.
    """
    if batch == 1:
        return times["fast"] + SLOW_SHARE * (times["slow"] - times["fast"])
    first = 1 - (1 - SLOW_SHARE) ** batch
    further = batch * SLOW_SHARE - first
    fast, one, two = times["fast"], times["one_slow"], times["two_slow"]
    return fast + first * (one - fast) + further * (two - one)
