"""Prefill, dense steps, and what the back end leaves to ggml."""

import ggml
import pytest
import torch
from engine import exact, mask_of
from hypothesis import given
from hypothesis import strategies as st
from tolerances import assert_as_accurate

CELLS = 512
MASKS = {
    "a prompt": [range(i + 1) for i in range(150)],
    "a later chunk": [range(100, 300 + i) for i in range(70)],
    "a step": [range(400)],
    "drafts": [range(300 + i) for i in range(5)],
    "holes": [[*range(0, 300, 3), *range(1, 3 * i + 2, 3)] for i in range(40)],
    "a prompt among steps": [range(0, 99, 2), *(range(200, 260 + i) for i in range(30)), [1, 3]],
    "no causality": [range(60)] * 60 + [range(60, 70)] * 10,
    "a window's drafts": [range(i, 100 + i) for i in range(5)],
    "nothing to see": [[], range(9)],
}


def inputs(mask, dtype, feature="plain"):
    heads, dims = ((16, 1), (576, 512)) if feature == "mla" else ((6, 2), (64, 48))
    streams, queries, cells = mask.shape
    q = torch.randn(streams, queries, heads[0], dims[0])
    k, v = (torch.randn(streams, cells, heads[1], dim).to(dtype) for dim in dims)
    v = k[..., : dims[1]] if feature == "mla" else v
    k[mask.isinf().all(1)] = v[mask.isinf().all(1)] = torch.nan
    sinks = torch.randn(heads[0]) + 2 if feature == "sinks" else None
    return q, k, v, mask, 2 * dims[0] ** -0.5, 3.0 * (feature == "softcap"), sinks


def check(context, *arguments):
    dtype = arguments[1].dtype
    out = ggml.attend(context.handle, *arguments)
    assert_as_accurate(out.to(dtype), exact(*arguments), exact(*arguments, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("feature", ["plain", "softcap", "sinks", "mla"])
@pytest.mark.parametrize("rows", MASKS.values(), ids=MASKS)
def test_the_kernels_compute_causal_masks(start, dtype, feature, rows):
    context = start()
    check(context, *inputs(mask_of([list(x) for x in rows], CELLS), dtype, feature))
    counts = context.close()
    assert counts["prefill"] + counts["dense"] == len(rows)


def test_each_stream_has_its_own_cache_and_mask(start):
    masks = [mask_of([list(range(n + i)) for i in range(20)], CELLS) for n in (1, 200, 77)]
    check(start(), *inputs(torch.cat(masks), torch.float16))


@given(
    st.lists(st.lists(st.sets(st.integers(0, 11)), min_size=1, max_size=20), min_size=1, max_size=4)
)
def test_any_masks_in_a_row(start, batches):
    context = start()
    for rows in batches:
        check(context, *inputs(mask_of([sorted(x) for x in rows], 12), torch.float16))


@pytest.mark.parametrize("kind", ["a sliding window", "a bias", "a bias on a later query's cell"])
def test_other_masks_give_the_very_result_of_ggml(start, kind):
    window = 50 if kind == "a sliding window" else CELLS
    mask = mask_of([list(range(max(i - window, 0), i + 1)) for i in range(200)], CELLS)
    if kind != "a sliding window":
        mask[0, 199, 3 if kind == "a bias" else 199] = -1.5
    arguments = [x.nan_to_num() for x in inputs(mask, torch.float16)[:3]] + [mask, 0.2]
    context, cpu = start(), ggml.call("backend_init_by_name", b"CPU", None)
    assert torch.equal(ggml.attend(context.handle, *arguments), ggml.attend(cpu, *arguments))
    ggml.call("backend_free", cpu)
    assert context.close()["by_ggml"] == 200


@pytest.mark.parametrize("feature", ["plain", "sinks", "mla"])
def test_ggml_reads_only_the_cells_of_an_interleaved_sequence(start, feature):
    """The other cells hold NaN, which would spoil the tiles that ggml multiplies."""
    mask = mask_of([list(range(4 * max(i - 20, 0), 4 * i + 1, 4)) for i in range(100)], CELLS)
    check(context := start(), *inputs(mask, torch.float16, feature))
    assert context.close()["by_ggml"] == 100


@pytest.mark.parametrize(
    ("dtype", "dim", "max_bias", "reason"),
    [
        (torch.float32, 64, 0, "K is f32 and V is f32"),
        (torch.float16, 72, 0, "72 and 72 channels"),
        (torch.float16, 64, 8, "ALiBi"),
    ],
)
def test_it_says_why_it_does_not_claim_a_node(start, capfd, dtype, dim, max_bias, reason):
    q, k = torch.randn(1, 1, 2, dim), torch.randn(1, 8, 2, dim).to(dtype)
    mask = mask_of([[0]], 8)
    with ggml.Graph() as g:
        node = g.attention(q, k, k, mask, 1.0, max_bias=max_bias)
        assert not ggml.call("backend_supports_op", start().handle, node)
    assert reason in capfd.readouterr().err


def test_it_says_how_to_turn_flash_attention_on(start, capfd):
    logits, mask = torch.zeros(4, 8), torch.zeros(4, 8)
    with ggml.Graph() as g:
        node = ggml.call("soft_max_ext", g.context, g.tensor(logits), g.tensor(mask), 1, 0)
        assert not ggml.call("backend_supports_op", start().handle, node)
    assert "-fa on" in capfd.readouterr().err
