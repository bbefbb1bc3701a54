"""`layer_step` against its reference, over runs of steps between which the rows move."""

import dataclasses
import re

import pytest
import torch
from cases import DTYPES, ints
from hypothesis import given
from hypothesis import strategies as st
from tolerances import FIT, assert_as_accurate, assert_lse

from sfi_cuda import Config, ops, reference

SMALL = Config(sink=2, recent=20, budget=32, min_fast_steps=1, max_fast_steps=3)
BOUNDARIES = torch.tensor([False, True])


def mapped(layer, function):
    return ops.Layer(*(function(x) if torch.is_tensor(x) else x for x in vars(layer).values()))


def poisoned(x):
    return x.fill_(torch.nan if x.is_floating_point() else -0x7B)


def tensors(layer):
    return [x for x in vars(layer).values() if torch.is_tensor(x)]


class Engine:
    """Sequences on shuffled pages and slots, in buffers that start as garbage."""

    def __init__(
        self,
        lengths,
        config=SMALL,
        dtype=torch.float32,
        v_dim=None,
        page_size=128,
        dim=None,
        group=4,
        v_head_dim=None,
    ):
        self.config, self.dtype, self.mla = config, dtype, v_dim is not None
        self.heads, self.dim = (1, dim or 48) if self.mla else (2, dim or 32)
        self.q_heads = group * self.heads
        batch, pages = len(lengths), -(-(max(lengths) + 16) // page_size)
        shape = {"kv_heads": self.heads, "head_dim": self.dim, "dtype": dtype, "v_dim": v_dim}
        shape["v_head_dim"], self.v_head_dim = v_head_dim, v_head_dim or self.dim
        self.layer = ops.Layer.empty(
            config, pages=batch * pages, slots=batch + 2, page_size=page_size, **shape
        )
        mapped(self.layer, poisoned)
        self.table = torch.randperm(batch * pages, dtype=torch.int32).view(batch, pages)
        self.slots = torch.randperm(batch + 2, dtype=torch.int32)[:batch]
        self.lens, self.fast_left = ints(lengths), ints([0] * batch)
        groups = -(-pages * page_size // 128)
        self.groups = torch.arange(batch * groups, dtype=torch.int32).view(batch, groups)
        self.own_table = page_size != 128 and config.scouted

    def arguments(self, counts, tokens=None, q_len=1):
        """The next step's, after which the lengths count its tokens."""
        batch, c = len(self.lens), self.config
        k, v = torch.randn(2, batch, max(*counts, 1), self.heads, self.dim)
        k, v = (
            (k + 0.5).to(self.dtype),
            (v + k.roll(1, 3) - 1).to(self.dtype),
        )  # for the fit to find
        v = v[..., torch.arange(self.v_head_dim) % self.dim]
        counts, plan = ints(counts), None
        if tokens is not None:
            self.lens = self.lens + counts
        if c.budget:
            given = {} if tokens is None else {"tokens": ints(tokens), "boundaries": BOUNDARIES}
            plan = reference.schedule_step(self.lens, self.fast_left, c, counts=counts, **given)
            self.fast_left = plan.fast_left
        return {
            "q": (2 * torch.randn(batch, q_len, self.q_heads, self.dim)).to(self.dtype),
            "k": k,
            "v": None if self.mla else v,
            "layer": self.layer,
            "block_table": self.table,
            "seq_lens": self.lens,
            "plan": plan,
            "config": c,
            "counts": counts,
            "slots": self.slots,
            "sketch_table": self.groups if self.own_table else None,
        }

    def shuffle(self):
        order = torch.randperm(len(self.lens))
        for name in ("table", "slots", "lens", "fast_left", "groups"):
            setattr(self, name, getattr(self, name)[order])

    def new_picks(self):
        c = self.config
        size = (len(self.lens), self.heads, c.scouted + (0 if c.pack else c.sink + c.selected))
        return poisoned(torch.empty(size, dtype=torch.int32)) if c.scouted else None


def widened(arguments):
    def widen(x):
        return x.double() if torch.is_tensor(x) and x.is_floating_point() else x

    layer = mapped(arguments["layer"], lambda x: widen(x.clone()))
    return {name: widen(x) for name, x in arguments.items()} | {"layer": layer}


def check_step(backend, engine, arguments):
    """Runs the step, and compares all that it writes with the reference's from the same state."""
    exact = widened(arguments)
    plain = arguments | {"layer": mapped(engine.layer, torch.clone)}
    picks = engine.new_picks() if arguments.get("attend", True) else None
    counters = torch.zeros(5, dtype=torch.int64)
    lse = (
        poisoned(torch.empty(len(engine.lens), engine.q_heads, 1))
        if arguments.get("attend", True)
        else None
    )
    out = backend.ops.layer_step(**arguments, picks=picks, counters=counters, lse=lse)
    exact_lse = None if lse is None else lse.double()
    wanted = reference.layer_step(**exact, given_picks=picks, lse=exact_lse)
    if out is not None:
        assert_as_accurate(out, wanted, reference.layer_step(**plain, given_picks=picks))
        assert_lse(lse, exact_lse)

    ours, theirs = engine.layer, exact["layer"]
    for name in (
        "k_cache",
        "key_norms",
        "scales",
        "exact_keys",
        *(() if engine.mla else ("v_cache",)),
    ):
        if (x := getattr(ours, name)) is not None:
            torch.testing.assert_close(
                x.double(), getattr(theirs, name), rtol=1e-6, atol=0, equal_nan=True
            )
    if ours.sketch is not None:  # A mean that rounds the other way changes a few words.
        assert (ours.sketch != theirs.sketch).float().mean() < 0.02
    if arguments["plan"] is None:
        return counters
    assert torch.equal(ours.selection_lens, theirs.selection_lens)
    for a, b in zip(ours.selection.flatten(0, 1), theirs.selection.flatten(0, 1), strict=True):
        assert len(set(a.tolist()) ^ set(b.tolist())) <= 2  # Near-ties may trade places.
    if ours.value_fit is not None:
        rtol = FIT + torch.finfo(ours.value_fit.dtype).eps / 2
        torch.testing.assert_close(
            ours.value_fit.double(), theirs.value_fit, rtol=rtol, atol=FIT, equal_nan=True
        )
    if picks is not None:
        fast = arguments["plan"].fast
        assert ((picks >= 0).sum(2) == picks.shape[2] * fast[:, None]).all()
    return counters


def run(backend, engine, steps=6, **options):
    lengths = engine.lens.tolist()
    prompts = engine.arguments(lengths, q_len=3) | options | {"attend": False}
    assert not check_step(backend, engine, prompts)[:3].any()
    total = torch.zeros(5, dtype=torch.int64)
    for step in range(steps):
        engine.shuffle()
        counts = [int(b != step) for b in range(len(lengths))]
        tokens = [int(b == step % 3) for b in range(len(lengths))]
        arguments = engine.arguments(counts, tokens) | options
        counters, plan = check_step(backend, engine, arguments), arguments["plan"]
        slow, fast = (0, 0) if plan is None else (plan.slow.sum(), plan.fast.sum())
        assert counters[:3].tolist() == [slow, fast, sum(counts) - slow - fast]
        total += counters
    return total


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("v_dim", [None, 32])
def test_steps(backend, dtype, v_dim):
    total = run(backend, Engine([253, 140, 52], dtype=dtype, v_dim=v_dim))
    assert total[:3].min() > 0


@pytest.mark.parametrize(
    "change",
    [
        {"pack": False},
        {"fine_sketch": False},
        {"estimate_unread": False},
        {"scout": 0},
        {"scout": 0, "pack": False},
        {"scout": 32, "sink": 0},
        {"budget": None},
    ],
    ids=str,
)
def test_settings(backend, change):
    run(backend, Engine([253, 52], dataclasses.replace(SMALL, **change)), 4)


@pytest.mark.parametrize("heads", [{}, {"v_dim": 32}, {"dim": 272}], ids=str)
def test_a_fit_in_bf16(backend, heads):
    engine = Engine([253, 52], **heads)
    engine.layer = dataclasses.replace(engine.layer, value_fit=engine.layer.value_fit.bfloat16())
    assert run(backend, engine, 3)[1] > 0


def test_small_pages_a_softcap_and_sink_logits(backend):
    engine = Engine([253, 140], page_size=16)
    run(backend, engine, 4, softcap=3.0, sink_logits=torch.randn(8), scale=0.2)


@pytest.mark.parametrize(
    ("dim", "v_dim", "group"), [(16, None, 1), (80, None, 7), (256, None, 3), (576, 512, 20)]
)
def test_the_extra_key_of_long_rows_and_other_heads(backend, dim, v_dim, group):
    engine = Engine([700, 129], dtype=torch.bfloat16, v_dim=v_dim, dim=dim, group=group)
    run(backend, engine, 2, softcap=20.0, sink_logits=torch.randn(engine.q_heads))


@pytest.mark.parametrize(("dim", "v_head_dim"), [(512, None), (192, 128), (32, 288)])
def test_wide_heads_and_values_of_another_width(backend, dim, v_head_dim):
    run(backend, Engine([300, 129], dtype=torch.bfloat16, dim=dim, v_head_dim=v_head_dim), 2)


@pytest.mark.parametrize("budget", [32, 4400])
def test_a_row_that_many_blocks_share(backend, budget):
    """Its window covers a group, which the second step completes. The larger selection is long."""
    config = dataclasses.replace(SMALL, recent=130, budget=budget)
    run(backend, Engine([8701], config, torch.bfloat16, v_dim=16, dim=16), 4)


def test_rows_that_share_their_scratch_give_the_same_bits(backend):
    """The long rows pass top-k's filter. Each is slow once and fast once, beside a short one."""
    engine = Engine([8300, 30, 8200], dtype=torch.bfloat16, dim=16, group=2)
    scratch = ints([128, -7, 8448]), 8448 + 8320
    for tokens in (None, [1, 0, 0], [0, 0, 0]):
        counts = [1] * 3 if tokens else engine.lens.tolist()
        if tokens:
            engine.fast_left = ints([3 * (1 - tokens[0]), 0, 3 * tokens[0]])
        apart = engine.arguments(counts, tokens) | {"attend": bool(tokens)}
        shared = apart | {"layer": mapped(engine.layer, torch.clone), "scratch": scratch}
        results = [[backend.ops.layer_step(**x), *tensors(x["layer"])] for x in (shared, apart)]
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert apart["plan"].fast.tolist() == [True, False, False]


@pytest.mark.parametrize("starts", [[0, 128], [0, 400], [0, 2**30], [-128, 384]])
def test_wrong_starts_of_the_scratch_stay_inside_the_workspace(backend, starts):
    engine = prefilled()
    engine.fast_left[0] = 0
    arguments = engine.arguments([1, 1], [0, 0]) | {"scratch": (ints(starts), 768)}
    if backend.defers_errors:  # The emulator checks each access. Only the CPU sees an overlap.
        if starts == [0, 128]:
            pytest.skip("rows that overlap race on CUDA")
        assert backend.ops.layer_step(**arguments).isfinite().all()
    else:
        assert_refused(backend, arguments, r"scratch_starts\[\d\] ")


def fast_step_errors(backend, keys, q):
    """Of a fast step against dense attention, without the extra key and with it."""
    errors, values = [], torch.randn_like(keys) + (keys - keys.mean(1)).roll(1, 3)
    for estimates in (False, True):
        engine = Engine([keys.shape[1]], dataclasses.replace(SMALL, estimate_unread=estimates))
        prompt = engine.arguments(engine.lens.tolist()) | {"k": keys, "v": values}
        backend.ops.layer_step(**prompt, attend=False)
        step = engine.arguments([1], [0]) | {"q": q, "k": keys[:, :1], "v": values[:, :1]}
        out, layer = backend.ops.layer_step(**step), engine.layer
        cache = (layer.k_cache, layer.v_cache, engine.table, engine.lens)
        errors.append((out - reference.dense_decode(q, *cache)[0]).norm())
    return errors


def test_the_extra_key_brings_a_diffuse_head_near_dense(backend):
    plain, estimated = fast_step_errors(
        backend, torch.randn(1, 2000, 2, 32), 0.7 * torch.randn(1, 1, 8, 32)
    )
    assert estimated < 0.5 * plain


def test_huge_key_channels_do_not_hand_the_attention_to_the_extra_key(backend):
    """As in Qwen2. Rounding such a channel's mean to bf16 moves a group's logit by many nats."""
    keys, q = torch.randn(1, 2000, 2, 32), 6 * torch.randn(1, 1, 8, 32)
    keys[..., 0], q[..., 0] = 257.01, 200
    plain, estimated = fast_step_errors(backend, keys, q)
    assert estimated < 1.05 * plain


def prefilled(config=SMALL):
    engine = Engine([255, 140], config)
    reference.layer_step(**engine.arguments([255, 140], q_len=3), attend=False)
    return engine


def test_the_scout_picks_what_the_single_op_picks(backend):
    engine = prefilled()
    arguments, picks = engine.arguments([1, 1], [0, 0]), engine.new_picks()
    backend.ops.layer_step(**arguments, picks=picks)
    layer, rows = engine.layer, (engine.table, engine.lens)
    keys = (layer.k_cache, *rows, ops.Sketch(layer.sketch, engine.table), engine.lens - 20)
    selected = layer.selection[engine.slots]
    assert torch.equal(
        picks, backend.ops.scout_tokens(arguments["q"], *keys, 24, selected=selected)
    )


def test_phases_in_separate_calls_give_the_same_bits(backend):
    engine = prefilled()
    engine.fast_left[0] = 0
    whole = engine.arguments([1, 1], [0, 0])
    split = whole | {"layer": mapped(engine.layer, torch.clone)}
    expected, scores = backend.ops.layer_step(**whole), torch.full((2, 2, 384), torch.nan)
    backend.ops.layer_step(**split | {"q": None}, attend=False, refresh=False)
    split |= {"k": None, "v": None}
    assert torch.equal(backend.ops.layer_step(**split, refresh=False, scores=scores), expected)
    backend.ops.layer_step(**split | {"q": None}, attend=False, scores=scores)
    torch.testing.assert_close(
        tensors(split["layer"]), tensors(engine.layer), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("pack", [False, True])
def test_the_counted_bytes(backend, pack):
    engine = prefilled(dataclasses.replace(SMALL, pack=pack))
    engine.fast_left[1] = 0
    counters = torch.full((5,), 7)
    backend.ops.layer_step(**engine.arguments([1, 1], [0, 0]), counters=counters)
    key, token, record = 32 * 4, 2 * 32 * 4, 4 * ops.sketch_words(32, fine=True)
    fit, built = (3 + 32) * 32 * 4, 128 * key  # The fast row also completes a group.
    fast = 54 * token + 2 * record + 32 * key + fit + built
    slow = 141 * token + (141 - 22) * (4 + token) + pack * 10 * token
    assert (counters - 7).tolist() == [1, 1, 0, 2 * (fast + slow), 2 * (256 + 141) * token]


def test_out_may_be_q_and_all_may_interleave(backend):
    engine = prefilled()
    apart = engine.arguments([1, 1], [0, 0])
    fused = torch.cat([apart["q"], apart["k"], apart["v"]], 2)
    q, k, v = fused.split([8, 2, 2], 2)
    k_cache, v_cache = torch.stack([engine.layer.k_cache, engine.layer.v_cache], 3).unbind(3)
    layer = dataclasses.replace(mapped(engine.layer, torch.clone), k_cache=k_cache, v_cache=v_cache)
    backend.ops.layer_step(**apart | {"q": q, "k": k, "v": v, "layer": layer}, out=q)
    torch.testing.assert_close(q, backend.ops.layer_step(**apart))


def assert_refused(backend, arguments, message):
    written = [*tensors(arguments["layer"]), *filter(torch.is_tensor, arguments.values())]
    written = [x for x in written if not x.is_meta]
    written = [x.view(torch.uint8) if x.dtype.itemsize == 1 else x for x in written]
    before = [x.clone() for x in written]
    with pytest.raises(ValueError, match=message):
        backend.ops.layer_step(**arguments)
    torch.testing.assert_close(written, before, rtol=0, atol=0, equal_nan=True)


def everything(engine):
    optional = {"picks": engine.new_picks(), "counters": torch.zeros(5, dtype=torch.int64)}
    optional |= {"out": torch.zeros(2, 1, 8, 32), "lse": torch.zeros(2, 8, 1)}
    optional |= {"scores": torch.zeros(2, 2, 384), "sink_logits": torch.zeros(8)}
    return engine.arguments([1, 1], [0, 0]) | optional


@pytest.mark.parametrize(
    "damage",
    [lambda x: x.double(), lambda x: x[None], lambda x: x.to("meta")],
    ids=["dtype", "rank", "device"],
)
def test_each_damaged_tensor_is_named(backend, damage):
    good = everything(prefilled())
    for name, x in good.items():
        if torch.is_tensor(x):
            assert_refused(backend, good | {name: damage(x)}, name)
    for name, x in vars(good["layer"]).items():
        if x is not None:
            layer = dataclasses.replace(good["layer"], **{name: damage(x)})
            assert_refused(backend, good | {"layer": layer}, name)


@pytest.mark.parametrize(
    "name",
    ["key_norms", "sketch", "selection", "selection_lens", "k_packed", "v_packed", "value_fit"],
)
def test_each_missing_buffer_is_named(backend, name):
    good = everything(prefilled())
    layer = dataclasses.replace(good["layer"], **{name: None})
    assert_refused(backend, good | {"layer": layer}, f"{name} is missing")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"scale": 0.0}, "scale is 0"),
        (lambda a: {"q": None, "out": None}, "q is missing"),
        (lambda a: {"v": None}, "v is missing"),
        (lambda a: {"attend": False}, "out is given, but only a step that attends"),
        (lambda a: {"plan": None}, "picks is given"),
        (lambda a: {"config": Config(budget=None), "picks": None}, "dense mode"),
        (lambda a: {"config": dataclasses.replace(SMALL, fine_sketch=False)}, "sketch has shape"),
        (lambda a: {"config": Config(sink=2, recent=20, budget=64)}, "selection has shape"),
        (
            lambda a: {"q": a["q"].repeat(1, 2, 1, 1), "out": None, "lse": None},
            "the scout takes one query",
        ),
        (lambda a: {"out": a["layer"].k_cache[:2, :8, 0][:, None]}, "out .* overlaps k_cache"),
        (lambda a: {"out": a["layer"].v_packed[:2, :8, 1][:, None]}, "out .* overlaps v_packed"),
        (lambda a: {"k": a["out"][:, :, :2]}, "out .* overlaps k$"),
        (lambda a: {"lse": a["scores"][:, 0, :8, None]}, "lse .* overlaps scores"),
        (
            lambda a: {"layer": dataclasses.replace(a["layer"], v_cache=a["layer"].k_cache)},
            "k_cache .* overlaps v_cache",
        ),
    ],
)
def test_impossible_calls(backend, change, message):
    good = everything(prefilled())
    assert_refused(backend, good | change(good), message)


