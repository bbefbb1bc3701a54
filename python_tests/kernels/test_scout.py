import pytest
import torch
from cases import DTYPES, LAYOUTS, Case, exactly, ints
from hypothesis import given
from hypothesis import strategies as st
from tolerances import BF16_ROUNDING, SCOUT

from sfi_cuda import ops
from sfi_cuda.reference._cache import row_tokens
from sfi_cuda.reference._scout import GAIN_UNIT, Record, scout_scores


def uneven(case):
    """Channels with offsets and spreads of their own, as real keys have."""
    dim = case.k.shape[3]
    case.k.mul_((torch.randn(dim) / 2).exp()).add_(3 * torch.randn(dim))
    return case


def check_records(case, sketch, recent=0):
    for b, length in enumerate(case.lengths):
        keys = row_tokens(case.k.double(), case.table[b], length)
        for group, exact in enumerate(keys.split(128, 1) if length else []):
            words, n = sketch.records[sketch.table[b, group]], exact.shape[1]
            if n <= min(recent, 127):
                assert (words == -1).all()
                continue
            mean, deviation, above, gain = Record.unpacked(words)
            dim = exact.shape[2]
            rest = exact - mean[:, None, :dim]
            assert (rest.mean(1).abs() <= BF16_ROUNDING * exact.abs().mean(1)).all()
            steps = torch.where(above[:, :n], 1.0, -1.0).double() * deviation[:, None]
            wide = mean.view(torch.int16)[:, dim:].long()
            widest = deviation[:, :dim].argsort(descending=True, stable=True)
            assert torch.equal(wide, widest[:, : wide.shape[1]])
            left, own = (
                x.take_along_dim(wide[:, None], 2) for x in (rest - steps[..., :dim], rest)
            )
            described = torch.cat([rest, left], 2)
            torch.testing.assert_close(
                deviation.double(), described.abs().mean(1), rtol=BF16_ROUNDING, atol=1e-7
            )
            assert (above[:, :n] == (described > 0))[described.abs() > 1e-6].all()
            wanted = rest.square().sum(2) / (torch.cat([rest, own], 2) * steps).sum(2) / GAIN_UNIT
            assert (gain[:, :n] - wanted.nan_to_num(0).clamp(max=255)).abs().max() <= 0.501
            assert not above[:, n:].any()
            assert not gain[:, n:].any()


def check_scout(backend, case, start, k, scale=None, fine=False, **options):
    """The reference's choice, except for tokens whose scores tie with its threshold."""
    args = (case.q, case.k, case.table, case.lens, case.sketch(fine), start)
    actual = backend.ops.scout_tokens(*args, k, scale, **options)
    exact = exactly("scout_tokens", *args, k, scale, **options)
    assert torch.equal(actual == -1, exact == -1)
    wide = (case.q.double(), case.k.double(), *args[2:], scale, options.get("sink_logits"))
    for b, heads in enumerate(scout_scores(*wide)):
        for h, scores in enumerate(heads):
            ours, theirs = (x[b, h][x[b, h] != -1] for x in (actual, exact))
            assert (ours.diff() > 0).all()
            extra, missed = ours[~torch.isin(ours, theirs)], theirs[~torch.isin(theirs, ours)]
            assert len(extra) <= 2 + k // 10
            if len(extra):
                assert scores[missed].max() - scores[extra].min() <= SCOUT * scores.std()
            if "selected" in options:
                assert not torch.isin(torch.cat([extra, missed]), options["selected"][b, h]).any()
    return actual


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("dim", "page_size"), [(16, 1), (64, 16), (80, 48), (576, 256)])
@pytest.mark.parametrize("fine", [False, True])
def test_sketch(backend, dtype, dim, page_size, fine):
    case = uneven(Case([300, 0, 1, 128], dim=dim, page_size=page_size, dtype=dtype))
    sketch = case.empty_sketch(fine)
    backend.ops.sketch_tokens(case.k, case.table, case.lens, sketch)
    check_records(case, sketch)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recent", [0, 20, 256])
def test_a_sketch_kept_up_in_steps_is_the_sketch_of_the_whole(backend, layout, recent):
    case = Case([520, 404], layout=layout, dim=32)
    sketch, lens = case.empty_sketch(), ints([0, 0])
    for last in (127, 1, 1, 300, 90, 1):
        lens = torch.minimum(lens + last, case.lens)
        backend.ops.sketch_tokens(case.k, case.table, lens, sketch, last=last, recent=recent)
    check_records(case, sketch, recent)


