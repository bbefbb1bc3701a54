"""Rows shuffle, prompts come in chunks, and requests come and go, but each must get what it gets
alone from `patch`'s cache."""

import contextlib
import dataclasses
import math
import random
from unittest import mock

import pytest
import torch
from serving.engine import BOUNDARIES, OPTIONS, PAGES, PLAIN, ROWS, SMALL, Engine, Text
from tolerances import assert_logits

from sfi_cuda import Config, ops
from sfi_cuda._core.latent import Projection
from sfi_cuda._core.layer import AttentionOptions
from sfi_cuda._core.layout import HeadShape
from sfi_cuda._core.plan import DecodeTokens
from sfi_cuda._local.cache import LocalCache
from sfi_cuda._serving import flash as flash_module
from sfi_cuda._serving import sizes
from sfi_cuda._serving.batch import Batch, Step
from sfi_cuda._serving.flash import check_flash
from sfi_cuda._serving.pages import bytes_per_token
from sfi_cuda._serving.requests import Entry, Requests
from sfi_cuda._serving.schedule import Schedule
from sfi_cuda._serving.sizes import LayerShape, Sizes
from sfi_cuda._serving.tokens import Tokens

CPU = torch.device("cpu")
CONFIG = Config(**SMALL, pack=False)
LAYERS = (PLAIN, PLAIN, PLAIN._replace(source=0))
FP8 = [PLAIN._replace(heads=PLAIN.heads._replace(is_fp8=True), name=f"layer {n}") for n in "01"]
UNEVEN = (PLAIN, LayerShape(3, HeadShape(1, 40, torch.float32, v_head_dim=24)))


def serve(engine, new, prompts=(250, 1, 40, 120, 380, 129, 3), chunks=(1, 7, 128)):
    rng, pages = random.Random(0), torch.randperm(PAGES).view(-1, 4).tolist()
    texts = [Text(n, new + i, pages.pop(), engine.sizes.layers) for i, n in enumerate(prompts)]
    while left := [text for text in texts if text.done < text.length][:ROWS]:
        chosen = rng.sample(left, rng.randint(max(len(left) - 1, 1), len(left)))
        engine.step({t: max(min(t.prompt - t.done, rng.choice(chunks)), 1) for t in chosen})
    alone = [text.alone(engine.sizes.config, engine.device) for text in texts]
    for text, (expected, _) in zip(texts, alone, strict=True):
        for ours, theirs in zip(text.results(), expected, strict=True):
            assert_logits(ours, theirs)
    assert not engine.state.running
    ours = engine.state.tally.stats()
    for name in ("slow_steps", "fast_steps", "dense_steps"):
        assert getattr(ours, name) == sum(getattr(stats, name) for _, stats in alone)
    assert (ours.fast_steps > 0) == (engine.sizes.config.budget is not None)


@pytest.mark.parametrize(
    "settings", [{}, {"pack": True}, {"scout": 0}, {"recent": 130}, {"budget": None}], ids=str
)
@pytest.mark.parametrize("launch", [1, sizes.LAUNCH_BYTES])
def test_each_request_equals_its_solo_run(settings, launch):
    with mock.patch.object(sizes, "LAUNCH_BYTES", launch):
        serve(Engine(dataclasses.replace(CONFIG, **settings), CPU, LAYERS), 24)


def test_layers_of_other_shapes():
    serve(Engine(CONFIG, CPU, UNEVEN), 12)


def test_fp8_keeps_a_requests_exact_keys_when_it_gets_a_slot():
    """A later chunk would read rounded keys, so each prompt comes whole."""
    engine = Engine(dataclasses.replace(CONFIG, cache_dtype="fp8"), CPU, FP8)
    serve(engine, 16, chunks=[512])


@pytest.mark.parametrize("prompt", [1, 40])
def test_fp8_refuses_huge_keys_and_judges_new_weights_again(prompt):
    (engine := Engine(CONFIG, CPU, FP8)).state.forget()
    assert not engine.state.fits_graph(1, [5])
    engine.finish(Text(prompt, 16, [0, 1, 2, 3], FP8))
    assert engine.state.fits_graph(1, [5])

    engine.state.forget()
    text = Text(prompt, 1, [0, 1, 2, 3], FP8)
    text.qkv[1][1][..., 5] += 300
    with pytest.raises(ValueError, match=r"layer 1 .* without an fp8 cache"):
        engine.finish(text)


