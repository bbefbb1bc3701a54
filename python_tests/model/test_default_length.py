"""Without a budget, rows stay dense beyond what the default one covers."""

import dataclasses

import pytest
from oracle import Oracle
from tiny import SCOUTING, Tokenizer, assert_follows_the_method, build, generate, prompt
from tolerances import assert_logits

import sfi_cuda
from sfi_cuda._core import defaults


def steps(model):
    stats = sfi_cuda.stats(model)
    return stats.dense_steps, stats.slow_steps, stats.fast_steps


@pytest.mark.parametrize("settings", [{}, {"pack": False}], ids=str)
def test_selection_starts_after_6144_tokens(settings):
    model, prompts = build(max_position_embeddings=8192), [prompt(6140)]
    stock = generate(model, prompts, 5)[1]
    sfi_cuda.patch(model, Tokenizer(), **settings)
    assert_logits(generate(model, prompts, 9)[1][:, :5], stock)
    assert steps(model) == (4, 1, 3)


@pytest.mark.parametrize(
    "given",
    [{"budget": 2048}, {"config": sfi_cuda.Config()}, {"config": sfi_cuda.Config.paper()}],
    ids=["budget", "config", "paper"],
)
def test_a_given_budget_selects_as_soon_as_it_does_not_cover_the_row(given):
    model = build(max_position_embeddings=8192)
    sfi_cuda.patch(model, Tokenizer(), **given)
    generate(model, [prompt(2304)], 6)
    assert steps(model) == (4, 1, 0)


@pytest.fixture
def scaled_down(monkeypatch):
    monkeypatch.setattr(defaults, "DENSE_TOKENS", 140)
    monkeypatch.setattr(Oracle, "dense_tokens", 140)
    return dataclasses.replace(defaults.resolve({}), **vars(SCOUTING))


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
