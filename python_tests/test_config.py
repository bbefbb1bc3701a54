import dataclasses
import inspect

import numpy as np
import pytest

from sfi_cuda import Config


def test_paper_is_the_published_method():
    assert dataclasses.asdict(Config.paper()) == {
        "sink": 4,
        "recent": 256,
        "budget": 2048,
        "scout": 0,
        "block_size": 1,
        "min_fast_steps": 0,
        "max_fast_steps": 64,
        "dense_until": 0,
        "prefill_queries": 16,
        "pack": True,
        "fine_sketch": False,
        "estimate_unread": False,
        "cache_dtype": None,
        "prompt_budget": None,
        "alpha": 0.5,
        "gamma": 0.5,
        "beta": 0.3973,
        "power": 1.8,
        "eta": 0.28,
        "lambda_clip": 0.02,
        "alpha_soft": 0.5,
        "radius": 16,
        "alpha_cross": 0.35,
        "temperature": 2.0,
        "eps": 1e-8,
    }


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Config)])
@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), "4", 2**40])
def test_every_field_refuses_nonsense(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} is "):
        Config(**{name: value})


@pytest.mark.parametrize(
    "settings",
    [
        {"budget": 0},
        {"budget": 0.5},
        {"budget": True},
        {"recent": 0},
        {"block_size": 3},
        {"scout": 2049},
        {"scout": 3, "block_size": 2},
    ],
)
def test_impossible_settings(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        Config(**settings)


def test_the_signature_shows_the_fields():
    assert inspect.signature(Config).parameters["budget"].default == 2048


@pytest.mark.parametrize(
    ("settings", "parts"),
    [
        ({}, (512, 1536)),
        ({"budget": 48, "block_size": 16}, (16, 32)),
        ({"budget": 1}, (1, 0)),
        ({"scout": 2048}, (0, 2048)),
        ({"budget": None, "scout": 5}, (0, 0)),
    ],
)
def test_the_budget_is_shared(settings, parts):
    config = Config(**settings)
    assert (config.selected, config.scouted) == parts


def test_numpy_numbers_become_plain():
    assert type(Config(budget=np.int64(64)).budget) is int


@pytest.mark.parametrize(
    ("value", "error"), [("int8", ValueError), ("FP8", ValueError), (8, TypeError)]
)
def test_an_unknown_cache_dtype(value, error):
    with pytest.raises(error, match=r"cache_dtype is .* must be None or 'fp8'"):
        Config(cache_dtype=value)