def test_a_smaller_cache_at_the_same_address_is_noticed():
    engine = Engine(CONFIG, CPU, [PLAIN])
    engine.finish(Text(200, 1, [0, 1, 2, 3], [PLAIN]))
    engine.memory[0] = engine.memory[0][:8]
    with pytest.raises(ValueError, match="block_table"):
        engine.finish(Text(200, 1, [0, 8, 2, 3], [PLAIN]))


GRAPHED = {"new": 9, "prompts": (130, 42, 3, 60, 250, 50), "chunks": (100, 128, 1)}


def test_graphs_replay_while_requests_arrive_move_turn_slow_and_leave(cuda):
    with mock.patch.object(sizes, "LAUNCH_BYTES", 1):  # The rows then share room for 512 tokens.
        engine = Engine(CONFIG, cuda.device, LAYERS[::2], graph_rows=[2, 4])
        assert engine.state.tally.sums.tolist() == [0] * 5
        assert all((x == -1).all() for x in engine.memory)
        serve(engine, **GRAPHED)
    assert engine.replays >= 10
    assert engine.state.tally.stats().slow_steps > 0


@pytest.mark.parametrize("name", ["_seq_lens", "_lengths", "_slots"])
def test_a_replay_goes_wrong_if_a_buffer_is_made_anew(cuda, name):
    engine, load = Engine(CONFIG, cuda.device, [PLAIN], graph_rows=[1]), Schedule.load

    def with_a_new_buffer(self, *step):
        captured = self._lines[["_seq_lens", "_slots", "_lengths"].index(name)]
        before = captured.clone()
        load(self, *step)
        setattr(self, name, captured.clone())
        captured.copy_(before)

    with mock.patch.object(Schedule, "load", with_a_new_buffer), pytest.raises(AssertionError):
        serve(engine, 3, prompts=[130], chunks=[512])
    assert engine.replays == 3
    with contextlib.suppress(ValueError):  # A kernel may have noticed too.
        ops.check_faults()


def test_planning_a_replay_never_reads_the_device():
    shape = Sizes(CONFIG, LAYERS, torch.device("meta"), ROWS, 512, 512)
    state, ids = Requests(shape, ROWS, BOUNDARIES), torch.zeros(4, dtype=torch.int32, device="meta")
    entries = [Entry(state.admit(b, 20), b, b, 1, 30 + 100 * b) for b in range(3)]
    assert Step(state, entries, ids[:, None], ids).fits_graph(4)
    state.schedule.advance()
    assert [entry.request.slot < ROWS for entry in entries] == [False, True, True]


def paged_attention(tokens, keys, values, chunks):
    """What a flash kernel promises."""
    starts, (scale, _, sinks, _, _), totals = chunks.starts.tolist(), tokens.options, []
    lengths = chunks.starts.diff() if chunks.table is None else chunks.seq_lens
    assert (chunks.largest, chunks.longest) == (chunks.starts.diff().max(), lengths.max())
    for b, length in enumerate(lengths.tolist()):
        own = slice(starts[b], starts[b + 1])
        q, k, v = tokens.q[own], keys[own], values[own]
        if chunks.table is not None:
            pages = chunks.table[b, : -(-length // 128)]
            k, v = (x[pages].flatten(0, 1)[:length] for x in (keys, values))
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).double() for x in (k, v))
        logits = torch.einsum("nhd,mhd->hnm", q.double(), k) * scale
        if chunks.is_causal:
            logits += torch.full((len(q), length), -torch.inf).triu(length - len(q) + 1)
        lse = logits.logsumexp(2)
        totals.append(lse if sinks is None else lse.logaddexp(sinks[:, None].double()))
        tokens.out[own] = torch.einsum("hnm,mhd->nhd", (logits - totals[-1][..., None]).exp(), v)
    return torch.cat(totals, 1).float()


