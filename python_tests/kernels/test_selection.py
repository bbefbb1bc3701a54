import numpy as np
import pytest
import torch
from cases import Case, exactly, ints
from hypothesis import given
from hypothesis import strategies as st
from tolerances import SELECTOR

from sfi_cuda import Config, reference


def best_by_numpy(scores, k):
    order = np.lexsort(
        (
            np.arange(len(scores)),
            -np.nan_to_num(scores, nan=0, posinf=1e300, neginf=-1e300),
            np.isnan(scores),
        )
    )
    return sorted(order[:k].tolist())


def hard_scores(kind, n=32768):
    scores = torch.randn(n)
    somewhere = torch.randperm(n)
    if kind == "narrow":
        return 1 + torch.rand(n) / 1000
    if kind == "equal":
        return torch.full((n,), 0.25)
    if kind == "few winners":
        return torch.zeros(n).index_fill_(0, somewhere[:100], 1)
    if kind == "signed zeros":
        return scores * 0
    if kind == "high where sampled":
        scores[torch.arange(0, n, 16) + torch.arange(n // 16) * 7 % 16] += 100
    if kind == "mostly -inf":
        return scores.index_fill_(0, somewhere[100:], -torch.inf)
    if kind == "mostly nan":
        scores[somewhere[:50]], scores[somewhere[50:100]] = torch.inf, -torch.inf
        scores[somewhere[200::2]], scores[somewhere[201::2]] = torch.nan, -torch.nan
    return scores


@pytest.mark.parametrize("k", [1, 100, 2048, 16384])
@pytest.mark.parametrize(
    "kind",
    [
        "normal",
        "narrow",
        "equal",
        "few winners",
        "signed zeros",
        "mostly -inf",
        "mostly nan",
        "high where sampled",
    ],
)
def test_topk_is_exact_on_hard_rows(backend, kind, k):
    scores = hard_scores(kind)
    args = (scores[None, None], ints([len(scores)]), k)
    expected = best_by_numpy(scores.double().numpy(), k)
    for topk in (backend.ops.topk_blocks, backend.ops.topk_blocks, reference.topk_blocks):
        assert topk(*args).flatten().tolist() == expected


@pytest.mark.parametrize("block_size", [1, 3])
def test_topk_where_a_sample_misleads(backend, block_size):
    """The CUDA kernel samples these very places, so too few scores pass its cut."""
    n, i = 40960, torch.arange(2048)
    scores = torch.randn(n, block_size)
    scores[((i << 16) + (i * 0x9E3779B1 % 2**32 >> 16)) * n // 2048 >> 16] += 100
    args = (scores.view(1, 1, -1).repeat(2, 1, 1), ints([n * block_size, 9000]), 4000, block_size)
    assert torch.equal(backend.ops.topk_blocks(*args), exactly("topk_blocks", *args))


def test_topk_of_a_million(backend):
    scores = torch.randn(1, 1, 2**20)
    actual = backend.ops.topk_blocks(scores, ints([2**20]), 16384)
    assert actual.flatten().tolist() == best_by_numpy(scores.flatten().double().numpy(), 16384)


@given(
    st.lists(st.integers(0, 400), min_size=1, max_size=3),
    st.integers(0, 120),
    st.sampled_from([1, 2, 3, 16, 1000]),
    st.sampled_from([1, 1000]),
)
def test_topk_of_blocks(backend, lengths, k, block_size, levels):
    torch.manual_seed(k)
    scores = (torch.randn(len(lengths), 2, 400) * levels).round()
    for row, length in zip(scores, lengths, strict=True):
        row[:, length:] = torch.inf
    args = (scores, ints(lengths), k, block_size)
    assert torch.equal(backend.ops.topk_blocks(*args), exactly("topk_blocks", *args))


def selector_inputs(lengths, config, heads=3, sharpness=1.0):
    case = Case(lengths, heads=heads, dim=16, group=2)
    case.norms *= torch.randn_like(case.norms).exp()
    scores = exactly("scored_decode", *case.args, config.sink, config.recent, sharpness / 4)[2]
    return scores.float(), case.norms, case.table, case.lens


def check_selection(backend, config, scores, norms, table, lens):
    """The reference's choice, except for blocks that tie with its threshold within rounding."""
    counts = torch.full(scores.shape[:2], -7, dtype=torch.int32)
    actual = backend.ops.select_tokens(scores, norms, table, lens, config, counts=counts)
    exact = exactly("select_tokens", scores, norms, table, lens, config)
    assert torch.equal(counts, (actual >= 0).sum(2).int())
    for b, h in (actual != exact).any(2).nonzero().tolist():
        j = torch.arange(config.sink, lens[b] - config.recent)
        row_norms = norms[table[b, j // norms.shape[1]], j % norms.shape[1]].T
        z = exactly("selector_scores", scores[b][:, j], row_norms, config)[h]
        block = j // config.block_size
        worth = torch.zeros(block[-1] + 1, dtype=z.dtype).index_add(0, block, z.exp()).log()
        ours, theirs = (
            x[b, h][x[b, h] >= config.sink] // config.block_size for x in (actual, exact)
        )
        assert len(ours.unique()) == len(theirs.unique())
        rest = block[~torch.isin(block, ours)]
        assert worth[ours].min() >= worth[rest].max() - SELECTOR
        whole = [*range(config.sink), *j[torch.isin(block, ours)].tolist()]
        assert actual[b, h].tolist() == whole + [-1] * (actual.shape[2] - len(whole))
    return actual


@pytest.mark.parametrize("block_size", [1, 4, 16])
@pytest.mark.parametrize("heads", [1, 3, 8])
def test_selector(backend, block_size, heads):
    config = Config(scout=0, budget=256, recent=30, block_size=block_size)
    lengths = [4500, 0, 2, 34, 35, 36, 290, 291, 1000]
    check_selection(backend, config, *selector_inputs(lengths, config, heads))


def test_selector_on_a_row_that_many_blocks_share(backend):
    config = Config(scout=0, budget=256, recent=30)
    check_selection(backend, config, *selector_inputs([9000], config, 1))


@pytest.mark.parametrize(
    "change",
    [
        {"gamma": 2.0},
        {"beta": 8.0},
        {"power": 0.2},
        {"eta": 2.0},
        {"lambda_clip": 0.0},
        {"alpha_soft": 0.0},
        {"radius": 0},
        {"radius": 5},
        {"radius": 100_000},
        {"alpha_cross": 1.0},
        {"temperature": 0.05},
        {"eps": 1e-2},
    ],
    ids=str,
)
def test_every_selector_setting_takes_effect(backend, change):
    base = {"budget": 200, "recent": 8, "lambda_clip": 1.0}
    inputs = selector_inputs([900], Config(scout=0, **base))
    before = check_selection(backend, Config(scout=0, **base), *inputs)
    assert not torch.equal(
        check_selection(backend, Config(scout=0, **base | change), *inputs), before
    )


@pytest.mark.parametrize("sharpness", [0.0, 30.0])
def test_selector_on_flat_and_on_peaked_evidence(backend, sharpness):
    config = Config(scout=0, sink=0, budget=64, recent=1)
    scores, norms, table, lens = selector_inputs([700], config, sharpness=sharpness)
    norms[table[0, 3], 5] = 0
    check_selection(backend, config, scores, norms, table, lens)


def test_selector_gives_valid_indices_for_nan_evidence(backend):
    config = Config(scout=0, budget=32, recent=8)
    scores, *rest = selector_inputs([200], config)
    indices = backend.ops.select_tokens(scores.fill_(torch.nan), *rest, config)
    assert (indices == torch.arange(36)).all()


def test_selector_leaves_other_rows(backend):
    config = Config(scout=0, budget=32, recent=8)
    inputs = selector_inputs([200, 300, 400], config)
    rows, out = torch.tensor([True, False, True]), torch.full((3, 3, 36), 77, dtype=torch.int32)
    backend.ops.select_tokens(*inputs, config, rows=rows, out=out)
    assert torch.equal(out[rows], check_selection(backend, config, *inputs)[rows])
    assert (out[1] == 77).all()