def test_arguments_of_the_wrong_kind():
    good = everything(prefilled())
    for name, value in {"plan": good["plan"].slow, "config": None, "layer": ()}.items():
        with pytest.raises(TypeError, match=f"{name} is a"):
            ops.layer_step(**good | {name: value})
    sizes = {"pages": 1, "slots": 1, "kv_heads": 1, "head_dim": 32, "dtype": torch.float32}
    for name, value in [
        ("v_dim", 0),
        ("v_dim", 48),
        ("pages", 2**31),
        ("head_dim", 20),
        ("dtype", torch.int32),
    ]:
        with pytest.raises(ValueError, match=name):
            ops.Layer.empty(SMALL, **sizes | {name: value})


@given(st.data())
def test_overlap_is_decided_exactly(data):
    """`out` and `q` are any two views of one buffer."""
    layer = ops.Layer.empty(
        Config(budget=None), pages=1, slots=0, kv_heads=1, head_dim=16, dtype=torch.float32
    )
    places, views = torch.arange(2000), []
    for _ in range(2):
        head = data.draw(st.integers(16, 50))
        strides = (data.draw(st.integers(3 * head, 6 * head)), 0, head, 1)
        views.append(((2, 1, 3, 16), strides, data.draw(st.integers(0, 120))))
    memory = torch.zeros(2000)
    q, out = (memory.as_strided(*view) for view in views)
    rows = (ints([[0], [0]]), ints([0, 0]), None, Config(budget=None))
    shared = torch.isin(*(places.as_strided(*view) for view in views)).any()
    if shared and views[0] != views[1]:
        with pytest.raises(ValueError, match="out is written to, but it overlaps q"):
            ops.layer_step(q, None, None, layer, *rows, out=out)
    else:
        assert ops.layer_step(q, None, None, layer, *rows, out=out) is out


