"""A layer's launches: how many there are, how they spread, and that they need all their fences."""

import json
import re
from pathlib import Path

import pytest
import torch
from backends import needs_emulator
from cases import Case, ints
from emulator import emulating, machine, projection

from sfi_cuda import Config, ops, reference
from sfi_cuda._selftest.workload import Heads

pytestmark = [needs_emulator, pytest.mark.emulated]
SOURCES = Path(__file__).parents[2] / "csrc/cuda"


@pytest.mark.machine_code
def test_a_fast_layer_at_128k_on_an_h100():
    chip = projection.CHIPS["h100"]
    step = projection.steps_of(Heads(32, 8, 128), 1, 2**17)["fast"]
    launches = {launch.kernel: launch for launch in projection.launches_of(step, chip)}
    working = {name: sum(map(projection.has_work, x.blocks)) for name, x in launches.items()}
    assert [name for name, blocks in working.items() if not blocks] == ["refresh"]
    assert list(launches) == ["scout_scan", "scout_choose", "attend", "refresh"]

    # scripts/gpu reports its figures beside these. Another nvcc may differ a little.
    stored = json.loads((SOURCES.parents[1] / "benchmarks/qwen3-4b/projection.json").read_bytes())
    projected = sum(projection.cost_of(x, chip).total for x in launches.values()) * 1e6
    assert projected == pytest.approx(stored["figures"]["1 x 131072: fast layer, µs"], rel=0.1)

    # A block of top-k takes a whole multiprocessor. The extra key's 32 blocks come last.
    choosers = launches["scout_choose"].blocks[:-32]
    assert 100 <= sum(map(projection.has_work, choosers)) <= chip.multiprocessors
    assert max(block.bytes for block in choosers) < 2**17 * 4 / 4

    # What comes from DRAM is the sketch, the tokens in view, the fit, and little else.
    needed = 8 * (1022 * 4 * ops.sketch_words(128, fine=True) + 2308 * 512 + 131 * 512)
    assert needed <= sum(launch.bytes_fresh for launch in launches.values()) <= 1.02 * needed


def test_a_long_row_among_short_ones_is_ranked_by_many_blocks():
    scores, lens = torch.randn(12, 8, 2**16), ints([300] * 5 + [2**16] + [9000] * 6)
    with emulating(132, counting=True):
        picks = ops.topk_blocks(scores, lens, 200)
        blocks = machine.take_counts()[-1].blocks
    assert torch.equal(picks, reference.topk_blocks(scores, lens, 200))
    assert max(block.bytes for block in blocks) < 2**16 * 4 / 2


def test_so_is_the_one_slow_row_of_a_large_batch():
    """Its top-k would otherwise take a single block for each head."""
    scores, lens = torch.randn(9, 2, 2**15), ints([2**15] * 9)
    config, table = Config(budget=64, scout=0), torch.arange(256).int().expand(9, -1).contiguous()
    arguments = scores.softmax(2), torch.ones(256, 128, 2), table, lens, config
    with emulating(16, counting=True):
        ops.select_tokens(*arguments, rows=torch.arange(9) == 4)
        blocks = machine.take_counts()[-1].blocks
    last = max(block.phase for block in blocks)
    assert sum(block.phase == last for block in blocks) == 16


def use_every_fence_and_atomic():
    ops.topk_blocks(torch.randn(1, 1, 9000), ints([9000]), 50)
    config, case = Config(recent=16, budget=64, scout=64), Case([300, 300], dim=16, page_size=128)
    shape = {"kv_heads": 2, "head_dim": 16, "dtype": torch.bfloat16}
    layer = ops.Layer.empty(config, pages=len(case.k), slots=2, **shape)
    layer.k_cache.copy_(case.k), layer.v_cache.copy_(case.v), layer.key_norms.copy_(case.norms)
    rows, zeros = (case.table, case.lens), ints([0, 0])
    ops.sketch_tokens(layer.k_cache, *rows, ops.Sketch(layer.sketch, case.table))
    slow = ops.schedule_step(case.lens, zeros, config)
    fast = ops.schedule_step(case.lens, slow.fast_left, config, tokens=zeros, boundaries=slow.fast)
    for plan in (slow, fast):
        counters = torch.zeros(5, dtype=torch.int64)
        ops.layer_step(case.q, None, None, layer, *rows, plan, config, counters=counters)
    ops.dense_decode(case.q, case.k, case.v, case.table, -case.lens)


def test_removing_any_fence_or_atomic_is_a_race():
    written = {
        f"{path.resolve()}:{number}"
        for path in SOURCES.rglob("*.*")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.search(r"hw::(fence|take_ticket|wait_until|atomic_\w+)\(", line)
    }
    with emulating():
        machine.settings.lists_sites = True
        use_every_fence_and_atomic()
    sites = machine.take_sites()
    assert {str(Path(site).resolve()) for site in sites} == written
    for site in sites:
        with emulating(without=site), pytest.raises(RuntimeError, match="race in"):
            use_every_fence_and_atomic()
