"""A tape repeats its ops on new data. Its own kernels give torch's bits on each instruction set."""

import operator

import pytest
import torch
from backends import BACKENDS, Cpu

from sfi_cuda._native import kernels, tape
from sfi_cuda._native.graphs import CaptureError

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
ROOM = 1 << 24
# Views of a [3, 5, 37] tensor, and of another that is broadcast to it.
LAYOUTS = [
    lambda a, b: (a, b),
    lambda a, b: (a[..., :32], b[0, 0, :32]),
    lambda a, b: (a.transpose(0, 1), b[:, :1, :1].transpose(0, 1)),
    lambda a, b: (a[..., 1::2], b[:1, :, ::2][..., :18]),
    lambda a, b: (a.permute(2, 0, 1), b.permute(2, 0, 1)[:, :1]),
    lambda a, b: (a[1, 2, 3:4], b[2, 1, 5:6]),
    lambda a, b: (a[:, :, :1], b),
]


@pytest.fixture(params=[x for x in BACKENDS if isinstance(x, Cpu)], ids=str, autouse=True)
def _isa(request):
    with request.param.active():
        yield


def replayed(run, *inputs, kinds=("elementwise",)):
    """Records `run`, draws the inputs anew, poisons the result, and replays."""
    replay, result = tape.capture(run, ROOM)
    assert set(replay.native.counts()) == set(kinds)
    for x in inputs:
        x.copy_(torch.randn(x.shape) * 3)
    result.fill_(torch.nan)
    replay()
    return result


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_arithmetic_rounds_once(op, dtype):
    whole = [torch.randn(3, 5, 37).to(dtype) for _ in range(2)]
    for layout in LAYOUTS:
        a, b = layout(*whole)
        result = replayed(lambda a=a, b=b: op(a, b), *whole)
        assert torch.equal(result, op(a, b))
        limits = torch.finfo(dtype)
        exact = op(a.double(), b.double())
        torch.testing.assert_close(result, exact.to(dtype), rtol=limits.eps, atol=limits.tiny)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "op",
    [
        lambda x: x + 1e-3,
        lambda x: x - 0.3,
        lambda x: x * 0.263,
        lambda x: x / 7.1,
        lambda x: x * 12,
        lambda x: x.pow(2),
        lambda x: -x,
        lambda x: torch.cat([x[..., 20:], x[..., :0], x[..., :20]], -1),
        lambda x: torch.cat([x.mT, x.mT]),
        lambda x: x.clone().mul_(x),
        lambda x: x.new_zeros(x.shape).add_(x),
        lambda x: x.float() * x,
    ],
)
def test_numbers_and_copies(op, dtype):
    x = torch.randn(3, 5, 37).to(dtype)
    assert torch.equal(replayed(lambda: op(x), x), op(x))


@pytest.mark.parametrize("target", FLOATS, ids=str)
@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_casts(source, target):
    x = torch.zeros(2, 1000, dtype=source)
    replay, result = tape.capture(lambda: x.to(target, copy=True), ROOM)
    x.copy_(torch.randn(2, 1000) * torch.logspace(-12, 8, 1000))
    x[0, :4] = torch.tensor([torch.inf, -torch.inf, torch.nan, -0.0])
    replay()
    torch.testing.assert_close(result, x.to(target), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_linear_layers_that_share_an_input(dtype, rows):
    x = torch.randn(rows, 200).to(dtype)
    weights = [torch.randn(n, 200).to(dtype) for n in (301, 7, 150)]

    def run():
        return torch.cat([kernels._linear(x, weight, None, None) for weight in weights], 1)

    result = replayed(run, x, *weights, kinds=["linear", "elementwise"])
    assert torch.equal(result, run())
    exact = x.double() @ torch.cat(weights).double().T
    torch.testing.assert_close(result.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-3)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_team_of_threads_runs_many_loops(threads):
    x, weight, before = torch.randn(2, 512), torch.randn(512, 512) / 23, torch.get_num_threads()

    def run():
        y = x
        for _ in range(100):
            y = kernels._linear(y, weight, None, None) * 0.9
        return y

    try:
        torch.set_num_threads(threads)
        assert torch.equal(replayed(run, x, kinds=["linear", "elementwise"]), run())
    finally:
        torch.set_num_threads(before)


def test_an_error_in_a_replay_is_raised_and_leaves_the_threads_usable():
    x, index = torch.randn(3, 4), torch.tensor([1])
    replay, result = tape.capture(lambda: x.index_select(0, index) * 2, ROOM)
    index[0] = 7
    with pytest.raises(RuntimeError, match="index_select failed in a replayed step"):
        replay()
    index[0] = 2
    replay()
    assert torch.equal(result, x[2:] * 2)


@pytest.mark.parametrize(
    ("op", "kind"),
    [
        (lambda x: x.mean(-1, keepdim=True), "dispatch"),
        (torch.nn.functional.silu, "dispatch"),
        (lambda x: x.abs().pow(-0.5), "dispatch"),
        (lambda x: x.clamp(-1, 1), "call"),
    ],
)
def test_other_ops_run_torchs_kernel(op, kind):
    x = torch.randn(4, 33)
    assert torch.equal(replayed(lambda: op(x), x, kinds=[kind]), op(x))


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * x.tolist()[0],
        lambda x: x[x > 0],
        lambda x: x + 1 if x.any() else x,
        lambda x: x + torch.rand(3),
    ],
)
def test_what_a_replay_could_not_repeat_is_refused(op):
    x = torch.randn(3)
    with pytest.raises(CaptureError, match=r"read|random"):
        tape.capture(lambda: op(x), ROOM)