@pytest.mark.parametrize("slow", [False, True])
@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("slots", 0, 4, "slots[0] is 4, but the layer has 4 slots"),
        ("slots", 0, -1, "slots[0] is -1"),
        ("block_table", (0, 0), 6, "block_table[0, 0] is 6"),
        ("seq_lens", 0, 385, "seq_lens[0] is 385"),
        ("counts", 0, 2, "counts[0] is 2"),
    ],
)
def test_values_out_of_range(backend, slow, name, place, value, message):
    engine = prefilled()
    engine.fast_left[0] = 0 if slow else 3
    arguments = everything(engine)
    arguments[name][place] = value
    if not backend.defers_errors:
        assert_refused(backend, arguments, re.escape(message))
        return
    out = backend.ops.layer_step(**arguments)
    with pytest.raises(ValueError, match=f"a kernel on .* met .*{name}"):
        ops.check_faults()
    assert out[1].isfinite().all()
    assert out[0].isnan().any() or (name, slow) == ("slots", True)  # Only its refresh needs one.


def test_the_cpu_refuses_a_plan_that_contradicts_the_layer(backend):
    if backend.defers_errors:
        pytest.skip("CUDA kernels check bounds only")
    engine = prefilled()
    good = everything(engine)
    assert_refused(
        backend, good | {"slots": engine.slots[[0, 0]]}, r"slots\[1\] is \d, and so is slots\[0\]"
    )
    mixed = good["plan"]._replace(
        slow=torch.tensor([False, True]), fast=torch.tensor([True, False])
    )
    split = {"slots": engine.slots[[0, 0]], "plan": mixed, "refresh": False}
    assert_refused(backend, good | split, r"and so is slots\[0\]")
    plan = good["plan"]._replace(fast=torch.tensor([False, True]))
    assert_refused(backend, good | {"plan": plan}, "neither slow nor fast")
    plan = good["plan"]._replace(recent_start=good["plan"].recent_start - 1)
    assert_refused(
        backend, good | {"plan": plan}, r"recent_start\[0\] is 235, but .* starts at 236"
    )
    engine.layer.selection[engine.slots[0], 1, -1] = 240
    assert_refused(backend, good, r"selection\[\d, 1, 9\] is 240, but the row's window starts")
