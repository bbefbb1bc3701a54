import inspect
import re

import pytest
import torch
from cases import Case, ints

from sfi_cuda import Config, ops


def arguments(op):
    """Good arguments for `op`, with every optional tensor."""
    case = Case([40, 70])
    indices = torch.arange(0, 40, 4, dtype=torch.int32).repeat(2, 2, 1)
    new = torch.randn(2, 3, 2, 64).bfloat16()
    values = dict(
        zip(["q", "k_cache", "v_cache", "block_table", "seq_lens"], case.args, strict=True)
    )
    values |= {"indices": indices, "recent_start": ints([30, 60]), "sink": 2, "recent": 2}
    values |= {"packed": case.packed(indices + 1), "slow": torch.tensor([False, True])}
    values |= {"scores": case.empty_scores().uniform_(), "key_norms": case.norms}
    values |= {
        "config": Config(sink=2, recent=2, budget=8, scout=0),
        "rows": torch.tensor([True, True]),
    }
    values |= {"sketch": case.sketch(), "selected": indices + 1}
    values |= {"fast_left": ints([0, 3]), "tokens": ints([1, 0]), "boundaries": values["slow"]}
    values |= {"k": new, "v": -new, "sink_logits": torch.zeros(8)}
    values |= {"out": torch.zeros_like(case.q), "counts": ints([3, 1])}
    values |= {
        "select_tokens": {"out": indices.clone(), "counts": ints([[0, 0], [0, 0]])},
        "topk_blocks": {"k": 10, "out": indices.clone()},
        "scout_tokens": {"k": 5},
        "sketch_tokens": {"sketch": case.empty_sketch()},
        "pack_tokens": {"out": case.packed(indices + 1)},
    }.get(op, {})
    return {k: v for k, v in values.items() if k in inspect.signature(getattr(ops, op)).parameters}


def tensors(values):
    for value in values.values():
        yield from filter(torch.is_tensor, value if isinstance(value, tuple) else [value])


def assert_refused(backend, op, values, message):
    real = [x for x in tensors(values) if not x.is_meta]
    before = [x.clone() for x in real]
    with pytest.raises(ValueError, match=message):
        getattr(backend.ops, op)(**values)
    torch.testing.assert_close(real, before, atol=0, rtol=0, equal_nan=True)


