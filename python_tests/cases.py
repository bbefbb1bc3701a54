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
        v_head_dim=None,
    ):
        self.lengths, self.heads = lengths, heads
        batch, needs = len(lengths), [-(-n // page_size) for n in lengths]
        pages = sum(needs) + 2
        self.k, self.v = pools(pages, page_size, heads, dim, dtype, layout)
        if v_head_dim:
            self.v = pools(pages, page_size, heads, v_head_dim, dtype, layout)[1]
        self.norms = torch.full((pages, page_size, heads), torch.nan)
        self.table = torch.full((batch, max(needs) + 1), -1, dtype=torch.int32)
        free = torch.randperm(pages - 1, dtype=torch.int32) + 1  # page 0 stays NaN
        for row, taken in zip(self.table, free[: sum(needs)].split(needs), strict=True):
            row[: len(taken)] = taken
        self.lens = ints(lengths)
        k, v = torch.randn(2, batch, max(lengths), heads, dim).to(dtype)
        if v_head_dim:
            v = torch.randn(*v.shape[:3], v_head_dim).to(dtype)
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


class Fp8Case(Case):
    """Each token has a size of its own. CUDA rounds queries to bf16, so they start as that."""

    def __init__(self, lengths, dtype=torch.bfloat16, v_dim=None, head_major=True, **options):
        super().__init__(lengths, **options)
        self.q = self.q.to(dtype).bfloat16().to(dtype)
        self.codes, scales = [], []
        for pool in (self.k,) if v_dim else (self.k, self.v):
            codes, own = reference.quantize(pool * (0.2 + torch.rand(*pool.shape[:3], 1)))
            self.codes.append(torch.empty_like(pool, dtype=codes.dtype).copy_(codes))
            scales.append(own)
        self.scales = torch.stack(scales, 3)
        if head_major:
            self.scales = self.scales.transpose(1, 2).contiguous().transpose(1, 2)
        held = [
            reference.dequantize(*pair) for pair in zip(self.codes, map(widen, scales), strict=True)
        ]
        self.k, self.v = held[0], v_dim or held[1]
        self.stored = (self.codes[0], v_dim or self.codes[1], self.table, self.lens)

    def check(self, backend, name, *args, ours=None, theirs=None, **options):
        actual = getattr(backend.ops, name)(
            self.q, *self.stored, *args, scales=self.scales, **options, **ours or {}
        )
        exact = exactly(name, *self.args, *args, **options, **theirs or {})
        # The CPU computes in fp32. CUDA's products are bf16's, whatever the dtype of q.
        dtype = torch.bfloat16 if backend.defers_errors else self.q.dtype

        def narrow(x):
            if isinstance(x, ops.Packed):
                return ops.Packed(*map(narrow, x))
            return x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x

        given = {key: narrow(x) for key, x in (theirs or {}).items()}
        plain = getattr(reference, name)(*map(narrow, self.args), *args, **options, **given)
        assert_as_accurate(actual[0], exact[0], plain[0].to(self.q.dtype))
        assert_lse(actual[1], exact[1])
        if name == "scored_decode":
            assert_evidence(actual[2], exact[2])

    def check_every_form(self, backend, n=40, **options):
        self.check(backend, "dense_decode", **options)
        self.check(backend, "scored_decode", 3, 20, **options)
        start = self.window(20)
        self.check(backend, "sparse_decode", self.indices(n), start, **options)
        indices = self.indices(n, below=start)
        packed_scales = torch.full((len(self.lens), n, *self.scales.shape[2:]), torch.nan)
        own = {"scales": self.scales, "packed_scales": packed_scales}
        ours = {
            "packed": backend.ops.pack_tokens(*self.stored, indices, **own),
            "packed_scales": packed_scales,
        }
        theirs = {"packed": reference.pack_tokens(*self.cache, indices)}
        self.check(backend, "sparse_decode", None, start, ours=ours, theirs=theirs, **options)
