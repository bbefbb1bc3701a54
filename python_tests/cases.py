"""Random paged caches. Pages are shuffled, and every slot that holds no token is NaN."""

import torch
from tolerances import assert_as_accurate, assert_evidence, assert_lse

from sfi_cuda import ops, reference

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
LAYOUTS = ["token-major", "head-major", "interleaved"]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def pools(pages, page_size, heads, dim, dtype, layout):
    shape, order = {
        "token-major": ((2, pages, page_size, heads, dim), (0, 1, 2, 3, 4)),
        "head-major": ((2, pages, heads, page_size, dim), (0, 1, 3, 2, 4)),
        "interleaved": ((pages, page_size, heads, 2, dim), (3, 0, 1, 2, 4)),
    }[layout]
    return torch.full(shape, torch.nan, dtype=dtype).permute(order).unbind()


class Case:
    def __init__(
        self,
        lengths,
        *,
        group=4,
        heads=2,
        dim=64,
        q_len=1,
        page_size=16,
        dtype=torch.bfloat16,
        layout="token-major",
    ):
        self.lengths, self.heads = lengths, heads
        batch, needs = len(lengths), [-(-n // page_size) for n in lengths]
        pages = sum(needs) + 2
        self.k, self.v = pools(pages, page_size, heads, dim, dtype, layout)
        self.norms = torch.full((pages, page_size, heads), torch.nan)
        self.table = torch.full((batch, max(needs) + 1), -1, dtype=torch.int32)
        free = torch.randperm(pages - 1, dtype=torch.int32) + 1  # page 0 stays NaN
        for row, taken in zip(self.table, free[: sum(needs)].split(needs), strict=True):
            row[: len(taken)] = taken
        self.lens = ints(lengths)
        k, v = torch.randn(2, batch, max(lengths), heads, dim).to(dtype)
        reference.append_tokens(k, v, *self.cache, key_norms=self.norms)
        self.q = (2 * torch.randn(batch, q_len, heads * group, dim)).to(dtype)

    @property
    def cache(self):
        return self.k, self.v, self.table, self.lens

    @property
    def args(self):
        return self.q, *self.cache

    def indices(self, n, below=None):
        """Ascending positions; each head has its own number of them."""
        out = torch.full((len(self.lengths), self.heads, n), -1, dtype=torch.int32)
        for b, limit in enumerate(self.lengths if below is None else below.tolist()):
            for h in range(self.heads):
                chosen = torch.randperm(limit)[: max(n - 3 * h, 0)].sort().values
                out[b, h, : len(chosen)] = chosen
        return out

    def window(self, recent):
        return (self.lens - recent).clamp(min=0)

    def packed(self, indices):
        k, v, lens = reference.pack_tokens(*self.cache, indices)
        unused = (indices < 0).transpose(1, 2)[..., None]
        return ops.Packed(k.masked_fill(unused, torch.nan), v.masked_fill(unused, torch.nan), lens)

    def empty_sketch(self, fine=False):
        """Shuffled records of NaN. Groups past a row's length have none."""
        batch, groups = len(self.lengths), -(-self.table.shape[1] * self.k.shape[1] // 128)
        table = torch.randperm(batch * groups, dtype=torch.int32).view(batch, groups)
        table[torch.arange(groups) * 128 >= self.lens[:, None]] = -1
        shape = (batch * groups, self.heads, ops.sketch_words(self.k.shape[3], fine))
        return ops.Sketch(torch.full(shape, -1, dtype=torch.int32), table)

    def sketch(self, fine=False):
        sketch = self.empty_sketch(fine)
        reference.sketch_tokens(self.k.double(), self.table, self.lens, sketch)
        return sketch

    def empty_scores(self):
        shape = (len(self.lengths), self.heads, self.table.shape[1] * self.k.shape[1])
        return torch.full(shape, torch.nan)


def widen(value):
    if isinstance(value, ops.Packed):
        return ops.Packed(*map(widen, value))
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


def exactly(name, *args, **kwargs):
    """The reference in float64."""
    return getattr(reference, name)(*map(widen, args), **{k: widen(v) for k, v in kwargs.items()})


def check_decode(backend, name, *args, **kwargs):
    actual = getattr(backend.ops, name)(*args, **kwargs)
    exact = exactly(name, *args, **kwargs)
    assert_as_accurate(actual[0], exact[0], getattr(reference, name)(*args, **kwargs)[0])
    assert_lse(actual[1], exact[1])
    if name == "scored_decode":
        assert_evidence(actual[2], exact[2])
    return actual
