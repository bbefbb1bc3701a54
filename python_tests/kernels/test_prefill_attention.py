"""The CPU's attention kernel for prompts, on every instruction set."""

import pytest
import torch
from backends import BACKENDS, Cpu, poison
from hypothesis import given
from hypothesis import strategies as st
from tolerances import assert_as_accurate

from sfi_cuda._native import kernels

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
PAGE = 48


@pytest.fixture(params=[x for x in BACKENDS if isinstance(x, Cpu)], ids=str, autouse=True)
def isa(request):
    with request.param.active():
        yield


def attention(q, k, v, seen, scale, softcap, sinks):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    logits = q @ k.mT * scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits.masked_fill(torch.arange(k.shape[2]) >= seen[:, None], -torch.inf)
    sinks = torch.full((q.shape[1],), -1e4) if sinks is None else sinks
    sinks = sinks.to(q.dtype)[:, None, None].expand(*q.shape[:3], 1)
    return torch.cat([logits, sinks], 3).softmax(3)[..., :-1] @ v


def paged(tokens, table):
    """[batch, heads, n, dim] in shuffled pages, with NaN in every slot and channel to spare."""
    _, heads, n, dim = tokens.shape
    pages = poison(torch.empty(table.numel() + 1, PAGE, heads, dim + 3 * (dim > 2)))
    j = torch.arange(n)
    pages[table[:, j // PAGE], j % PAGE, :, :dim] = tokens.transpose(1, 2).float()
    return pages.to(tokens.dtype)


def arguments(dtype, heads, dims, real, cached, feature="plain"):
    """The kernel's arguments, and the keys and values that they stand for."""
    (q_heads, kv_heads), seen = heads, torch.tensor(real).cumsum(0).int()
    q = torch.randn(2, len(real), q_heads, dims[0]).to(dtype)
    k, v = (torch.randn(2, kv_heads, cached + int(seen[-1]), dim).to(dtype) for dim in dims)
    is_mla = "mla" in feature
    v = k[..., : dims[1]] if is_mla else v
    table = torch.randperm(2 * (cached // PAGE + 1)).view(2, -1).int()
    old, scales = [x[:, :, :cached] for x in (k, v)[: 2 - is_mla]], None
    if "fp8" in feature:
        factors = [x.float().abs().amax(3, keepdim=True) / 448 for x in old]
        codes = [(x / f).clamp(-448, 448) for x, f in zip(old, factors, strict=True)]
        codes = [x.where(x.abs() >= 2**-6, 0).to(torch.float8_e4m3fn) for x in codes]
        for x, code, factor in zip(old, codes, factors, strict=True):
            x.copy_(code.float() * factor)
        old, scales = codes, paged(torch.cat(factors, 3), table)
    caches = [paged(x, table) for x in old] + [None] * is_mla
    return {
        "q": q,
        "k": k[:, :, cached:].transpose(1, 2),
        "v": v[:, :, cached:].transpose(1, 2),
        "seen": seen,
        "k_cache": caches[0],
        "v_cache": caches[1],
        "scales": scales,
        "block_table": table,
        "seq_lens": torch.tensor([cached] * 2, dtype=torch.int32),
        "scale": 2 * dims[0] ** -0.5,
        "softcap": 3.0 * (feature == "softcap"),
        "sink_logits": torch.randn(q_heads) + 2 if feature == "sinks" else None,
        "out": poison(q.new_empty(*q.shape[:3], dims[1])),
    }, (k, v)


def check(*case):
    a, (k, v) = arguments(*case)
    kernels._prefill_attention(**a)
    q, out = (a[name].transpose(1, 2) for name in ("q", "out"))
    rest = (a["seen"] + a["seq_lens"][0], a["scale"], a["softcap"], a["sink_logits"])
    exact = attention(q.double(), k.double(), v.double(), *rest)
    assert_as_accurate(out, exact, attention(q, k, v, *rest))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("feature", ["plain", "softcap", "sinks", "fp8"])
@pytest.mark.parametrize("cached", [0, 333])
def test_a_chunk_of_several_blocks(dtype, feature, cached):
    check(dtype, (8, 2), (64, 64), [1] * 150, cached, feature)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("feature", ["mla", "mla in fp8"])
def test_mla(dtype, feature):
    check(dtype, (16, 1), (576, 512), [1] * 9, 100, feature)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(
    st.sampled_from([(1, 1), (3, 3), (7, 1), (6, 2)]),
    st.tuples(st.integers(3, 70), st.integers(3, 70)),
    st.lists(st.sampled_from([0, 1, 1, 1, 70]), min_size=1, max_size=40),
    st.sampled_from([0, 1, 47, 64, 130]),
)
def test_odd_sizes_and_padding(dtype, heads, dims, real, cached):
    torch.manual_seed(len(real))
    check(dtype, heads, dims, real, cached)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_threads_change_nothing_and_a_nan_stays_in_its_query(dtype):
    a, _ = arguments(dtype, (4, 1), (32, 32), [1] * 200, 70)
    a["q"][1, 150, 2, 5] = torch.nan
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            kernels._prefill_attention(**a)
            results.append(a["out"].clone())
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert results[0].isnan().any(3).nonzero().tolist() == [[1, 150, 2]]


def test_each_row_has_its_own_cached_tokens():
    a, (k, v) = arguments(torch.float32, (4, 2), (16, 16), [1] * 5, 60)
    a["seq_lens"][1] = 7
    kernels._prefill_attention(**a)
    q, kept = a["q"][1:].transpose(1, 2), [*range(7), *range(60, 65)]
    inputs, rest = (q, k[1:, :, kept], v[1:, :, kept]), (a["seen"] + 7, a["scale"], 0, None)
    exact = attention(*(x.double() for x in inputs), *rest)
    assert_as_accurate(a["out"][1:].transpose(1, 2), exact, attention(*inputs, *rest))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("q", lambda x: x.int()),
        ("k", lambda x: x[..., :8]),
        ("k", lambda x: x.half()),
        ("v", lambda x: x[:, :3]),
        ("v", lambda x: x.mT.contiguous().mT),
        ("seen", lambda x: x + 1),
        ("seen", lambda x: x[:2]),
        ("k_cache", lambda x: None),
        ("k_cache", lambda x: x[..., :8]),
        ("v_cache", lambda x: x[:1]),
        ("block_table", lambda x: x + 9),
        ("seq_lens", lambda x: x + 1000),
        ("seq_lens", lambda x: -x),
        ("seq_lens", lambda x: None),
        ("scale", lambda x: torch.nan),
        ("sink_logits", lambda x: torch.ones(3)),
        ("out", lambda x: x[:1]),
    ],
)
def test_bad_input_is_named_before_anything_is_written(name, spoil):
    a, _ = arguments(torch.float32, (4, 2), (16, 16), [1] * 5, 60)
    with pytest.raises(ValueError, match=f"^{name}"):
        kernels._prefill_attention(**a | {name: spoil(a[name])})
    assert a["out"].isnan().all()
