"""Random inputs for every op, to check it on or to time it on."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_cuda import ops
from sfi_cuda._core.free_memory import require_room
from sfi_cuda.config import Config

_PERIOD = 4_194_301  # a prime, so that repeated numbers never make repeated tokens

# In flops: an exponential or a logarithm, and the table look-up and addition that serve four
# channels of a token in the scan, on lanes of one byte.
_FUNCTION, _LOOK_UP = 24, 1


class Heads(NamedTuple):
    q: int
    kv: int
    dim: int
    v_dim: int | None = None
    """For MLA."""


class Call(NamedTuple):
    run: Callable[[], Any]
    bytes: int
    """The bytes that the op must read."""
    flops: int = 0
    """The operations of its matrix products, or as many as its other arithmetic is worth."""


def noise(shape: tuple[int, ...], dtype: torch.dtype, random: torch.Generator) -> Tensor:
    """Normal numbers. Large tensors repeat them, since drawing gigabytes is slow."""
    size = math.prod(shape)
    block = torch.randn(min(size, _PERIOD), generator=random, device=random.device).to(dtype)
    return block.repeat(-(-size // _PERIOD))[:size].view(shape)


class Workload:
    """On shuffled pages. Random keys scatter a selection evenly, the worst case for a gather."""

    def __init__(
        self,
        heads: Heads,
        dtype: torch.dtype,
        lengths: list[int],
        device: torch.device,
        page_size: int = 16,
        head_major: bool = False,
    ) -> None:
        self._random = random = torch.Generator(device).manual_seed(0)
        batch, pages = len(lengths), -(-max(lengths) // page_size)

        require_room(2 * batch * pages * page_size * heads.kv * heads.dim * dtype.itemsize, device)

        def pool() -> Tensor:
            x = noise((batch * pages, page_size, heads.kv, heads.dim), dtype, random)
            return x.view(len(x), heads.kv, page_size, -1).transpose(1, 2) if head_major else x

        self.heads, self.lengths = heads, lengths
        self.q = 2 * noise((batch, 1, heads.q, heads.dim), dtype, random)
        self.k, self.v = pool(), heads.v_dim or pool()
        self.new = noise((batch, 3, heads.kv, heads.dim), dtype, random)
        order = torch.randperm(batch * pages, generator=random, device=device)
        self.table = order.view(batch, pages).int()
        self.lens = torch.tensor(lengths, dtype=torch.int32, device=device)
        self.slow = torch.arange(batch, device=device) == 0
        self.norms = torch.empty_like(self.k[..., 0], dtype=torch.float32)
        self.norms.copy_(torch.linalg.vector_norm(self.k, dim=3))
        self.scores = noise((batch, heads.kv, pages * page_size), torch.float32, random).softmax(2)
        groups = -(-pages * page_size // ops.SKETCH_TOKENS)
        self.groups = torch.arange(batch * groups, device=device).int().view(batch, groups)
        words = ops.sketch_words(heads.dim, Config.fine_sketch)
        self.records = self.groups.new_zeros(batch * groups, heads.kv, words)
        ops.sketch_tokens(self.k, self.table, self.lens, ops.Sketch(self.records, self.groups))
        self._keep(min(lengths) // 8 + 16)

    def keeping(self, tokens: int) -> Workload:
        """The same cache, with fast steps that read this many tokens, the window included."""
        new = copy.copy(self)
        new._keep(tokens)
        return new

    def _keep(self, tokens: int) -> None:
        recent = min(max(tokens // 8, 16), Config.recent)
        self.config = Config(recent=recent, budget=tokens - recent, scout=0)
        self.start = self.lens - recent
        shape = (*self.scores.shape[:2], min(self.lengths) - recent)
        ranks = torch.rand(shape, generator=self._random, device=self._random.device)
        self.indices = ranks.topk(tokens - recent).indices.sort().values.int()
        self.packed = ops.pack_tokens(*self.cache, self.indices)

    @property
    def cache(self) -> tuple[Tensor, Tensor | int, Tensor, Tensor]:
        return self.k, self.v, self.table, self.lens

    def moved(self, move: Callable[[Tensor], Tensor]) -> Workload:
        new = copy.copy(self)
        vars(new).update({k: move(x) for k, x in vars(self).items() if isinstance(x, Tensor)})
        k, v, lens = self.packed
        new.packed = ops.Packed(move(k), None if v is None else move(v), move(lens))
        return new

    def attention_flops(self, tokens: int) -> int:
        heads = self.heads
        return tokens * heads.q * (2 * (heads.dim + (heads.v_dim or heads.dim)) + _FUNCTION)

    def scan_flops(self) -> int:
        return sum(self.lengths) * self.heads.q * self.heads.dim // 4 * _LOOK_UP

    def calls(self, impl: ModuleType) -> dict[str, Call]:
        """Each op of `impl`, which is `ops` or `reference`."""
        c, q, kv, heads, start = self.config, self.q, self.cache, self.heads, self.start
        key, rows, scores = self.k[0, 0].nbytes, kv[2:], self.scores.clone()
        token, fast = key * (1 if heads.v_dim else 2), c.selected + c.recent
        without_sink = dataclasses.replace(c, sink=0)
        sketch = ops.Sketch(self.records, self.groups)
        fresh = ops.Sketch(torch.zeros_like(self.records), self.groups)

        def attention(run: Callable[[], Any], tokens: int) -> Call:
            return Call(run, tokens * token, self.attention_flops(tokens))

        def mixed() -> tuple[Tensor, ...]:
            lists = (self.indices, start, self.slow, scores)
            return *impl.mixed_decode(q, *kv, *lists, c.sink, c.recent), scores

        def append() -> tuple[Tensor | None, ...]:
            v = None if heads.v_dim else self.new
            impl.append_tokens(self.new, v, *kv, key_norms=self.norms)
            return self.k, self.v if isinstance(self.v, Tensor) else None, self.norms

        def build() -> Tensor:
            impl.sketch_tokens(self.k, *rows, fresh)
            return fresh.records

        kept = [
            x if x is None else x.clone()
            for x in (self.indices, self.packed.lens, *self.packed[:2])
        ]
        layer = ops.Layer(self.k, self.v, self.norms, None, *kept)
        plan = ops.Plan(self.slow, ~self.slow, start * ~self.slow, self.lens)
        slots = torch.arange(len(q), dtype=torch.int32, device=q.device)

        def step() -> Tensor:
            k, v = self.new[:, :1], None if heads.v_dim else self.new[:, 1:2]
            out: Tensor = impl.layer_step(q, k, v, layer, *rows, plan, without_sink, slots=slots)
            return out

        tokens = {"tokens": self.table[:, 0] % len(q), "boundaries": self.slow}
        left, total = (~self.slow).int(), sum(self.lengths)
        # Into a buffer that is reused, since the first touch of new memory is slow.
        empty: list[Any] = [x if x is None else torch.empty_like(x) for x in self.packed]
        packed = {"out": ops.Packed(*empty)} if impl is ops else {}
        return {
            "dense_decode": attention(lambda: impl.dense_decode(q, *kv), total),
            "scored_decode": attention(lambda: impl.scored_decode(q, *kv, c.sink, c.recent), total),
            "sparse_decode:packed": attention(
                lambda: impl.sparse_decode(q, *kv, None, start, packed=self.packed), len(q) * fast
            ),
            "sparse_decode:indices": attention(
                lambda: impl.sparse_decode(q, *kv, self.indices, start), len(q) * fast
            ),
            "mixed_decode": attention(mixed, self.lengths[0] + (len(q) - 1) * fast),
            "select_tokens": Call(
                lambda: impl.select_tokens(self.scores, self.norms, *rows, c),
                2 * scores.nbytes,
                5 * _FUNCTION * scores.numel(),
            ),
            "topk_blocks": Call(
                lambda: impl.topk_blocks(self.scores, self.lens, c.budget), scores.nbytes
            ),
            "pack_tokens": Call(
                lambda: impl.pack_tokens(*kv, self.indices, **packed), len(q) * c.selected * token
            ),
            "sketch_tokens": Call(build, total * key, 16 * total * heads.kv * heads.dim),
            "scout_tokens": Call(
                lambda: impl.scout_tokens(q, self.k, *rows, sketch, start, c.selected),
                self.records.nbytes,
                self.scan_flops(),
            ),
            "append_tokens": Call(append, 2 * self.new.nbytes),
            "layer_step": attention(step, self.lengths[0] + (len(q) - 1) * fast),
            "schedule_step": Call(
                lambda: impl.schedule_step(self.lens, left, c, **tokens), 3 * self.lens.nbytes
            ),
        }