OPS = [
    name
    for name in ops.__all__
    if not name.startswith(("L", "P", "S", "check", "layer", "mla", "sketch_words", "schedule"))
]
DAMAGE = {
    "dtype": lambda x: x.double() if x.is_floating_point() else x.long(),
    "rank": lambda x: x[None],
    "stride": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "device": lambda x: x.to("meta"),
    "batch": lambda x: torch.cat([x, x[:1]]),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("op", OPS)
def test_each_damaged_tensor_is_named(backend, op, damage):
    good = arguments(op)
    getattr(backend.ops, op)(**good)
    for name in (name for name, value in good.items() if torch.is_tensor(value)):
        if name == "key_norms" and (
            damage == "stride" or (op, damage) == ("select_tokens", "batch")
        ):
            continue  # legal
        if (name, damage) == ("k_cache", "batch") and "v_cache" not in good:
            continue  # one more page
        # Two tensors that disagree on an extent are equally to blame.
        blamed = (
            "has shape" if damage == "batch" else "out|indices|blocks" if name == "out" else name
        )
        assert_refused(backend, op, good | {name: DAMAGE[damage](good[name])}, blamed)


PAGED = [op for op in OPS if op != "topk_blocks"]
SKETCHED = ["sketch_tokens", "scout_tokens"]
LISTS = ["sparse_decode", "mixed_decode", "pack_tokens"]


@pytest.mark.parametrize(
    ("op", "name", "place", "value", "message"),
    [
        (op, *fault)
        for names, *fault in [
            (
                PAGED,
                "block_table",
                (0, 2),
                -1,
                "block_table[0, 2] is -1, but the cache has 10 pages",
            ),
            (PAGED, "block_table", (0, 2), 10, "block_table[0, 2] is 10"),
            (OPS, "seq_lens", 1, -1, "seq_lens[1] is -1"),
            (OPS, "seq_lens", 1, 97, "seq_lens[1] is 97"),
            (LISTS, "indices", (0, 1, 9), 40, "indices[0, 1, 9] is 40, but the row has 40 tokens"),
            (LISTS, "indices", (0, 0, 0), -2, "indices[0, 0, 0] is -2"),
            (LISTS, "indices", (0, 0, 3), 8, "must ascend without repeats"),
            (LISTS, "indices", (0, 0, 3), -1, "-1 only at the end"),
            (LISTS[:2], "recent_start", 0, 41, "recent_start[0] is 41"),
            (LISTS[:2], "recent_start", 0, -1, "recent_start[0] is -1"),
            (LISTS[:2], "packed", (0, 1), 11, "packed_lens[0, 1] is 11"),
            (
                SKETCHED,
                "sketch",
                (1, 0),
                2,
                "sketch_table[1, 0] is 2, but the sketch has 2 records",
            ),
            (SKETCHED, "sketch", (1, 0), -1, "sketch_table[1, 0] is -1"),
            (["scout_tokens"], "recent_start", 0, 41, "recent_start[0] is 41"),
            (["scout_tokens"], "selected", (0, 1, 9), 40, "[0, 1, 9] is 40"),
            (["scout_tokens"], "selected", (0, 0, 3), 2, "must ascend without repeats"),
            (["append_tokens"], "counts", 1, 4, "counts[1] is 4"),
        ]
        for op in names
    ],
)
def test_values_out_of_range(backend, op, name, place, value, message):
    values = arguments(op)
    (values[name][-1] if name in ("packed", "sketch") else values[name])[place] = value
    if not backend.defers_errors:
        assert_refused(backend, op, values, re.escape(message))
        return
    result = getattr(backend.ops, op)(**values)
    with pytest.raises(
        ValueError, match=f"a kernel on .* met .*{name.replace('selected', 'indices')}"
    ):
        ops.check_faults()
    if op.endswith("decode") or op == "pack_tokens":
        row = place if isinstance(place, int) else place[0]
        assert result[0][row].isnan().any()
        assert result[0][1 - row].isfinite().all()
    elif op in ("select_tokens", "scout_tokens"):
        assert (result == -2).any()


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("dense_decode", {"scale": float("nan")}, "scale is nan"),
        ("dense_decode", {"softcap": -1.0}, "softcap is -1"),
        ("dense_decode", {"out": torch.zeros(64).bfloat16().expand(2, 1, 8, 64)}, "out .* overlap"),
        ("dense_decode", {"q": torch.zeros(2, 17, 8, 64).bfloat16()}, "q_len is 17"),
        ("dense_decode", {"q": torch.zeros(2, 1, 3, 64).bfloat16()}, "q has 3 heads"),
        ("dense_decode", {"q": torch.zeros(2, 1, 8, 64)}, "q is float32, but must be bfloat16"),
        ("dense_decode", {"sink_logits": torch.zeros(8, requires_grad=True)}, "gradient"),
        ("scored_decode", {"recent": 0}, "recent is 0, but must be at least q_len"),
        ("scored_decode", {"sink": -1}, "sink is -1"),
        ("scored_decode", {"sink": 2**32}, "sink is beyond"),
        ("scored_decode", {"alpha": 0.0}, "alpha is 0"),
        ("topk_blocks", {"k": -1}, "k is -1"),
        ("topk_blocks", {"k": 3}, "k is 3"),
        ("topk_blocks", {"block_size": 0}, "block_size is 0"),
        ("schedule_step", {"tokens": torch.tensor([1, 0])}, "tokens is int64"),
        ("schedule_step", {"boundaries": None}, "boundaries is missing"),
        ("schedule_step", {"fast_left": ints([0])}, "fast_left has shape"),
        ("schedule_step", {"config": Config(budget=None)}, "budget is None"),
        ("scout_tokens", {"k": -1}, "k is -1"),
        ("scout_tokens", {"q": torch.zeros(2, 2, 8, 64).bfloat16()}, "q_len=1"),
        ("scout_tokens", {"selected": None, "keep_selected": True}, "selected is missing"),
        ("sketch_tokens", {"last": 0}, "last is 0"),
        ("sketch_tokens", {"sketch": Case([40, 70], dim=32).empty_sketch()}, "sketch has shape"),
        (
            "sketch_tokens",
            {"block_table": torch.zeros(2, 9).int()},
            "sketch_table has room for 128",
        ),
        ("select_tokens", {"config": Config(budget=None)}, "budget is None"),
    ],
)
def test_impossible_settings(backend, op, change, message):
    assert_refused(backend, op, arguments(op) | change, message)


@pytest.mark.parametrize("dim", [24, 528])
def test_unsupported_head_size(backend, dim):
    with pytest.raises(ValueError, match=f"head_dim {dim}, but it must be a multiple of 16 up to"):
        backend.ops.dense_decode(*Case([5], dim=dim).args)
