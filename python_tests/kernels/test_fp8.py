"""The fp8 cache: its rounding, and every op over it against the reference on what it holds."""

import dataclasses

import pytest
import torch
from backends import poison
from cases import DTYPES, LAYOUTS, Case, Fp8Case, exactly, ints
from test_layer_step import SMALL, Engine, assert_refused, check_step, mapped, run, tensors
from tolerances import assert_lse

from sfi_cuda import ops, reference

FP8 = dataclasses.replace(SMALL, cache_dtype="fp8")


def same_bits(a, b):
    return torch.equal(*(x.contiguous().view(torch.uint8) for x in (a, b)))


@pytest.mark.parametrize(("dtype", "layout"), list(zip(DTYPES, LAYOUTS, strict=True)), ids=str)
def test_long_and_short_rows(backend, dtype, layout):
    case = Fp8Case([1100, 1, 0, 77], dtype, layout=layout, head_major=layout == "head-major")
    case.check_every_form(backend, n=300)


@pytest.mark.parametrize(
    ("dim", "v_head_dim", "v_dim", "group", "q_len"),
    [
        (16, None, None, 1, 1),
        (80, None, None, 3, 3),
        (128, None, None, 7, 16),
        (192, 128, None, 2, 1),
        (48, 256, None, 20, 1),
        (512, None, None, 4, 1),
        (48, None, 32, 5, 2),
        (576, None, 512, 16, 1),
    ],
)
def test_heads(backend, dim, v_head_dim, v_dim, group, q_len):
    shape = {"dim": dim, "v_head_dim": v_head_dim, "v_dim": v_dim, "group": group, "q_len": q_len}
    Fp8Case([300, 33], page_size=48, **shape).check_every_form(backend)


def test_a_softcap_and_sink_logits(backend):
    Fp8Case([130, 5]).check_every_form(backend, softcap=2.0, sink_logits=3 * torch.randn(8))


@pytest.mark.parametrize("size", [1e-20, 1e-4, 1e9])
def test_values_of_any_size(backend, size):
    case = Fp8Case([200])
    case.scales[..., 1] *= size
    case.v = reference.dequantize(case.codes[1], case.scales[..., 1].double())
    case.check(backend, "dense_decode")


def appended(impl, k, v):
    n, heads = k.shape[1:3]
    caches = [poison(torch.empty(1, n, heads, x.shape[3])).to(torch.float8_e4m3fn) for x in (k, v)]
    scales = poison(torch.empty(1, n, heads, 2))
    impl.append_tokens(k, v, *caches, ints([[0]]), ints([n]), scales=scales)
    return *caches, scales


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_append_rounds_as_torch_does(backend, dtype):
    k = (
        torch.randn(1, 40, 2, 80)
        * torch.logspace(-6, 0, 80)
        * torch.logspace(-3, 3, 40)[:, None, None]
    )
    k[0, 0] = 0
    # With 448 as the largest, these are every code and every tie between two.
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    v = torch.randn(1, 40, 2, 256)
    v[0, 1, :, :253] = torch.cat([codes, -(codes[1:] + codes[:-1]) / 2])
    k, v = k.to(dtype), v.to(dtype)
    ours, theirs = appended(backend.ops, k, v), appended(reference, k, v)
    assert torch.equal(ours[2], theirs[2])
    assert all(map(same_bits, ours[:2], theirs[:2]))
    held = reference.dequantize(ours[1], ours[2][..., 1])
    assert ((held - v).abs() <= v.abs() / 16 + v.abs().amax(3, keepdim=True) / 448 / 64).all()
    again = appended(backend.ops, k, held.to(dtype))
    assert same_bits(again[1], ours[1])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("part", [0, 1])
def test_a_token_that_is_not_finite_gives_nan(backend, bad, part):
    tokens = torch.randn(2, 1, 9, 2, 32)
    tokens[part, 0, 4, 1, 7] = bad
    k, v, scales = appended(backend.ops, *tokens)
    q = torch.randn(1, 1, 2, 32)
    out = backend.ops.dense_decode(q, k, v, ints([[0]]), ints([9]), scales=scales)[0]
    assert out.isnan().all(3).flatten().tolist() == [False, True]


def test_the_sketch_and_the_scout_see_the_keys_that_are_held(backend):
    case = Fp8Case([700, 129], torch.float32)
    sketch, wide = case.empty_sketch(fine=True), (case.k.float(), case.table, case.lens)
    other = ops.Sketch(sketch.records.clone(), sketch.table)
    keys = (case.codes[0], case.table, case.lens)
    backend.ops.sketch_tokens(*keys, sketch, scales=case.scales)
    backend.ops.sketch_tokens(*wide, other)
    assert (sketch.records != other.records).float().mean() < 0.02
    rest = (sketch, case.window(20), 50)
    ours = backend.ops.scout_tokens(case.q, *keys, *rest, scales=case.scales)
    assert torch.equal(ours, backend.ops.scout_tokens(case.q, *wide, *rest))


