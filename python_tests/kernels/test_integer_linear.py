"""The CPU's linear kernel with int8 activations. Instruction sets that this processor lacks are
emulated."""

import ctypes
import platform
import subprocess
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
from backends import Cpu, among_poison, poison
from hypothesis import given
from hypothesis import strategies as st
from tolerances import assert_as_accurate
from torch.nn.functional import linear, pad

from sfi_cuda import _C
from sfi_cuda._native import kernels

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
NATIVE = _C.available_isas()
EMULATED = ["avx512_vnni", "avx512", "avx2_vnni"] if platform.machine() == "x86_64" else []


class Kernel(NamedTuple):
    run: Any
    lanes: int
    has_vnni: bool


def emulated(isa, lanes, folder):
    source = Path(__file__).with_name("emulated_linear.cpp")
    csrc, library = source.parents[2] / "csrc", folder / "emulated.so"
    flags = [
        f"-I{csrc}",
        f"-I{csrc}/include",
        f"-DSFI_LANES={lanes}",
        "-std=c++17",
        "-w",
        "-march=x86-64",
    ]
    flags += ["-DSFI_VNNI"] * ("vnni" in isa) + ["-Wno-psabi", "-fno-strict-aliasing", "-Og"]
    subprocess.run(["c++", "-shared", "-fPIC", *flags, source, "-o", library], check=True)
    native = ctypes.CDLL(library).run

    def run(x, weight, bias, scale):
        out = poison(x.new_empty(len(x), len(weight)))
        arrays = (None if t is None else t.data_ptr() for t in (x, weight, scale, bias, out))
        dtype = _C.DTYPES[str(x.dtype).removeprefix("torch.")]
        native(dtype, *x.shape, len(weight), *map(ctypes.c_void_p, arrays))
        return out

    return run


@pytest.fixture(scope="module", params=dict.fromkeys([*NATIVE, *EMULATED]))
def kernel(request, tmp_path_factory):
    isa = request.param
    lanes = 16 if "avx512" in isa else 8 if "avx2" in isa else 4
    if isa not in NATIVE:
        return Kernel(emulated(isa, lanes, tmp_path_factory.mktemp(isa)), lanes, "vnni" in isa)

    def run(*tensors):
        poison(tensors[0].new_empty(len(tensors[0]), len(tensors[1])))  # It is handed out again.
        with Cpu(isa).active():
            return kernels._linear(*tensors, True)

    return Kernel(run, lanes, "vnni" in isa or isa == "avx512_bf16")


def rounded(x, kernel):
    """In float64. A group is a lane's four channels in each vector of a block."""
    shape = (8 if kernel.has_vnni else 4, kernel.lanes, 2, 2)
    groups = pad(x.float(), (0, -x.shape[1] % prod(shape))).view(len(x), -1, *shape)
    step, tiny = groups.abs().amax((2, 5), keepdim=True) / 127, torch.finfo().tiny
    if kernel.has_vnni:
        step = step.amax(4, keepdim=True).clamp(min=tiny)
    else:  # Each half has its own step, with which its pairs and its sum fit in 16 bits.
        step = step.maximum(groups.sum(5, keepdim=True).abs().amax(2, keepdim=True) / 127)
        step = step.maximum(sum(groups.abs().sum(5, keepdim=True).split(1, 2)) / 251)
        unit = (step.amax(4, keepdim=True) / 16384).clamp(min=tiny)
        step = ((step / unit).round() + 1) * unit
    return ((groups / step).round().double() * step).flatten(1)[:, : x.shape[1]]


def check(kernel, x, outputs, has_bias=True, weight=None):
    if weight is None:
        weight = torch.randint(-128, 128, (outputs, x.shape[1]), dtype=torch.int8)
    bias = among_poison(torch.randn(outputs).to(x.dtype)) if has_bias else None
    scale = among_poison(torch.rand(outputs, 1) / 64)
    meant = rounded(x, kernel), weight.double() * scale
    exact = linear(*meant, bias.double() if has_bias else None)
    plain = linear(*(t.to(x.dtype) for t in meant), bias)
    assert_as_accurate(kernel.run(among_poison(x), among_poison(weight), bias, scale), exact, plain)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 7, 16, 17, 50, 70])
def test_rows_of_several_blocks(kernel, rows, dtype):
    check(kernel, torch.randn(rows, 2151).to(dtype), 141)


@given(st.sampled_from(DTYPES), st.integers(1, 60), st.integers(1, 700), st.integers(1, 140))
def test_odd_sizes(kernel, dtype, rows, inputs, outputs):
    torch.manual_seed(inputs)
    check(kernel, torch.randn(rows, inputs).to(dtype), outputs, has_bias=outputs % 2)


def test_several_slabs_of_rows(kernel):
    check(kernel, torch.randn(801, 530), 70)


@pytest.mark.parametrize("rows", [16, 64])
@pytest.mark.parametrize("share", [0.1, 0.3, 1])
def test_the_largest_products_neither_saturate_nor_overflow(kernel, rows, share):
    """All products of a row have one sign, and its numbers are nearly equal or zero."""
    x = (1 + torch.rand(rows, 1024) / 50) * (torch.rand(rows, 1024) < share)
    x[::2] *= -1
    check(kernel, x, 2, weight=torch.tensor([[-128], [127]], dtype=torch.int8).repeat(1, 1024))


@pytest.mark.parametrize("rows", [4, 20])
def test_an_outlier_spoils_only_its_group(kernel, rows):
    x, weight = torch.randn(rows, 2048), torch.randint(-128, 128, (50, 2048), dtype=torch.int8)
    x[:, 77], weight[:, 77] = 1e4, 0  # With one scale for a token, all else would round to 0.
    exact = x @ weight.T.float()
    assert (kernel.run(x, weight, None, torch.ones(50)) - exact).norm() < 0.2 * exact.norm()


@pytest.mark.parametrize("rows", [6, 20])
def test_unusual_rows_keep_to_themselves(kernel, rows):
    x, weight = torch.randn(rows, 600), torch.randint(-128, 128, (9, 600), dtype=torch.int8)
    usual = kernel.run(x, weight, None, torch.ones(9))
    x[0, 599], x[1, 3], x[2], x[3] = torch.nan, torch.inf, 0, 1e-44
    out = kernel.run(x, weight, None, torch.ones(9))
    assert out[:2].isnan().all()
    assert not out[2:4].any()
    assert torch.equal(out[4:], usual[4:])


def test_it_needs_int8_weights():
    with pytest.raises(ValueError, match=r"^scale must"):
        kernels._linear(torch.ones(2, 8), torch.ones(3, 8), None, None, True)
