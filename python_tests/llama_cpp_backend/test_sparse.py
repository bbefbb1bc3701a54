"""Slow and fast steps, while llama.cpp does what it likes to its cache."""

import random

import ggml
import pytest
import torch
from engine import LAYERS, Engine, exact, mask_of

SETTINGS = "budget=128,recent=32,max_fast_steps=20"


def counts_of(engine):
    return {kind: n // LAYERS for kind, n in engine.context.close().items() if n}


def decoding(start, settings=SETTINGS, **options):
    """A sequence of 1,003 tokens, which has taken a slow step and two fast ones."""
    engine = Engine(start(settings), **options)
    engine.batch("a" * 1000)
    engine.decode("a", 3, aim=500)
    return engine


@pytest.mark.parametrize("more", ["", ",pack=false", ",fine_sketch=false,estimate_unread=false"])
@pytest.mark.parametrize("is_mla", [False, True])
def test_fast_steps_find_any_token(start, more, is_mla):
    engine = decoding(start, SETTINGS + more, is_mla=is_mla)
    engine.decode("a", 147)
    assert counts_of(engine) == {"prefill": 1000, "slow": 8, "fast": 142}


def test_a_fast_step_really_leaves_tokens_unread(start):
    engine = decoding(start, SETTINGS + ",scout=0")
    with pytest.raises(AssertionError, match="not close"):
        engine.decode("a", 10)


@pytest.mark.parametrize("settings", ["budget=none", "", SETTINGS + ",dense_until=1003"])
def test_steps_that_stay_dense(start, settings):
    assert counts_of(decoding(start, settings)) == {"prefill": 1000, "dense": 3}


def test_interleaved_sequences_have_their_own_selections(start):
    engine = Engine(start(SETTINGS + ",scout=0"))
    engine.batch("abc" * 400)
    for step in range(12):
        engine.batch(["abc", "ca", "b" + "d" * 20][step % 3], aim=100 if step % 3 < 2 else 0)
    assert counts_of(engine) == {"prefill": 1280, "slow": 3, "fast": 21}


def test_sequences_that_share_a_prefix(start):
    engine = decoding(start)
    engine.sequences |= {name: engine.sequences["a"][:n] for name, n in (("b", 1003), ("c", 600))}
    for names in ["abc"] * 5 + ["a", "b", "c"] * 5:
        engine.batch(names)
    counts = counts_of(engine)
    assert (counts["slow"], counts["fast"] + counts.get("dense", 0)) == (3, 30)
    assert counts["fast"] >= 29


def test_rejected_drafts_cost_no_slow_step(start):
    """Until some are rejected, drafts cannot be told from a prompt."""
    engine = decoding(start, SETTINGS + ",max_fast_steps=300")
    for step in range(40):  # They cross the end of a sketch's group several times.
        engine.batch("a" * 5)
        del engine.sequences["a"][len(engine.sequences["a"]) - (4, 4, 3, 4, 0)[step % 5] :]
    engine.decode("a", 40)
    assert counts_of(engine) == {"prefill": 1000, "dense": 5, "slow": 2, "fast": 236}


def test_drafts_that_are_taken_again_from_their_first_token(start):
    """So llama.cpp rejects them for a recurrent model. The token comes back to the same cell."""
    engine = decoding(start, SETTINGS + ",max_fast_steps=200")
    write = engine.write
    for _ in range(5):
        engine.write = write
        engine.batch("a" * 5)
        del engine.sequences["a"][-5:]
        engine.write = lambda cells: None
        engine.batch("a" * 3)
    assert counts_of(engine) == {"prefill": 1000, "dense": 5, "slow": 2, "fast": 36}


def test_a_prompt_in_short_pieces_stays_exact(start):
    engine = decoding(start, SETTINGS + ",scout=0")
    for size in (9, 16, 4):
        engine.batch("a" * size)
    assert counts_of(engine) == {"prefill": 1000, "dense": 29, "slow": 1, "fast": 2}


def test_a_negative_thread_count_means_the_default(start):
    engine = decoding(start)
    ggml.set_threads(engine.context.handle, -1)
    engine.decode("a", 3)


def test_a_new_turn_selects_anew(start):
    engine = decoding(start, SETTINGS + ",scout=0")
    engine.batch("a" * 100)
    engine.decode("a", 3, aim=200)
    assert counts_of(engine) == {"prefill": 1100, "slow": 2, "fast": 4}


def test_another_end_for_a_question_is_not_taken_for_drafts(start):
    engine = decoding(start)
    del engine.sequences["a"][-50:]
    engine.batch("a" * 10)
    assert counts_of(engine) == {"prefill": 1000, "dense": 10, "slow": 1, "fast": 2}


def test_streams_of_the_same_length_stay_apart(start):
    """Each runs in a batch of its own, and the two masks have the same address and values."""
    context, mask = start(SETTINGS), mask_of([[0]], 1024)
    k, v = (torch.randn(2, 1024, 1, 64).half() for _ in "kv")
    for length in range(1000, 1006):
        mask[..., :length] = 0
        if length == 1004:
            k[1, 500] *= -1
        for stream in (slice(0, 1), slice(1, 2)):
            arguments = (k[stream, [500]].float(), k[stream], v[stream], mask, 0.5)
            out = ggml.attend(context.handle, *arguments)
            torch.testing.assert_close(out.double(), exact(*arguments), atol=0.02, rtol=0)
    assert context.close()["slow"] == 3


def shift(engine):
    cells = engine.sequences["a"]
    del cells[4:300]
    engine.k[:, :, cells[4:]] = engine.k[:, :, cells[4:]].roll(1, -1)


def edit(engine):
    del engine.sequences["a"][400:]
    engine.batch("a" * 603)


def turn_keys(engine, cells, layers=slice(None)):
    engine.k[layers, :, cells] *= -1


CHANGES = {
    "a restored state of the same length": lambda e: e.write(e.sequences["a"]),
    "one other token": lambda e: e.write([500]),
    "one key turned": lambda e: turn_keys(e, [500]),
    "the same tokens under another adapter": lambda e: e.write(e.sequences["a"], slice(1, None)),
    "another adapter for the last tokens": lambda e: e.write([*range(900, 1003)], slice(1, None)),
    "a context shift": shift,
    "an edit": edit,
    "a truncation": lambda e: e.sequences["a"].__delitem__(slice(960, None)),
    "a removed token": lambda e: e.sequences["a"].pop(7),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_no_step_uses_a_stale_sketch_or_selection(start, change):
    engine = decoding(start)
    change(engine)
    for aim in (500, 500, 500, -60, -70, None, None):
        engine.batch("a", aim)
    assert counts_of(engine)["fast"] >= 2 + 5


def test_the_recent_window_follows_the_tokens_through_a_shift(start):
    """Without a scout, only the window holds a token that came after the slow step."""
    engine = decoding(start, SETTINGS + ",scout=0")
    shift(engine)
    engine.decode("a", 2, aim=0)
    for aim in (-1, -2, -20, -32):
        engine.batch("a", aim)
    assert counts_of(engine)["fast"] == 2 + 4


def test_a_restored_state_does_not_inherit_a_shifted_order(start):
    engine = decoding(start, SETTINGS + ",scout=0")
    shift(engine)
    engine.decode("a", 40, aim=0)
    engine.sequences.clear()
    engine.append("a", 1100)
    engine.decode("a", 2, aim=0)
    engine.batch("a", -30)


def test_a_sliding_window_stays_dense(start):
    engine = decoding(start)
    for _ in range(5):
        engine.sequences["a"].pop(0)
        engine.batch("a")
    assert counts_of(engine) == {"prefill": 1000, "dense": 5, "slow": 1, "fast": 2}


def test_layers_that_share_a_cache_select_for_their_own_queries(start):
    context = start(SETTINGS + ",scout=0")
    k, v = torch.randn(2, 1, 1024, 1, 64).half()
    for length in range(1000, 1005):
        mask = mask_of([list(range(length))], 1024)
        for target in (100, 600):
            q = k[:, [target]].float()
            out = ggml.attend(context.handle, q, k, v, mask, 0.5, name=f"Qcur-{target}")
            torch.testing.assert_close(out.double(), exact(q, k, v, mask, 0.5), atol=0.02, rtol=0)
    assert context.close()["fast"] == 6


@pytest.mark.parametrize("seed", range(4))
def test_random_edits(start, seed):
    rng, engine = random.Random(seed), Engine(start(SETTINGS))
    engine.batch("ab" * 300)
    for _ in range(60):
        name, other = rng.sample("ab", 2)
        cells, cut = engine.sequences[name], rng.randrange(1, 80)
        match rng.randrange(12):
            case 0:
                del cells[max(len(cells) - cut, 200) :]
            case 1 if len(cells) > 300:
                del cells[4 : 4 + cut]
            case 2:
                engine.write(rng.sample(cells, 1 + cut % 2))
            case 3:
                engine.sequences[other] = cells[: max(len(cells) - cut, 200)]
            case 4:
                engine.append(name, cut)
            case 5:
                engine.batch(name * cut + other)
        engine.batch(rng.choice(["a", "ab", "ab", "baaa"]))
    assert counts_of(engine)["fast"] > 40
