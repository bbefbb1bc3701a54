"""What holds for CUDA alone: graphs, streams, devices and chips."""

import subprocess
import sys

import pytest
import torch
from backends import Emulated, needs_emulator, needs_gpu
from cases import Case, check_decode, exactly, ints
from emulator import H100, SMALLEST, emulating
from tolerances import assert_as_accurate

from sfi_cuda import Config, ops, reference


def test_one_graph_replays_steps_of_any_lengths_and_slow_rows(cuda):
    case, config = Case([900, 900, 900], dim=128), Config(sink=2, recent=16, budget=62, scout=0)
    q, k, v, table, lens, norms = (x.to(cuda.device) for x in (*case.args, case.norms))
    start, slow = lens - 16, torch.ones(3, dtype=torch.bool, device=cuda.device)
    new, out = torch.zeros_like(q[:, :, :2]), torch.empty_like(q)
    scores = case.empty_scores().to(cuda.device)
    indices = case.indices(64).to(cuda.device)
    packed = ops.pack_tokens(k, v, table, lens, indices)

    sketch = ops.Sketch(*(x.to(cuda.device) for x in case.sketch()))
    fast, scouted = ~slow, []

    def step():
        cache = (k, v, table, lens)
        ops.append_tokens(new, new, *cache, key_norms=norms)
        ops.sketch_tokens(k, table, lens, sketch, last=1, recent=16)
        scouted[:] = [
            ops.scout_tokens(q, k, table, lens, sketch, start, 8, selected=indices, rows=fast)
        ]
        ops.mixed_decode(q, *cache, scouted[0], start, slow, scores, 2, 16, packed=packed, out=out)
        ops.select_tokens(scores, norms, table, lens, config, rows=slow, out=indices)
        ops.pack_tokens(*cache, indices, rows=slow, out=packed)

    step()
    replay = cuda.capture(step)
    for lengths, rows in [
        ([300, 100, 500], [1, 1, 1]),
        ([301, 700, 501], [0, 1, 0]),
        ([302, 701, 502], [0, 0, 0]),
        ([900, 702, 90], [1, 0, 1]),
        ([900, 703, 91], [0, 0, 0]),
    ]:
        lens.copy_(ints(lengths)), start.copy_(lens - 16), slow.copy_(ints(rows))
        fast.copy_(~slow), q.normal_(), new.normal_(), out.fill_(torch.nan)
        before = indices.clone()
        replay()
        assert torch.equal((scouted[0] >= 0).flatten(1).all(1), fast)
        both = torch.cat([before, scouted[0]], 2)
        args = [x.cpu() for x in (q, k, v, table, lens, both, start, slow, scores.clone())]
        exact = exactly("mixed_decode", *args, 2, 16)[0]
        assert_as_accurate(out.cpu(), exact, reference.mixed_decode(*args, 2, 16)[0])
        assert torch.equal((indices != before).flatten(1).any(1), slow)


@pytest.mark.parametrize("name", ["q", "out"])
def test_misaligned_rows_are_refused(cuda, name):
    case = Case([40])
    odd = torch.zeros(1, 1, 8, 68, dtype=torch.bfloat16)[..., 4:]
    values = {"q": case.q, "out": None, name: odd}
    with pytest.raises(ValueError, match=f"{name} must have .* aligned to 16 bytes"):
        cuda.ops.dense_decode(values["q"], *case.cache, out=values["out"])


def test_more_rows_than_the_planner_has_lanes(cuda):
    case = Case(torch.randint(150, (70,)).tolist(), heads=1)
    check_decode(cuda, "scored_decode", *case.args, 2, 8)


@needs_emulator
@pytest.mark.emulated
@pytest.mark.parametrize("chip", [H100, SMALLEST], ids=["H100", "smallest"])
@pytest.mark.parametrize("dim", [64, 96, 128, 256])
def test_every_chip_and_every_order_of_warps(chip, dim):
    case, results = Case([2500, 3, 700], dim=dim, q_len=2), []
    for seed in (1, 2):
        with emulating(**chip, seed=seed):
            results.append(check_decode(Emulated, "scored_decode", *case.args))
    assert all(map(torch.equal, *results))


@needs_emulator
@pytest.mark.emulated
@pytest.mark.parametrize("parts", [24, 25, 49, 24 * 24 + 1])
def test_a_unit_of_many_parts_is_merged_in_a_tree(parts):
    case = Case([parts * 128 - 5], heads=1, dim=16, page_size=128)
    with emulating(multiprocessors=300):
        check_decode(Emulated, "dense_decode", *case.args)


def test_slow_rows_beyond_the_first_warp_are_refreshed(cuda):
    case, config = Case([90] * 70, heads=1, dim=16), Config(recent=16, budget=16, scout=0)
    scores = torch.rand(case.empty_scores().shape).softmax(2)
    rows = torch.isin(torch.arange(70), ints([0, 31, 32, 40, 69]))
    args = (scores, case.norms, case.table, case.lens, config)
    out = cuda.ops.select_tokens(*args, rows=rows, out=torch.full((70, 1, 20), 7).int())
    assert torch.equal(out[rows], cuda.ops.select_tokens(*args)[rows])
    assert (out[~rows] == 7).all()


@needs_gpu
@pytest.mark.gpu
class TestOnAGpu:
    def test_a_side_stream(self):
        args = [x.cuda() for x in Case([3000, 500]).args]
        expected, q = ops.dense_decode(*args)[0], torch.zeros_like(args[0])
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # a kernel on another stream would see q still zero
            q.copy_(args[0])
            assert torch.equal(ops.dense_decode(q, *args[1:])[0], expected)

    def test_a_device_that_is_not_the_current_one(self):
        if torch.cuda.device_count() < 2:
            pytest.skip("there is only one GPU")
        args = Case([3000, 500]).args
        first, second = (ops.dense_decode(*(x.cuda(i) for x in args))[0].cpu() for i in (0, 1))
        assert torch.cuda.current_device() == 0
        torch.testing.assert_close(first, second)

    def test_a_new_thread_on_the_second_device_makes_no_context_on_the_first(self):
        if torch.cuda.device_count() < 2:
            pytest.skip("there is only one GPU")
        program = """if True:
            import concurrent.futures, torch, sfi_cuda
            torch.cuda.set_device(1)
            scores, lens = torch.rand(1, 1, 64).cuda(), torch.tensor([64]).int().cuda()
            pool = concurrent.futures.ThreadPoolExecutor()
            pool.submit(sfi_cuda.ops.topk_blocks, scores, lens, 4).result()
            assert not torch._C._cuda_hasPrimaryContext(0)"""
        subprocess.run([sys.executable, "-c", program], check=True)

    def test_cpu_and_cuda_tensors_mixed(self):
        *rest, lens = Case([40]).args
        with pytest.raises(ValueError, match="seq_lens is on device cpu, but q is on cuda:0"):
            ops.dense_decode(*(x.cuda() for x in rest), lens)
