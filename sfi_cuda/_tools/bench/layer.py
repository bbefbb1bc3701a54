"""One layer's attention over a real text's schedule, against the dense kernel on the same cache."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from sfi_cuda import ops
from sfi_cuda._core.free_memory import require_room
from sfi_cuda._core.layer import AttentionOptions
from sfi_cuda._core.plan import DecodeTokens
from sfi_cuda._local.cache import LocalCache
from sfi_cuda._local.steps import Decode
from sfi_cuda._selftest.workload import Heads, noise
from sfi_cuda._tools.bench.report import Row
from sfi_cuda._tools.bench.timing import WARM_UP, Machine, wall_time
from sfi_cuda.config import Config

COLUMNS = {
    "context": ("Context", "{}"),
    "mode": ("Mode", "{}"),
    "us": ("µs", "{:.0f}"),
    "slow": ("Slow steps", "{:.1%}"),
    "over_dense": ("Over dense", "{:.2f}x"),
    "fewer_bytes": ("Fewer bytes", "{:.2f}x"),
    "of_bytes": ("Of that", "{:.0%}"),
    "over_streaming": ("Time over streaming its bytes", "{:.2f}x"),
}


@torch.no_grad()
def measure(
    config: Config,
    heads: Heads,
    dtype: torch.dtype,
    context: int,
    text: DecodeTokens,
    machine: Machine,
) -> Row:
    """Times all that a layer does: appending, sketching, scouting, attention, selection, packing.

    Planning is left out, since a model's layers share it. `text.ids` is [batch, warm-up + steps].
    """
    device, options = machine.device, AttentionOptions(heads.dim**-0.5, v_dim=heads.v_dim)
    random, (batch, steps) = torch.Generator(device).manual_seed(0), text.ids.shape

    def tokens(count: int) -> tuple[Tensor, Tensor, Tensor | None]:
        q = 2 * noise((batch, 1, heads.q, heads.dim), dtype, random)
        k = noise((batch, count, heads.kv, heads.dim), dtype, random)
        q, k = q.expand(-1, count, -1, -1).transpose(1, 2), k.transpose(1, 2)
        return q, k, None if heads.v_dim else k.flip(3)

    require_room(4 * batch * context * heads.kv * heads.dim * dtype.itemsize, device)
    c = LocalCache(config, batch, device)
    mask = torch.ones(batch, context, dtype=torch.bool, device=device)
    c.begin(prefill := c.plan_prefill(mask[:, : context - steps]))
    prefill.store_and_select(0, *tokens(context - steps), options)
    c.commit()

    ours = dense = 0.0
    for number, ids in enumerate(text.ids.unbind(1)):
        if number == WARM_UP:
            ours = dense = 0.0
            c.tally.reset()
        c.begin(step := c.plan(mask[:, : c.width + 1], c.width, [text._replace(ids=ids)]))
        assert isinstance(step, Decode)
        qkv, rows, layer = tokens(1), step.plan.rows, c.layers.by_number[0].buffers
        machine.evict()
        ours += wall_time(partial(step.attend, 0, *qkv, options), device)
        c.commit()
        machine.evict()
        cache = (layer.k_cache, layer.v_cache, rows.table, rows.seq_lens)
        attend = partial(ops.dense_decode, qkv[0].transpose(1, 2), *cache, scales=layer.scales)
        dense += wall_time(attend, device)
    stats, steps = c.tally.stats(), steps - WARM_UP
    bandwidth, _ = machine.limits(machine.interleave(machine.streams(), rounds=5))
    return {
        "context": context,
        "us": ours / steps * 1e6,
        "slow": stats.slow_steps / (batch * steps),
        "over_dense": dense / ours,
        "fewer_bytes": 1 / stats.kv_read_fraction,
        "of_bytes": dense / ours * stats.kv_read_fraction,
        "over_streaming": ours * bandwidth / c.tally.bytes_read(),
    }
