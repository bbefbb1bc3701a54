"""`dense_until` keeps rows dense beyond what the budget covers."""

import dataclasses

import pytest
import torch
from tiny import SCOUTING, Tokenizer, assert_follows_the_method, build, generate, prompt
from tolerances import assert_logits

import sfi_cuda


def steps(model):
    stats = sfi_cuda.stats(model)
    return stats.dense_steps, stats.slow_steps, stats.fast_steps


@pytest.mark.parametrize(
    "settings", [{}, {"pack": False}, {"budget": 2048}, {"config": sfi_cuda.Config()}], ids=range(4)
)
def test_selection_starts_after_6144_tokens(settings):
    model, prompts = build(max_position_embeddings=8192), [prompt(6140)]
    stock = generate(model, prompts, 5)[1]
    sfi_cuda.patch(model, Tokenizer(), **settings)
    assert_logits(generate(model, prompts, 9)[1][:, :5], stock)
    assert steps(model) == (4, 1, 3)


@pytest.mark.parametrize(
    "given",
    [{"budget": 2047, "recent": 257}, {"dense_until": 0}, {"config": sfi_cuda.Config.paper()}],
    ids=["budget", "dense_until", "paper"],
)
def test_other_settings_select_as_soon_as_the_budget_does_not_cover_the_row(given):
    model = build(max_position_embeddings=8192)
    sfi_cuda.patch(model, Tokenizer(), **given)
    generate(model, [prompt(2304)], 6)
    assert steps(model) == (4, 1, 0)


@pytest.fixture
def scaled_down():
    return dataclasses.replace(SCOUTING, dense_until=140)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_each_row_has_its_own_turn(scaled_down, cache):
    prompts = [prompt(n) for n in (200, 135, 90)]
    options = {"cache_implementation": cache}
    stats = assert_follows_the_method(build(), prompts, 13, scaled_down, **options)
    assert stats.dense_steps == 5 + 12


def test_each_row_has_its_own_turn_on_cuda(scaled_down, cuda):
    prompts = [prompt(n) for n in (200, 137, 90)]
    stats = assert_follows_the_method(build(), prompts, 7, scaled_down, cuda.device)
    assert stats.dense_steps == 3 + 6


@pytest.mark.parametrize(
    ("given", "limits"),
    [
        ({}, [659456, 167936]),
        ({"dense_until": 5000}, [5000, 5000]),
        ({"budget": 512}, [772, 772]),
    ],
)
def test_on_cuda_the_default_follows_the_heads_and_the_batch(cuda, given, limits):
    model = build(num_key_value_heads=2, head_dim=16).to(cuda.device)
    sfi_cuda.patch(model, Tokenizer(), **given)
    cache = sfi_cuda.prefill(model, torch.tensor([prompt(9)], device=cuda.device))
    alone = cache.layers[0].kv.config.dense_limit
    cache.batch_repeat_interleave(4)
    generate(model, [prompt(10)] * 4, 2, cache)
    assert [alone, cache.layers[0].kv.config.dense_limit] == limits


def test_the_papers_batches_are_sparse_on_cuda_and_the_cpu_ignores_the_batch():
    limits = [sfi_cuda.Config().on_cuda(8 * 256, batch).dense_limit for batch in (1, 4, 16)]
    assert limits == [24576, 9216, 6144]
    sfi_cuda.patch(model := build(), Tokenizer())
    assert (
        sfi_cuda.prefill(model, torch.tensor([prompt(9)] * 2)).layers[0].kv.config.dense_limit
        == 6144
    )
