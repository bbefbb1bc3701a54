import pytest
import torch
from backends import poison
from cases import DTYPES, LAYOUTS, Case, ints
from tolerances import KEY_NORM

from sfi_cuda import ops, reference


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("n", "counts"), [(1, None), (300, None), (20, [20, 0, 3, 0])])
def test_append_writes_its_slots_and_no_others(backend, dtype, layout, n, counts):
    case = Case([600, 17, 5, 0], dim=80, page_size=7, dtype=dtype, layout=layout)
    k, v = torch.randn(2, 4, 2, n, 80).to(dtype).transpose(2, 3)
    counts = counts and ints(counts)
    keys, values, norms = case.k.clone(), case.v.clone(), case.norms.double()
    reference.append_tokens(k, v, keys, values, *case.cache[2:], counts=counts, key_norms=norms)

    backend.ops.append_tokens(k, v, *case.cache, counts=counts, key_norms=case.norms)

    assert_same(case.k, keys)
    assert_same(case.v, values)
    torch.testing.assert_close(case.norms.double(), norms, atol=0, rtol=KEY_NORM, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dim", [48, 128])
def test_pack(backend, dtype, layout, dim):
    case = Case([500, 9, 0], dim=dim, page_size=5, dtype=dtype, layout=layout)
    indices = case.indices(100)
    actual = backend.ops.pack_tokens(*case.cache, indices)
    for ours, theirs in zip(actual, case.packed(indices), strict=True):
        assert_same(ours, theirs)


def test_pack_leaves_other_rows(backend):
    case = Case([90, 90])
    indices = case.indices(20)
    expected = case.packed(indices)
    out = ops.Packed(*(poison(x.clone()) for x in expected))
    backend.ops.pack_tokens(*case.cache, indices, rows=torch.tensor([False, True]), out=out)
    for ours, theirs in zip(out, expected, strict=True):
        assert_same(ours[0], poison(theirs[0]))
        assert_same(ours[1], theirs[1])
