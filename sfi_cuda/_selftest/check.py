"""Runs every kernel on a device, and compares it with the float64 reference on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sfi_cuda import ops, reference
from sfi_cuda._native import device as _device
from sfi_cuda._selftest.workload import Heads, Workload
from sfi_cuda.config import Config


def errors(
    device: torch.device, dtype: torch.dtype, dim: int, lengths: list[int], v_dim: int | None = None
) -> dict[str, float]:
    """Each op's largest error, as a share of what rounding explains: above 1 it is wrong."""
    inputs = Workload(Heads(8, 2, dim, v_dim), dtype, lengths, torch.device("cpu"))
    there, wide = inputs.moved(lambda x: x.to(device, copy=True)), inputs.moved(_widened)
    result = {"layer_step:scouted": _scouted_step_error(there, wide)}
    actual, exact = there.calls(ops), wide.calls(reference)
    for name, call in actual.items():
        pairs = zip(_as_tuple(call.run()), _as_tuple(exact[name].run()), strict=True)
        result[name] = max(_error(name, ours.cpu(), theirs) for ours, theirs in pairs)
    ops.check_faults()
    return result


def _widened(x: Tensor) -> Tensor:
    return x.cpu().double() if x.is_floating_point() else x.cpu()


def _scouted_step_error(there: Workload, wide: Workload) -> float:
    """A refresh, then a fast step with its extra key. The reference takes the kernel's picks."""
    config, heads, batch = Config(recent=16, budget=32, scout=32), there.heads, len(there.q)
    shape: dict[str, Any] = {"kv_heads": heads.kv, "head_dim": heads.dim, "v_dim": heads.v_dim}
    empty = ops.Layer.empty(config, pages=0, slots=batch, dtype=there.k.dtype, **shape)
    picks = there.lens.new_empty(batch, heads.kv, config.scouted)

    def step(impl: ModuleType, w: Workload, move: Callable[[Tensor], Tensor], **own: Tensor) -> Any:
        layer = ops.Layer(*(move(x) if torch.is_tensor(x) else x for x in vars(empty).values()))
        layer = replace(layer, k_cache=w.k, v_cache=w.v, key_norms=w.norms, sketch=w.records)
        zeros = torch.zeros_like(w.lens)
        slow = impl.schedule_step(w.lens, zeros, config)
        fast = impl.schedule_step(w.lens, slow.fast_left, config, tokens=zeros, boundaries=w.slow)
        run = partial(impl.layer_step, w.q, None, None, layer, w.table, w.lens)
        run(slow, config, sketch_table=w.groups)
        return run(fast, config, sketch_table=w.groups, **own)

    ours = step(ops, there, lambda x: x.to(there.q.device), picks=picks).cpu()
    return _error("layer_step", ours, step(reference, wide, _widened, given_picks=picks.cpu()))


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return tuple(x for x in result if x is not None) if isinstance(result, tuple) else (result,)


def _error(name: str, ours: Tensor, exact: Tensor) -> float:
    if name in ("select_tokens", "scout_tokens"):  # scores that tie within rounding trade places
        lists = zip(ours.flatten(0, 1).tolist(), exact.flatten(0, 1).tolist(), strict=True)
        places = 1 if name == "select_tokens" else 2 + ours.shape[2] // 10
        return max(len(set(a) ^ set(b)) for a, b in lists) / (2 * places)
    if name == "sketch_tokens":  # a mean that rounds the other way changes a few words
        return float((ours != exact).float().mean()) / 0.02
    if not ours.is_floating_point():
        return 0.0 if torch.equal(ours, exact) else torch.inf
    allowed = max(2 * torch.finfo(ours.dtype).eps, 2e-5) * float(exact.abs().max())
    return float((ours - exact).abs().nan_to_num(torch.inf, torch.inf).max()) / allowed


@cache
def check_once(device: torch.device, dtype: torch.dtype, dim: int, v_dim: int | None) -> None:
    """A small check of the kernels that a model is about to use."""
    wrong = [
        name for name, error in errors(device, dtype, dim, [200, 72], v_dim).items() if error > 1
    ]
    if wrong:
        raise RuntimeError(
            f"sfi_cuda's kernels give wrong results on {_device.describe(device)} for {dtype} "
            f"heads of {dim}: {'; '.join(wrong)}. The model is not patched. Please report this, "
            "with the output of `sfi-cuda check`."
        )