@pytest.mark.parametrize(
    ("change", "shape"),
    [
        ({}, {}),
        ({}, {"v_dim": 32, "group": 20}),
        ({"pack": False, "recent": 40}, {"dim": 128, "v_head_dim": 48}),
        ({"budget": None}, {"page_size": 16}),
    ],
    ids=str,
)
def test_steps(backend, change, shape):
    config = dataclasses.replace(FP8, **change)
    run(backend, Engine([253, 140, 22], config, torch.bfloat16, **shape), 5)


def prefilled(config=FP8, dtype=torch.bfloat16):
    engine = Engine([255, 140], config, dtype)
    reference.layer_step(**engine.arguments([255, 140], q_len=3), attend=False)
    return engine


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_latest_keys_are_exact_unless_their_entries_are_stale(backend, dtype):
    engine = Engine([32], dataclasses.replace(FP8, budget=None), dtype)
    step = engine.arguments([32], q_len=2)
    step["q"] = step["q"].bfloat16().to(dtype)
    lse, layer = torch.empty(1, 8, 2), engine.layer
    backend.ops.layer_step(**step, lse=lse)
    given = (step["k"], step["v"], ints([[0]]), engine.lens)
    assert_lse(lse, exactly("dense_decode", step["q"], *given)[1])

    held = reference.dequantize(layer.k_cache, layer.scales[..., 0].double())
    rounded = exactly("dense_decode", step["q"], held, held, engine.table, engine.lens)[1]
    assert (lse - rounded).abs().max() > 0.01
    for stale in (torch.nan, 0, layer.exact_keys.roll(1, 1)):
        layer.exact_keys[:] = stale
        backend.ops.layer_step(**step | {"k": None, "v": None}, lse=lse)
        assert_lse(lse, rounded)


def test_exact_keys_are_optional(backend):
    engine = prefilled()
    engine.layer = dataclasses.replace(engine.layer, exact_keys=None)
    check_step(backend, engine, engine.arguments([1, 1], [0, 1]))


def test_storing_in_a_call_of_its_own_gives_the_same_bits(backend):
    engine = prefilled()
    whole = engine.arguments([1, 1], [0, 0])
    split = whole | {"layer": mapped(engine.layer, torch.clone)}
    picks = engine.new_picks(), engine.new_picks()
    expected = backend.ops.layer_step(**whole, picks=picks[0])
    backend.ops.layer_step(**split | {"q": None}, attend=False, refresh=False)
    out = backend.ops.layer_step(**split | {"k": None, "v": None}, picks=picks[1])
    assert torch.equal(out, expected)
    assert torch.equal(*picks)
    assert all(map(same_bits, tensors(split["layer"]), tensors(engine.layer)))


def test_the_counted_bytes(backend):
    engine, counters = prefilled(dataclasses.replace(FP8, budget=None)), torch.zeros(5).long()
    backend.ops.layer_step(**engine.arguments([1, 1], [0, 0]), counters=counters)
    dense = 2 * (256 + 141) * 2 * (32 + 4)
    assert counters[3:].tolist() == [dense + 2 * 2 * 32 * (32 + 4 + 2 * 32), dense]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("scales", lambda x: None, "scales is missing"),
        ("scales", lambda x: x[..., :1], "scales has shape"),
        ("packed_scales", lambda x: None, "packed_scales is missing"),
        ("v_cache", lambda x: x.bfloat16(), "v_cache is bfloat16, but must be float8_e4m3fn"),
        ("exact_keys", lambda x: x.half(), "exact_keys is float16, but must be bfloat16"),
        ("exact_keys", lambda x: x[:, :32], "exact_keys has shape"),
    ],
)
def test_wrong_buffers_are_named(backend, name, change, message):
    good = prefilled().arguments([1, 1], [0, 0])
    layer = dataclasses.replace(good["layer"], **{name: change(getattr(good["layer"], name))})
    assert_refused(backend, good | {"layer": layer}, message)


def test_only_the_cache_is_fp8_and_only_fp8_has_scales(backend):
    case, plain = Fp8Case([20]), Case([20])
    with pytest.raises(ValueError, match="q is float8_e4m3fn, but must be float32"):
        backend.ops.dense_decode(
            case.q.to(torch.float8_e4m3fn), *case.stored, scales=case.scales, out=case.q
        )
    with pytest.raises(ValueError, match="scales is given, but only an fp8 cache"):
        backend.ops.dense_decode(*plain.args, scales=case.scales)


def test_a_bad_slot_is_not_followed_in_dense_mode(backend):
    step = prefilled(dataclasses.replace(FP8, budget=None)).arguments([1, 1], [0, 0])
    step["slots"][0] = 4
    if not backend.defers_errors:
        assert_refused(backend, step, r"slots\[0\] is 4")
        return
    out = backend.ops.layer_step(**step)
    with pytest.raises(ValueError, match="slots"):
        ops.check_faults()
    assert out.isnan().flatten(1).any(1).tolist() == [True, False]
