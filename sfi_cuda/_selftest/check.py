"""Runs every kernel on a device, and compares it with the float64 reference on the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sfi_cuda import ops, reference
from sfi_cuda._native import device as _device
from sfi_cuda._native import kernels
from sfi_cuda._selftest.workload import Heads, Workload, noise
from sfi_cuda.config import Config
from sfi_cuda.reference._scout import scout_scores

# Top-k splits a row of this length among blocks. With a copy for each multiprocessor, a block
# of attention has 66 tiles, and a warp of the scan four records or more.
_LONG_ROW = 8448
_INT8_ERROR = 0.02  # what rounding the activations allows, as a share of the result
# How far below a token that the scout misses one that it takes may be, in deviations of the scores.
# The CPU rounds its weights more coarsely: its gaps reach 0.24, and the emulator's 0.014.
_CPU_SCOUT_GAP, _CUDA_SCOUT_GAP = 0.6, 0.1


def errors(
    device: torch.device, dtype: torch.dtype, dim: int, lengths: list[int], v_dim: int | None = None
) -> dict[str, float]:
    """Each op's largest error, as a share of what rounding explains: above 1 it is wrong."""
    inputs = Workload(Heads(8, 2, dim, v_dim), dtype, lengths, torch.device("cpu"))
    there, wide = inputs.moved(lambda x: x.to(device, copy=True)), inputs.moved(_widened)
    result = {"layer_step:scouted": _scouted_step_error(there, wide)}
    actual, exact = there.calls(ops), wide.calls(reference)
    for name, call in actual.items():
        if name == "scout_tokens":
            result[name] = _picks_error(call.run(), wide)
            continue
        pairs = zip(_as_tuple(call.run()), _as_tuple(exact[name].run()), strict=True)
        result[name] = max(_error(name, ours.cpu(), theirs) for ours, theirs in pairs)
    for name, error in _long_errors(device, dtype, Heads(4, 1, dim, v_dim)).items():
        result[name] = max(result[name], error)
    ops.check_faults()
    return result


def worst(errors: Iterable[float]) -> float:
    """NaN counts as infinite, since `max` and every comparison would let it pass."""
    return max(math.inf if math.isnan(error) else error for error in errors)


