"""Runs every kernel on a device, and compares it with the float64 reference on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sfi_cuda import _device, ops, reference
from sfi_cuda.config import Config

_PAGE_SIZE = 16


class Workload:
    """Random inputs for every op: two rows or more, on shuffled pages."""

    def __init__(
        self,
        dtype: torch.dtype,
        dim: int,
        lengths: list[int],
        heads: int,
        device: torch.device,
        v_dim: int | None = None,
    ) -> None:
        random = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=random, dtype=dtype, device=device)

        batch, pages = len(lengths), -(-max(lengths) // _PAGE_SIZE)
        self.config = c = Config(recent=16, budget=min(lengths) // 8, scout=0)
        self.q = 2 * normal(batch, 1, 4 * heads, dim)
        self.k, self.v = normal(2, batch * pages, _PAGE_SIZE, heads, dim)
        self.v_dim = v_dim
        self.new = normal(batch, 3, heads, dim)
        order = torch.randperm(batch * pages, generator=random, device=device)
        self.table = order.view(batch, pages).int()
        self.lens = torch.tensor(lengths, dtype=torch.int32, device=device)
        self.start = self.lens - c.recent
        self.slow = torch.arange(batch, device=device) == 0
        self.norms = self.k.float().norm(dim=3)
        self.scores = normal(batch, heads, pages * _PAGE_SIZE).float().softmax(2)
        places = normal(batch, heads, min(lengths) - c.recent).float().topk(min(lengths) // 8)
        self.indices = places.indices.sort().values.int()
        k, v = normal(2, batch, heads, min(lengths) // 8, dim).transpose(2, 3)
        self.packed = ops.Packed(
            k, None if v_dim else v, torch.full_like(self.indices[..., 0], k.shape[1])
        )
        groups = -(-pages * _PAGE_SIZE // ops.SKETCH_TOKENS)
        self.groups = torch.arange(batch * groups, device=device).int().view(batch, groups)
        self.records = self.groups.new_zeros(batch * groups, heads, ops.sketch_words(dim))
        ops.sketch_tokens(self.k, self.table, self.lens, ops.Sketch(self.records, self.groups))

    def moved(self, move: Callable[[Tensor], Tensor]) -> Workload:
        new = object.__new__(Workload)
        vars(new).update(
            {k: move(x) if isinstance(x, Tensor) else x for k, x in vars(self).items()}
        )
        k, v, lens = self.packed
        new.packed = ops.Packed(move(k), None if v is None else move(v), move(lens))
        return new

    def calls(self, impl: ModuleType) -> dict[str, tuple[Callable[[], Any], int]]:
        """Each op of `impl`, which is `ops` or `reference`, and the bytes that it must read."""
        c, q, rows = self.config, self.q, (self.table, self.lens)
        kv, start = (self.k, self.v_dim or self.v, *rows), self.start
        token = (1 if self.v_dim else 2) * self.k[0, 0].nbytes
        dense, kept = int(self.lens.sum()) * token, len(q) * self.indices.shape[2] * token
        fast = kept + len(q) * c.recent * token
        mixed = int(self.lens[0]) * token + fast - fast // len(q)
        scores = self.scores.clone()

        def mixed_step() -> tuple[Tensor, ...]:
            lists = (self.indices, start, self.slow, scores)
            return *impl.mixed_decode(q, *kv, *lists, c.sink, c.recent), scores

        def append() -> tuple[Tensor, ...]:
            impl.append_tokens(
                self.new, None if self.v_dim else self.new, *kv, key_norms=self.norms
            )
            return self.k, self.v, self.norms

        def select() -> Tensor:
            indices: Tensor = impl.select_tokens(self.scores, self.norms, *rows, c)
            return indices

        sketch = ops.Sketch(self.records, self.groups)
        fresh = ops.Sketch(torch.zeros_like(self.records), self.groups)

        def build() -> Tensor:
            impl.sketch_tokens(self.k, *rows, fresh)
            return fresh.records

        return {
            "dense_decode": (lambda: impl.dense_decode(q, *kv), dense),
            "scored_decode": (lambda: impl.scored_decode(q, *kv, c.sink, c.recent), dense),
            "sparse_decode, indices": (
                lambda: impl.sparse_decode(q, *kv, self.indices, start),
                fast,
            ),
            "sparse_decode, packed": (
                lambda: impl.sparse_decode(q, *kv, None, start, packed=self.packed),
                fast,
            ),
            "mixed_decode": (mixed_step, mixed),
            "select_tokens": (select, 2 * self.scores.nbytes),
            "topk_blocks": (
                lambda: impl.topk_blocks(self.scores, self.lens, c.budget),
                scores.nbytes,
            ),
            "pack_tokens": (lambda: impl.pack_tokens(*kv, self.indices), kept),
            "sketch_tokens": (build, int(self.lens.sum()) * self.k[0, 0].nbytes),
            "scout_tokens": (
                lambda: impl.scout_tokens(q, self.k, *rows, sketch, start, c.selected),
                self.records.nbytes,
            ),
            "append_tokens": (append, 2 * self.new.nbytes),
        }


def errors(
    device: torch.device, dtype: torch.dtype, dim: int, lengths: list[int], v_dim: int | None = None
) -> dict[str, float]:
    """Each op's largest error, as a share of what rounding explains: above 1 it is wrong."""
    inputs = Workload(dtype, dim, lengths, 2, torch.device("cpu"), v_dim)
    actual = inputs.moved(lambda x: x.to(device, copy=True)).calls(ops)
    exact = inputs.moved(lambda x: x.double() if x.is_floating_point() else x).calls(reference)
    result = {}
    for name, (call, _) in actual.items():
        pairs = zip(_as_tuple(call()), _as_tuple(exact[name][0]()), strict=True)
        result[name] = max(_error(name, ours.cpu(), theirs) for ours, theirs in pairs)
    ops.check_faults()
    return result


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