def test_only_the_last_groups_are_built(backend):
    case = Case([600], dim=32)
    sketch = case.empty_sketch()
    backend.ops.sketch_tokens(case.k, case.table, case.lens, sketch, last=89)
    built = (sketch.records[sketch.table[0, :5]] != -1).flatten(1).any(1)
    assert built.tolist() == [False, False, False, True, True]


def test_a_record_packs_and_unpacks():
    record = Record.of(torch.randn(3, 100, 48))
    assert all(map(torch.equal, Record.unpacked(record.packed()), record))


@pytest.mark.parametrize(
    ("dim", "halves", "most"), [(64, 2, 0.053), (288, 1, 0.085), (576, 1, 0.085)]
)
def test_the_sketch_is_small(dim, halves, most):
    assert 4 * ops.sketch_words(dim, fine=True) <= most * 128 * halves * dim * 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("dim", "group"), [(16, 1), (48, 7), (64, 3), (96, 2), (128, 4), (256, 9), (288, 16), (576, 20)]
)
@pytest.mark.parametrize("fine", [False, True])
def test_scout(backend, dtype, dim, group, fine):
    case = uneven(Case([1100, 0, 5, 257], dim=dim, group=group, dtype=dtype))
    check_scout(backend, case, case.window(20), 100, fine=fine)


def test_a_fine_sketch_finds_more_of_the_best_tokens(backend):
    case = uneven(Case([3000], heads=8, group=1))
    logits = row_tokens(case.k, case.table[0], 2900).double() @ case.q[0, 0, :, :, None].double()
    best, found = logits[..., 0].topk(100).indices, []
    for fine in (False, True):
        args = (case.k, case.table, case.lens, case.sketch(fine), ints([2900]), 100)
        picks = backend.ops.scout_tokens(case.q, *args)[0]
        found.append(sum(torch.isin(a, b).sum() for a, b in zip(picks, best, strict=True)))
    assert found[1] > 1.15 * found[0]


def test_a_fine_channel_out_of_range_is_not_followed(backend):
    case = Case([400], dim=32)
    sketch = case.sketch(fine=True)
    sketch.records[..., 32:48] |= 0x7FFF0000
    picks = backend.ops.scout_tokens(case.q, case.k, case.table, case.lens, sketch, ints([300]), 50)
    assert ((picks >= 0) & (picks < 300)).all()


@given(
    st.lists(st.integers(0, 500), min_size=1, max_size=3),
    st.integers(0, 150),
    st.integers(0, 140),
    st.booleans(),
)
def test_scout_beside_a_selection(backend, lengths, k, recent, keep):
    torch.manual_seed(k)
    case = Case(lengths, dim=32, group=2)
    options = {"selected": case.indices(40), "keep_selected": keep}
    check_scout(
        backend, case, case.window(recent), k, rows=torch.rand(len(lengths)) < 0.8, **options
    )


def test_long_rows_scale_and_sink_logits(backend):
    case = Case([9000, 4200], heads=1)
    plain = check_scout(backend, case, case.window(256), 300, 0.05)
    sinks = torch.tensor([20.0, 0, -5, 20])
    other = check_scout(backend, case, case.window(256), 300, 0.05, sink_logits=sinks)
    assert torch.isin(other[0], plain[0]).float().mean() < 0.7


def test_the_scout_finds_the_one_key_that_a_query_wants(backend):
    case = Case([3000], dim=128)
    case.k[case.table[0, 1234 // 16], 1234 % 16] = case.q[0, 0, ::4] / 2
    args = (case.k, case.table, case.lens, case.empty_sketch())
    backend.ops.sketch_tokens(*args)
    assert backend.ops.scout_tokens(case.q, *args, case.window(256), 1).tolist() == [[[1234]] * 2]


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf, 1e30])
def test_degenerate_queries_give_good_lists(backend, value):
    case = Case([400])
    selected = case.indices(10, below=ints([300]))
    args = (case.q.fill_(value), case.k, case.table, case.lens, case.sketch(), ints([300]), 50)
    indices = backend.ops.scout_tokens(*args, selected=selected, keep_selected=True)[0, 0]
    assert (indices.diff() > 0).all()
    assert 0 <= indices[0] < indices[-1] < 300
    assert torch.isin(selected[0, 0], indices).all()