def fp8_error(
    device: torch.device, dtype: torch.dtype, dim: int, v_dim: int | None = None
) -> float:
    """The same for a dense step over an fp8 cache, in copies of one long row."""
    config, heads = Config(budget=None, cache_dtype="fp8"), Heads(4, 1, dim, v_dim)
    random, copies = torch.Generator().manual_seed(0), _device.multiprocessors(device)
    q = 2 * noise((1, 1, heads.q, dim), dtype, random)
    k, v = noise((2, 1, _LONG_ROW, 1, dim), dtype, random)
    table = torch.arange(_LONG_ROW // ops.SKETCH_TOKENS, dtype=torch.int32)[None]
    lens = torch.tensor([_LONG_ROW], dtype=torch.int32)
    shape: dict[str, Any] = {"kv_heads": 1, "head_dim": dim, "v_dim": v_dim, "dtype": dtype}
    layer = ops.Layer.empty(config, pages=table.numel(), slots=copies, device=device, **shape)
    assert layer.exact_keys is not None
    exact = ops.Layer(
        *(
            _widened(x[:1] if x is layer.exact_keys else x) if torch.is_tensor(x) else x
            for x in vars(layer).values()
        )
    )
    wanted = reference.layer_step(
        q.double(), k.double(), None if v_dim else v.double(), exact, table, lens, None, config
    )
    q, k, v, table, lens = (x.to(device) for x in (q, k, v, table, lens))
    ops.layer_step(None, k, None if v_dim else v, layer, table, lens, None, config, attend=False)
    layer.exact_keys[1:] = layer.exact_keys[0]
    q, table, lens = (x.repeat_interleave(copies, 0) for x in (q, table, lens))
    out = ops.layer_step(q, None, None, layer, table, lens, None, config)
    ops.check_faults()
    assert out is not None
    assert wanted is not None
    # CUDA's products are bf16's, whatever the dtype.
    return _error("", out.cpu().bfloat16(), wanted)


def linear_error(dtype: torch.dtype, rows: int) -> float:
    """The same for the CPU's linear layers, with each format of weights."""
    random = torch.Generator().manual_seed(rows)
    shapes = ((rows, 203), (37, 203), (37,))
    x, weight, bias = (torch.randn(shape, generator=random).to(dtype) for shape in shapes)
    integers, scale = (weight * 16).to(torch.int8), torch.rand(37, 1, generator=random)
    wanted = x.double() @ (integers * scale.double()).T + bias
    dynamic = kernels._linear(x, integers, bias, scale, True)
    return max(
        float((dynamic - wanted).norm().nan_to_num(torch.inf) / wanted.norm()) / _INT8_ERROR,
        _error("", kernels._linear(x, integers, bias, scale), wanted),
        _error("", kernels._linear(x, weight, bias, None), x.double() @ weight.double().T + bias),
    )


def _long_errors(device: torch.device, dtype: torch.dtype, heads: Heads) -> dict[str, float]:
    """Copies of one long row: so many that each block's pipeline of copies wraps around."""
    row = Workload(heads, dtype, [_LONG_ROW], torch.device("cpu"))
    wide, copies = row.moved(_widened), _device.multiprocessors(device)
    there = row.moved(lambda x: x.to(device))
    q, table, lens, groups, start = (
        x.repeat_interleave(copies, 0)
        for x in (there.q, there.table, there.lens, there.groups, there.start)
    )
    out = ops.dense_decode(q, there.k, there.v, table, lens)[0].cpu()
    sketch, size = ops.Sketch(there.records, groups), row.config.selected
    picks = ops.scout_tokens(q, there.k, table, lens, sketch, start, size)
    best = ops.topk_blocks(there.scores, there.lens, size).cpu()
    return {
        "layer_step:scouted": _scouted_step_error(there, wide),
        "dense_decode": _error("", out, reference.dense_decode(wide.q, *wide.cache)[0]),
        "scout_tokens": max(_picks_error(x[None], wide) for x in picks.unique(dim=0)),
        "topk_blocks": _error("", best, reference.topk_blocks(wide.scores, wide.lens, size)),
    }


def _picks_error(picks: Tensor, wide: Workload) -> float:
    """Rounding may swap tokens near the threshold, so a pick is judged by its distance from it."""
    sketch, gaps = ops.Sketch(wide.records, wide.groups), [0.0]
    rows = scout_scores(wide.q, wide.k, wide.table, wide.lens, sketch, wide.start)
    allowed = _CUDA_SCOUT_GAP if _device.is_async_device(picks) else _CPU_SCOUT_GAP
    for lists, heads in zip(picks.cpu(), rows, strict=True):
        for chosen, scores in zip(lists, heads, strict=True):
            is_chosen = torch.isin(torch.arange(len(scores)), chosen)
            if not torch.equal(is_chosen.nonzero().flatten().int(), chosen):
                return torch.inf
            gap = (scores[~is_chosen].max() - scores[is_chosen].min()) / scores.std()
            gaps.append(float(gap) / allowed)
    return worst(gaps)


def _widened(x: Tensor) -> Tensor:
    return x.cpu().double() if x.is_floating_point() else x.cpu()


def _scouted_step_error(there: Workload, wide: Workload) -> float:
    """A refresh, then a fast step with its extra key. The reference takes the kernel's picks."""
    config, heads, batch = Config(recent=16, budget=32, scout=32), there.heads, len(there.q)
    shape: dict[str, Any] = {"kv_heads": heads.kv, "head_dim": heads.dim, "v_dim": heads.v_dim}
    empty = ops.Layer.empty(config, pages=0, slots=batch, dtype=there.k.dtype, **shape)
    picks = there.lens.new_empty(batch, heads.kv, config.scouted)

    def refreshed(impl: ModuleType, w: Workload, move: Callable[[Tensor], Tensor]) -> Any:
        layer = ops.Layer(*(move(x) if torch.is_tensor(x) else x for x in vars(empty).values()))
        layer = replace(layer, k_cache=w.k, v_cache=w.v, key_norms=w.norms, sketch=w.records)
        zeros = torch.zeros_like(w.lens)
        slow = impl.schedule_step(w.lens, zeros, config)
        fast = impl.schedule_step(w.lens, slow.fast_left, config, tokens=zeros, boundaries=w.slow)
        rest = (layer, w.table, w.lens)
        impl.layer_step(w.q, None, None, *rest, slow, config, sketch_table=w.groups)
        return lambda k, v, **own: impl.layer_step(
            w.q, k, v, *rest, fast, config, sketch_table=w.groups, **own
        )

    there = there.moved(torch.clone)
    fast_step = refreshed(ops, there, lambda x: x.to(there.q.device))
    ours = fast_step(*_take_last_tokens(there, config.recent), picks=picks).cpu()
    # The reference reads the records that the step has built again, which may round otherwise.
    rebuilt = _error("sketch_tokens", there.records.cpu(), wide.records)
    wide = wide.moved(lambda x: there.records.cpu() if x is wide.records else x)
    exact = refreshed(reference, wide, _widened)(None, None, given_picks=picks.cpu())
    return max(rebuilt, _error("layer_step", ours, exact))


def _take_last_tokens(w: Workload, recent: int) -> list[Tensor | None]:
    """Erases each row's last K and V, and the record that storing them builds. Returns them."""
    rows, last, size = torch.arange(len(w.q), device=w.q.device), w.lens.long() - 1, w.k.shape[1]
    is_built = last % ops.SKETCH_TOKENS >= recent
    w.records[w.groups[rows, last // ops.SKETCH_TOKENS][is_built]] = 0
    place, tokens = (w.table[rows, last // size], last % size), list[Tensor | None]()
    for pool in (w.k, w.v):
        tokens.append(pool[place][:, None] if isinstance(pool, Tensor) else None)
        if isinstance(pool, Tensor):
            pool[place] = torch.nan
    return tokens


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return tuple(x for x in result if x is not None) if isinstance(result, tuple) else (result,)


def _error(name: str, ours: Tensor, exact: Tensor) -> float:
    if name == "select_tokens":  # scores that tie within rounding trade places
        lists = zip(ours.flatten(0, 1).tolist(), exact.flatten(0, 1).tolist(), strict=True)
        return max(len(set(a) ^ set(b)) for a, b in lists) / 2
    if name == "sketch_tokens":  # a mean that rounds the other way changes a few words
        return float((ours != exact).float().mean()) / 0.02
    if not ours.is_floating_point():
        return 0.0 if torch.equal(ours, exact) else torch.inf
    allowed = max(2 * torch.finfo(ours.dtype).eps, 2e-5) * float(exact.abs().max())
    return float((ours - exact).abs().nan_to_num(torch.inf, torch.inf).max()) / allowed


@cache
def check_once(
    device: torch.device, dtype: torch.dtype, dim: int, v_dim: int | None, is_fp8: bool
) -> None:
    """A small check of the kernels that a model is about to use."""
    wrong = [
        name for name, error in errors(device, dtype, dim, [200, 72], v_dim).items() if error > 1
    ]
    if is_fp8 and fp8_error(device, dtype, dim, v_dim) > 1:
        wrong.append("layer_step:fp8")
    if wrong:
        raise RuntimeError(
            f"sfi_cuda's kernels give wrong results on {_device.describe(device)} for {dtype} "
            f"heads of {dim}: {'; '.join(wrong)}. The model is not patched. Please report this, "
            "with the output of `sfi-cuda check`."
        )
