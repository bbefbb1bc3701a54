import pytest
import torch
from cases import DTYPES, LAYOUTS, Case, check_decode, exactly, ints, widen
from hypothesis import given
from hypothesis import strategies as st
from tolerances import assert_as_accurate, assert_evidence, assert_lse

from sfi_cuda import reference
from sfi_cuda._core.memory import Reservation


def check_every_form(backend, case, sink=3, recent=20, n=40, **options):
    check_decode(backend, "dense_decode", *case.args, **options)
    check_decode(backend, "scored_decode", *case.args, sink, recent, **options)
    start = case.window(recent)
    check_decode(backend, "sparse_decode", *case.args, case.indices(n), start, **options)
    packed = case.packed(case.indices(n, below=start))
    check_decode(backend, "sparse_decode", *case.args, None, start, packed=packed, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_long_and_short_rows(backend, dtype, layout):
    check_every_form(backend, Case([2100, 1, 77, 1024], dtype=dtype, layout=layout), n=1100)


@pytest.mark.parametrize("group", [1, 2, 3, 5, 6, 7, 16, 20])
def test_group_sizes(backend, group):
    check_every_form(backend, Case([150, 33], group=group))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [*range(16, 257, 16), 272, 400, 512])
def test_head_sizes(backend, dim, dtype):
    check_every_form(backend, Case([90], dim=dim, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("dim", "v_head_dim"), [(192, 128), (16, 80), (512, 48), (64, 512)])
def test_keys_and_values_of_different_widths(backend, dim, v_head_dim, dtype):
    check_every_form(backend, Case([150, 3], dim=dim, v_head_dim=v_head_dim, dtype=dtype))


@pytest.mark.parametrize("page_size", [1, 3, 64, 100, 2000])
def test_page_sizes(backend, page_size):
    check_every_form(backend, Case([1100, 64], page_size=page_size))


@pytest.mark.parametrize(("q_len", "group"), [(2, 1), (3, 3), (16, 4), (16, 7)])
def test_queries_are_causal(backend, q_len, group):
    check_every_form(backend, Case([1030, 40, q_len - 1], q_len=q_len, group=group))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_options(backend, dtype):
    case = Case([130, 5, 0], q_len=2, dtype=dtype)
    check_every_form(backend, case, scale=0.3)
    check_every_form(backend, case, softcap=2.0)
    check_every_form(backend, case, softcap=50.0)
    check_every_form(backend, case, sink_logits=3 * torch.randn(8))


@pytest.mark.parametrize("alpha", [0.1, 0.5, 0.8, 1.0])
@pytest.mark.parametrize("q_len", [1, 5])
def test_evidence_exponents(backend, alpha, q_len):
    check_decode(backend, "scored_decode", *Case([300], q_len=q_len).args, 4, 16, alpha=alpha)


def test_evidence_survives_a_sink_that_takes_all_the_attention(backend):
    case = Case([200], group=1)
    case.k[case.table[0, 0], 0] = 8 * case.q[0, 0]  # a logit some 250 above the others
    scores = check_decode(backend, "scored_decode", *case.args, 4, 16)[2]
    torch.testing.assert_close(scores.sum(2), torch.ones(1, 2))


@given(st.data())
def test_random_shapes(backend, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    q_len = data.draw(st.integers(1, 4))
    case = Case(
        data.draw(st.lists(st.integers(0, 300), min_size=1, max_size=4)),
        group=data.draw(st.integers(1, 9)),
        heads=data.draw(st.integers(1, 9)),
        dim=16 * data.draw(st.integers(1, 8)),
        q_len=q_len,
        page_size=data.draw(st.integers(1, 70)),
        dtype=data.draw(st.sampled_from(DTYPES)),
        layout=data.draw(st.sampled_from(LAYOUTS)),
    )
    sink, recent, n = (data.draw(st.integers(low, 70)) for low in (0, q_len, 0))
    check_every_form(backend, case, sink, recent, n)


def test_indices_among_the_queries_are_causal(backend):
    case = Case([50], q_len=8)
    check_decode(backend, "sparse_decode", *case.args, case.indices(50), case.window(2))


def test_mixed_step_reads_three_lists_and_scores_only_slow_rows(backend):
    case = Case([1500, 700, 30, 1200, 0, 900])
    slow = torch.tensor([True, False, False, True, False, False])
    start = case.window(32)
    both = case.indices(120, below=start)
    packed, indices = case.packed(both[..., 0::2]), both[..., 1::2].contiguous()
    lists, scores = (indices, start, slow), case.empty_scores()
    exact_scores = widen(scores)

    out, lse = backend.ops.mixed_decode(*case.args, *lists, scores, 4, 32, packed=packed)

    exact = exactly("mixed_decode", *case.args, *lists, exact_scores, 4, 32, packed=packed)
    plain = reference.mixed_decode(*case.args, *lists, scores.clone(), 4, 32, packed=packed)
    assert_as_accurate(out, exact[0], plain[0])
    assert_lse(lse, exact[1])
    assert_evidence(scores[slow], exact_scores[slow])
    assert scores[~slow].isnan().all()


def test_nan_in_dead_slots_changes_nothing(backend):
    case = Case([70, 1, 33])
    lists = (case.indices(50), case.window(8))

    def results():
        scored = backend.ops.scored_decode(*case.args, 2, 8)
        return *scored, *backend.ops.sparse_decode(*case.args, *lists)

    dirty = results()
    assert case.k[0].isnan().all()
    assert (lists[0] == -1).any()
    case.k.nan_to_num_(0), case.v.nan_to_num_(0)
    assert all(map(torch.equal, dirty, results()))


@pytest.mark.parametrize("cache", ["k", "v"])
def test_nan_in_a_live_token_shows_in_its_head_alone(backend, cache):
    case = Case([70, 70], group=1)
    getattr(case, cache)[case.table[0, 2], 3, 1] = torch.nan
    out, _ = backend.ops.dense_decode(*case.args)
    assert out[0, 0, 1].isnan().all()
    assert out.isnan().sum() == out.shape[3]


def test_rows_that_pad_a_graph_give_zero(backend):
    case = Case([5, 0, 0])
    check_every_form(backend, case)
    out, lse = backend.ops.dense_decode(*case.args)
    assert (case.table[1:] == -1).all()
    assert (out[1:] == 0).all()
    assert lse[1:].isneginf().all()


def test_a_row_whose_window_starts_at_0_may_hold_stale_lists(backend):
    case = Case([40, 0, 9], dtype=torch.float32)
    indices = torch.arange(20, dtype=torch.int32).expand(3, case.k.shape[2], -1)
    start = torch.tensor([20, 0, 0], dtype=torch.int32)
    out, _ = backend.ops.sparse_decode(*case.args, indices, start)
    dense = backend.ops.dense_decode(*case.args)[0]
    torch.testing.assert_close(out, dense)
    packed = backend.ops.pack_tokens(
        *case.cache[:2], case.table[[0] * 3], case.lens[[0] * 3], indices
    )
    out, _ = backend.ops.sparse_decode(*case.args, None, start, packed=packed)
    torch.testing.assert_close(out, dense)


def test_empty_batch(backend):
    q, k, v, table, lens = Case([5]).args
    assert backend.ops.dense_decode(q[:0], k, v, table[:0], lens[:0])[0].shape == (0, 1, 8, 64)


@pytest.mark.parametrize("first", [2**31, 2**32])
def test_pages_beyond_32_bit_offsets(backend, first):
    case = Case([100], page_size=64)
    shift = first // case.k[0].numel() + 1
    k, v = (
        Reservation(shift + len(x), x.shape[1:], x.dtype, backend.device).array
        for x in (case.k, case.v)
    )
    far = (k, v, case.table.where(case.table < 0, case.table + shift), case.lens)
    everything = torch.arange(100, dtype=torch.int32).repeat(1, 2, 1)
    tokens = reference.pack_tokens(*case.cache, everything)
    backend.ops.append_tokens(tokens.k, tokens.v, *far)
    assert torch.equal(k[shift:][case.table[0, 0]].cpu(), case.k[case.table[0, 0]])

    near = check_decode(backend, "scored_decode", *case.args, 4, 8)
    assert all(map(torch.equal, backend.ops.scored_decode(case.q, *far, 4, 8), near))
    lists = (case.indices(30), ints([90]))
    near = check_decode(backend, "sparse_decode", *case.args, *lists)
    assert all(map(torch.equal, backend.ops.sparse_decode(case.q, *far, *lists), near))
    assert all(map(torch.equal, backend.ops.pack_tokens(*far, everything), tokens))


def test_strided_queries_and_output(backend):
    case = Case([90, 40], q_len=3)
    expected = backend.ops.dense_decode(*case.args)[0]
    q = case.q.transpose(1, 2).contiguous().transpose(1, 2)
    room = torch.full((2, 3, 16, 80), torch.nan, dtype=q.dtype)
    out = room[:, :, ::2, 8:72]
    assert backend.ops.dense_decode(q, *case.cache, out=out)[0] is out
    assert torch.equal(out, expected)
    assert room.isfinite().sum() == out.numel()


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_finite_16_bit_value_passes_unchanged(backend, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).nan_to_num(0, 0, 0)
    case = Case([1], heads=256, group=1, dim=256, page_size=1, dtype=dtype)
    case.v[case.table[0, 0]] = values.view(1, 256, 256)
    assert torch.equal(backend.ops.dense_decode(*case.args)[0].flatten(), values)
