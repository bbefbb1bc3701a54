import pytest
import torch
from cases import DTYPES, Case, exactly
from tolerances import assert_as_accurate, assert_evidence, assert_lse

from sfi_cuda import reference


def check(backend, case, form, v_dim, *args, **options):
    """The reference sees MLA as plain attention whose values are a slice of the keys."""
    rows = (case.table, case.lens)
    op = getattr(backend.ops, f"mla_{form}_decode")
    actual = op(case.q, case.k[:, :, 0], *rows, v_dim, *args, **options)
    plain = (case.q, case.k, case.k[..., :v_dim], *rows, *args)
    exact = exactly(f"{form}_decode", *plain, **options)
    same_dtype = getattr(reference, f"{form}_decode")(*plain, **options)
    assert_as_accurate(actual[0], exact[0], same_dtype[0])
    assert_lse(actual[1], exact[1])
    if form == "scored":
        assert_evidence(actual[2], exact[2])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("latent", "rope", "heads", "q_len", "lengths"),
    [
        (512, 64, 16, 1, [1100, 0, 45]),
        (512, 64, 128, 1, [70]),
        (256, 32, 40, 2, [150, 1]),
        (32, 16, 3, 1, [90]),
        (272, 0, 20, 1, [50]),
    ],
)
def test_every_form(backend, dtype, latent, rope, heads, q_len, lengths):
    case = Case(lengths, heads=1, group=heads, dim=latent + rope, q_len=q_len, dtype=dtype)
    start = case.window(20)
    indices = case.indices(25, below=start)
    check(backend, case, "dense", latent, scale=0.05)
    check(backend, case, "scored", latent, 2, 20)
    check(backend, case, "sparse", latent, indices, start)

    packed = backend.ops.pack_tokens(case.k, latent, case.table, case.lens, indices)
    assert packed.v is None
    torch.testing.assert_close(packed.k, case.packed(indices).k, atol=0, rtol=0, equal_nan=True)
    check(backend, case, "sparse", latent, None, start, packed=packed)


def test_append(backend):
    case, new = Case([40, 3], heads=1, dim=576), torch.randn(2, 5, 1, 576).bfloat16()
    keys, norms, rows = case.k.clone(), case.norms.clone(), (case.table, case.lens)
    reference.append_tokens(new, None, keys, 512, *rows, key_norms=norms)
    backend.ops.append_tokens(new, None, case.k, 512, *rows, key_norms=case.norms)
    torch.testing.assert_close((case.k, case.norms), (keys, norms), equal_nan=True)


@pytest.mark.parametrize(
    ("dim", "v_dim", "message"),
    [(576, 528, "v_dim is 528"), (64, 80, "v_dim is 80"), (64, 0, "v_dim"), (592, 512, "592")],
)
def test_impossible_sizes(backend, dim, v_dim, message):
    case = Case([9], heads=1, dim=dim)
    with pytest.raises(ValueError, match=message):
        backend.ops.mla_dense_decode(case.q, case.k[:, :, 0], case.table, case.lens, v_dim)
