"""The CPU's linear kernel, on every instruction set."""

import pytest
import torch
from backends import BACKENDS, Cpu, among_poison, poison
from hypothesis import given
from hypothesis import strategies as st
from tolerances import assert_as_accurate
from torch.nn.functional import linear

from sfi_cuda._native import kernels

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=[x for x in BACKENDS if isinstance(x, Cpu)], ids=str, autouse=True)
def isa(request):
    with request.param.active():
        yield


def check(rows, inputs, outputs, dtype, has_bias, is_int8):
    x = among_poison(torch.randn(rows, inputs).to(dtype))
    bias = among_poison(torch.randn(outputs).to(dtype)) if has_bias else None
    weight, scale = among_poison(torch.randn(outputs, inputs).to(dtype)), None
    meant = weight.double()
    if is_int8:
        weight = among_poison(torch.randint(-128, 128, weight.shape, dtype=torch.int8))
        scale = among_poison(torch.rand(outputs, 1) / 64)
        meant = weight.double() * scale
    exact = linear(x.double(), meant, bias.double() if has_bias else None)
    plain = linear(x, meant.to(dtype), bias)
    poison(torch.empty_like(plain))  # The allocator hands this memory out again.
    assert_as_accurate(kernels._linear(x, weight, bias, scale), exact, plain)


@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 7, 16, 17, 70])
def test_layers_of_a_real_size(rows, dtype, is_int8):
    check(rows, 2051, 1203, dtype, True, is_int8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(st.integers(1, 60), st.integers(1, 200), st.integers(1, 140), st.booleans(), st.booleans())
def test_odd_sizes(dtype, rows, inputs, outputs, has_bias, is_int8):
    torch.manual_seed(inputs)
    check(rows, inputs, outputs, dtype, has_bias, is_int8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_several_slabs_of_rows(dtype):
    check(801, 530, 150, dtype, True, False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 17])
def test_a_row_depends_neither_on_threads_nor_on_other_rows(dtype, rows):
    x, weight = torch.randn(7, rows, 1000).to(dtype), torch.randn(1501, 1000).to(dtype)
    x[2, 0, 5] = torch.nan
    threads = torch.get_num_threads()
    together = kernels._linear(x, weight, None, None)
    try:
        torch.set_num_threads(5)
        alone = torch.stack([kernels._linear(row, weight, None, None) for row in x])
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(together, alone, rtol=0, atol=0, equal_nan=True)
    assert together.isnan().flatten(1).any(1).nonzero().tolist() == [[2]]


def test_strided_rows():
    x, weight = torch.randn(40, 2, 3).permute(2, 1, 0), torch.randn(9, 40)
    torch.testing.assert_close(kernels._linear(x, weight, None, None), linear(x, weight))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("x", torch.ones(2, 8).double()),
        ("x", torch.ones(0, 8)),
        ("x", torch.ones(2, 8, device="meta")),
        ("weight", torch.ones(3, 7)),
        ("weight", torch.ones(8, 3).T),
        ("weight", torch.ones(3, 8).half()),
        ("weight", torch.ones(3, 8, dtype=torch.int8)),
        ("weight", torch.ones(3, 8, device="meta")),
        ("bias", torch.ones(2)),
        ("bias", torch.ones(3).half()),
    ],
)
def test_bad_input_is_named(name, wrong):
    right = {"x": torch.ones(2, 8), "weight": torch.ones(3, 8), "bias": None, "scale": None}
    with pytest.raises(ValueError, match=f"^{name} must"):
        kernels._linear(**right | {name: wrong})
