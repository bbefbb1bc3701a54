import copy
import dataclasses

import pytest
import torch
from oracle import Oracle
from tiny import (
    BOUNDARIES,
    FAMILIES,
    LIMIT,
    SMALL,
    assert_follows_the_method,
    build,
    feed,
    generate,
    patch,
    prompt,
)
from tolerances import LOGITS, LOGITS_16_BIT, assert_logits
from transformers import DynamicCache

import sfi_cuda


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("budget", [None, 200])
def test_a_covering_budget_gives_the_stock_result(family, budget):
    model, prompts = build(family), [prompt(120), prompt(70)]
    tokens, logits = generate(model, prompts, 20)
    patch(model, budget=budget)
    ours = generate(model, prompts, 20)
    assert ours[0] == tokens
    assert_logits(ours[1], logits)
    assert sfi_cuda.stats(model) == sfi_cuda.Stats(0, 0, 38, 1.0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_small_budget_gives_the_method(family):
    model, prompts = build(family), [prompt(150)]
    stats = assert_follows_the_method(model, prompts, 50)
    assert stats.fast_steps > stats.slow_steps > 0
    dense = generate(model, prompts, 2)[1]
    patch(model, max_fast_steps=64)
    assert (generate(model, prompts, 2)[1] - dense).abs().max() > 100 * LOGITS


@pytest.mark.parametrize(
    "change",
    [
        {"pack": False},
        {"block_size": 8},
        {"sink": 0},
        {"recent": 1},
        {"max_fast_steps": 0},
        {"prefill_queries": 3, "alpha": 0.9},
    ],
    ids=str,
)
def test_settings(change):
    config = dataclasses.replace(SMALL, **change)
    assert_follows_the_method(build(), [prompt(130), prompt(20)], 40, config)


@pytest.mark.parametrize("do_sample", [False, True])
def test_left_padded_rows_equal_their_solo_runs(do_sample):
    prompts = [prompt(n) for n in (200, 131, 60, 30, 1)]
    stats = assert_follows_the_method(build(), prompts, 40, do_sample=do_sample)
    assert min(stats.slow_steps, stats.fast_steps, stats.dense_steps) > 0


@pytest.mark.parametrize("length", [1, 2, LIMIT - 1, LIMIT, LIMIT + 1])
def test_steps_are_dense_while_the_budget_covers_the_sequence(length):
    model, prompts = build(), [prompt(length)]
    stats = assert_follows_the_method(model, prompts, 60)
    covered = max(LIMIT - length, 0)
    assert stats.dense_steps == covered
    stock = generate(model, prompts, covered + 1)[1]
    patch(model)
    assert_logits(generate(model, prompts, covered + 1)[1], stock)


@pytest.mark.parametrize("family", ["llama", "deepseek_v2", "gpt_oss"])
@pytest.mark.parametrize("chunk", [7, 64, 129])
def test_chunked_prefill_selects_from_the_same_queries(family, chunk):
    assert_follows_the_method(
        build(family), [prompt(130), prompt(90)], 12, prefill_chunk_size=chunk
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_models(dtype):
    model, rows = build().to(dtype), [prompt(100)]

    config = dataclasses.replace(SMALL, budget=78)  # so wide that rounding barely moves the choice
    oracle, cache = Oracle(copy.deepcopy(model).float(), config, BOUNDARIES), DynamicCache()
    patch(model, config)
    for tokens in (rows[0], [1], [1]):
        exact = oracle.feed(tokens, prefill=len(tokens) > 1)
        assert (feed(model, cache, [tokens])[0] - exact).norm() < LOGITS_16_BIT * exact.norm()
    assert (sfi_cuda.stats(model).slow_steps, sfi_cuda.stats(model).fast_steps) == (1, 1)


@pytest.mark.parametrize("pack", [False, True])
def test_read_fraction_counts_selection_and_packing(pack):
    model, cache = build(), DynamicCache()
    patch(model, pack=pack)
    feed(model, cache, [prompt(100)])
    assert sfi_cuda.stats(model) == sfi_cuda.Stats()
    for token in (1, min(BOUNDARIES), 1):
        feed(model, cache, [[token]])
    norms = (102 - 22) * 4 / (2 * 16 * 4)
    read = LIMIT + (102 + norms + 26 * pack) + LIMIT
    assert sfi_cuda.stats(model) == sfi_cuda.Stats(1, 2, 0, pytest.approx(read / (101 + 102 + 103)))