@pytest.mark.parametrize("slab", [128, 384, 8192])
def test_fp8_prompts_on_a_flash_kernel_equal_those_on_torchs(monkeypatch, slab):
    monkeypatch.setattr(flash_module, "SLAB_TOKENS", slab)
    results, kernel = [], mock.Mock(side_effect=paged_attention)
    for flash in (None, kernel):
        torch.manual_seed(0)
        engine = Engine(dataclasses.replace(CONFIG, cache_dtype="fp8"), CPU, FP8, flash=flash)
        a, b, c, d = texts = [Text(400, 0, list(range(i, 16, 4)), FP8) for i in range(4)]
        engine.step({a: 300, b: 130, d: 128})
        engine.step({a: 50, b: 1, c: 257, d: 9})
        engine.finish(*texts)
        results.append([text.results() for text in texts])
    assert_logits(*results)
    widened = [call.args[1] for call in kernel.call_args_list if not call.args[3].is_causal]
    assert max(map(len, widened)) == min(slab // 128, 10)


@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_flash_kernel_with_another_log_sum_exp_is_refused_for_fp8(has_sinks):
    shape = LayerShape(4, HeadShape(2, 64, torch.bfloat16, is_fp8=True))
    check_flash(paged_attention, shape, has_sinks, CPU)
    with pytest.raises(RuntimeError, match="flash kernel gives a wrong result"):
        check_flash(lambda *x: paged_attention(*x) / math.log(2), shape, has_sinks, CPU)


def test_all_prompts_of_a_step_take_one_call_of_a_flash_kernel():
    flash = mock.Mock(side_effect=paged_attention)
    serve(Engine(CONFIG, CPU, LAYERS, flash=flash), 8)
    flash.reset_mock()
    texts = [Text(n, 0, list(range(4 * n, 4 * n + 4)), LAYERS) for n in (2, 3, 7)]
    Engine(CONFIG, CPU, LAYERS, flash=flash).finish(*texts)
    assert flash.call_count == len(LAYERS)


def test_a_flash_kernel_that_ignores_our_strides_is_refused():
    def contiguous(tokens, k_cache, v_cache, chunks):
        strides = k_cache.transpose(1, 2).contiguous().transpose(1, 2).stride()
        paged_attention(tokens, k_cache.as_strided(k_cache.shape, strides), v_cache, chunks)

    shape = LayerShape(4, HeadShape(2, 64, torch.bfloat16))
    check_flash(paged_attention, shape, False, CPU)
    with pytest.raises(RuntimeError, match="flash kernel gives a wrong result"):
        check_flash(contiguous, shape, False, CPU)


@pytest.mark.parametrize("settings", [{}, {"budget": None}], ids=str)
def test_mla_equals_the_absorbed_form(settings):
    config, heads = dataclasses.replace(CONFIG, **settings), HeadShape(1, 48, torch.float32, 32)
    shape = Sizes(config, (LayerShape(3, heads, expanded_dim=24),), CPU, ROWS, 512, 512)
    projection = Projection(torch.randn(3, 8, 32) / 3, torch.randn(3, 32, 12) / 6)
    q, k, ids = torch.randn(220, 3, 24), torch.randn(220, 1, 48), torch.randint(8, (220,)).int()
    state, out = Requests(shape, 1, BOUNDARIES), torch.full((220, 3, 12), torch.nan)
    memory = torch.full((2, 128, bytes_per_token(config, heads)), -1, dtype=torch.int8)
    cache, table, expected = LocalCache(config, 1, CPU, depth=1), torch.tensor([[1, 0]]).int(), []
    absorbed = torch.cat([torch.einsum("nhd,hdl->nhl", q[..., :8], projection.keys), q[..., 8:]], 2)
    for first, end in [(0, 150), (150, 200), *((i, i + 1) for i in range(200, 220))]:
        own, mask = slice(first, end), torch.ones(1, end, dtype=torch.bool)
        step = Step(state, [Entry(state.admit("", 200), 0, 0, end - first, end)], table, ids[own])
        tokens = Tokens(q[own], k[own], None, out[own], OPTIONS, projection)
        Batch(state, step, table).attend(0, memory, tokens, None)

        fed = [DecodeTokens(ids[own], BOUNDARIES)]
        cache.begin(step := cache.plan(mask, first, fed) if end > 200 else cache.plan_prefill(mask))
        new = (x[None, own].transpose(1, 2) for x in (absorbed, k))
        expected.append(step.attend(0, *new, None, AttentionOptions(OPTIONS.scale, v_dim=32))[0])
        cache.commit()
    assert_logits(out, torch.einsum("nhl,hld->nhd", torch.cat(expected), projection.values))
    assert state.tally.stats() == cache.tally.stats()


def test_a_prefix_that_a_short_request_is_computing_in_the_same_step():
    config = dataclasses.replace(CONFIG, recent=200)
    short, long = Text(130, 0, [3, 4, 5, 6], [PLAIN]), Text(380, 20, [3, 7, 8, 9], [PLAIN])
    for ours, theirs in zip(long.qkv[0], short.qkv[0], strict=True):
        ours[:128] = theirs[:128]
    long.done = 128
    Engine(config, CPU, [PLAIN]).finish(long, short)
    assert_logits(long.results()[0][128:], long.alone(config, CPU)[0][0][128:])


def test_a_request_that_finds_no_slot_reads_all_its_tokens_until_one_is_free():
    engine = Engine(CONFIG, CPU, [PLAIN], slots=1)
    first, second = Text(200, 5, [0, 1, 2, 3], [PLAIN]), Text(200, 12, [4, 5, 6, 7], [PLAIN])
    with pytest.warns(UserWarning, match="1 slots, and more long requests"):
        engine.finish(first, second)
    assert_logits(first.results(), first.alone(CONFIG, CPU)[0])
    # Its first step with a slot is slow, and so dense too.
    ours, dense = second.results()[0], second.alone(Config(budget=None), CPU)[0][0]
    assert_logits(ours[:206], dense[:206])
    assert (ours[206] - dense[206]).abs().max() > 0.01
    assert engine.state.slotless_steps == 5


def test_a_step_that_fails_halfway_leaves_no_selection_behind():
    engine, text = Engine(CONFIG, CPU, LAYERS), Text(200, 3, [0, 1, 2, 3], LAYERS)
    engine.step({text: 200})
    engine.step({text: 1}, fail_after=1)
    assert not engine.state.running
    engine.finish(text)
    for ours, dense in zip(text.results(), text.alone(Config(budget=None), CPU)[0], strict=True):
        assert_logits(ours[:201], dense[:201])


@pytest.mark.parametrize("settings", [{}, {"pack": True}, {"cache_dtype": "fp8"}], ids=str)
def test_the_reserve_is_what_the_slots_take(settings):
    heads = HeadShape(2, 64, torch.bfloat16, is_fp8="cache_dtype" in settings)
    layers = LayerShape(4, heads), LayerShape(4, heads, source=0)
    shape = Sizes(Config(**{"pack": False} | settings), layers, CPU, 9, 8192, 512)
    held = sum(x.nbytes for own in Requests(shape, 5, BOUNDARIES)._buffers for x in own.values())
    assert shape.held_bytes(5) == held > 0


def qwen3_4b(is_fp8=False, rows=1024):
    layers = (LayerShape(32, HeadShape(8, 128, torch.bfloat16, is_fp8=is_fp8)),) * 36
    return Sizes(Config(pack=False), layers, torch.device("cuda"), rows, 262144, 16384)


def test_slots_follow_the_long_requests_that_the_cache_can_hold():
    shape, memory = qwen3_4b(), 60 << 30
    slots, request = shape.slots_for(memory, shares_pages=False), 6144 * 36 * 8 * 2 * 128 * 2
    assert 0.9 * memory < slots * request < memory
    assert shape.held_bytes(slots) < 0.7 * 2**30
    assert dataclasses.replace(shape, context=6144).slots_for(memory, shares_pages=True) == 0


@pytest.mark.parametrize(("shape", "least"), [(qwen3_4b(), 256), (qwen3_4b(True, 256), 128)])
def test_requests_that_share_a_prompt_get_slots_within_a_twentieth_of_the_cache(shape, least):
    slots = shape.slots_for(60 << 30, shares_pages=True)
    assert slots >= least
    assert shape.held_bytes(slots) <= 3 << 30


def test_one_long_request_among_short_ones_fits_a_graph():
    shape = qwen3_4b()
    assert shape.fits_launch(32, [131072] + [500] * 31)
    assert shape.fits_launch(32, [131072] + [16384] * 31)
    assert shape.fits_launch(512, [6144] * 512)
    assert not shape.fits_launch(32, [131072] * 32)
