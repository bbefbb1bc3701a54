"""`cache_dtype="fp8"` in whole models."""

import dataclasses

import pytest
import torch
from tiny import SCOUTING, build, feed, generate, patch, prompt
from tolerances import LOGITS_FP8, assert_logits
from transformers import DynamicCache, StaticCache

import sfi_cuda

FP8 = dataclasses.replace(SCOUTING, cache_dtype="fp8")
pytestmark = pytest.mark.filterwarnings("error:cache_dtype")


def forced(model, text, cache=None, steps=6):
    cache = DynamicCache(config=model.config) if cache is None else cache
    feed(model, cache, [text[:-steps]])
    return torch.cat([feed(model, cache, [[token]]) for token in text[-steps:]]), cache


def formats(cache):
    layers = next(x for x in cache.layers if hasattr(x, "kv")).kv.layers.by_number
    return [layer.buffers.k_cache.dtype for layer in layers.values()]


def gap(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gpt_oss",
        "gemma2",
        "deepseek_v2",
        "llama with heads of 100",
        "mimo_v2_flash",
        "gemma4_text that shares keys",
    ],
)
def test_logits_are_near_the_stock_ones(family):
    # A small error can send a token to another of DeepSeek's experts, which makes it a large one.
    model, text = build(family, first_k_dense_replace=2), prompt(150)
    expected, _ = forced(model, text)
    patch(model, FP8, budget=None)
    actual, cache = forced(model, text)
    assert set(formats(cache)) == {torch.float8_e4m3fn}
    assert 1e-4 < gap(actual, expected) < LOGITS_FP8


def test_fast_steps_on_every_back_end(backend, monkeypatch):
    monkeypatch.setattr("sfi_cuda.integrations.transformers.support.check_once", lambda *_: None)
    model, prompts = build().to(backend.device), [prompt(130), prompt(50)]
    options = {"suppress_tokens": list(range(2, 128))}  # so that both runs read the same text
    options["suppress_tokens"].append(0)
    with patch(model, SCOUTING, scout=0, budget=100):
        expected = generate(model, prompts, 4, **options)[1]
    with patch(model, FP8, budget=100):
        assert gap(generate(model, prompts, 4, **options)[1], expected) < 2 * LOGITS_FP8
        assert sfi_cuda.stats(model).fast_steps == 3


def test_the_cache_takes_at_most_58_percent():
    def size(config, **shape):
        layer = sfi_cuda.ops.Layer.empty(config, pages=64, slots=1, dtype=torch.bfloat16, **shape)
        return sum(x.nbytes for x in vars(layer).values() if torch.is_tensor(x))

    for shape in ({"head_dim": 64}, {"head_dim": 128}, {"head_dim": 576, "v_dim": 512}):
        sizes = [size(sfi_cuda.Config(cache_dtype=x), kv_heads=1, **shape) for x in ("fp8", None)]
        assert sizes[0] <= 0.58 * sizes[1]


def test_batches_drafts_and_static_caches_change_nothing():
    model, text = build(), prompt(25) * 6
    patch(model, FP8)
    expected = generate(model, [text], 12)[1]
    for prompts, options in [
        ([text], {"prompt_lookup_num_tokens": 4}),
        ([text], {"cache_implementation": "static"}),
    ]:
        assert gap(generate(model, prompts, 12, **options)[1], expected) < LOGITS_FP8 / 10


def test_a_filled_cache_changes_its_dtype_with_the_settings():
    model, text = build(), prompt(150)
    stock = DynamicCache()
    feed(model, stock, [text[:-1]])
    patch(model, FP8, budget=None)
    expected, direct = forced(model, text, steps=1)
    assert_logits(feed(model, stock, [text[-1:]]), expected)
    assert formats(stock) == [torch.float8_e4m3fn] * 2
    keys = direct.layers[1].keys
    patch(model, SCOUTING)
    feed(model, direct, [[1]])
    assert formats(direct) == [torch.float32] * 2
    assert torch.equal(direct.layers[1].keys[:, :, :-1], keys)


def with_huge_channels(key_bias, query_bias=0):
    """As in Qwen2, they come from the biases, in the channels that rotate slowly."""
    model = build("qwen2", head_dim=64)
    attention = model.model.layers[0].self_attn
    for projection, bias in ((attention.k_proj, key_bias), (attention.q_proj, query_bias)):
        projection.bias.data.view(-1, 64)[:, [29, 30, 31, 63]] = bias * torch.tensor(
            [1, -0.8, 0.6, 0.9]
        )
    return model


@pytest.mark.parametrize("budget", [None, 200])
@pytest.mark.parametrize(
    ("key_bias", "query_bias", "length"),
    [(300, 0, 150), (50, 0, 150), (15, 100, 150), (300, 30, 41)],
)
def test_huge_key_channels_stay_exact_and_are_named(budget, key_bias, query_bias, length):
    model, text = with_huge_channels(key_bias, query_bias), prompt(length)
    expected, _ = forced(model, text, steps=40)
    with pytest.warns(UserWarning, match="cache_dtype='fp8' cannot hold the keys of layer 0"):  # noqa: PT031
        patch(model, FP8, budget=budget)
        actual, cache = forced(model, text, steps=40)
    assert formats(cache) == [torch.float32, torch.float8_e4m3fn]
    assert gap(actual, expected) < LOGITS_FP8


@pytest.mark.parametrize("how", ["stock", "later", "static"])
def test_huge_channels_that_the_first_patched_prompt_does_not_show(how):
    model, huge = with_huge_channels(0), with_huge_channels(300)
    cache = (
        StaticCache(config=model.config, max_cache_len=200) if how == "static" else DynamicCache()
    )
    if how != "stock":
        patch(model, FP8)
    feed(huge if how == "stock" else model, cache, [prompt(60)])
    patch(model, FP8)
    model.load_state_dict(huge.state_dict())
    with (
        pytest.raises(ValueError, match=r"keys of layer 0.*cannot widen")
        if how == "static"
        else pytest.warns(UserWarning, match=r"keys of layer 0.*stays in the model's dtype")
    ):
        feed(model, cache, [[1] if how == "stock" else prompt(20)])
    assert (formats(cache)[0] == torch.float32) == (how != "static")


@pytest.mark.parametrize("static", [False, True])
def test_huge_channels_behind_a_first_chunk_that_is_too_short_to_judge(static):
    model = with_huge_channels(60)
    with pytest.warns(UserWarning, match="keys of layer 0"):
        patch(model, FP8)
    cache = StaticCache(config=model.config, max_cache_len=200) if static else DynamicCache()
    for length in (1, 2, 90):
        feed(model, cache, [prompt(length)])
    assert formats(cache) == [torch.float32, torch.float8_e4m3fn]


def test_a_layer_that_reads_anothers_keys_gives_the_same_whatever_logits_are_kept():
    model, text, results = build("gemma4_text that shares keys"), prompt(90), []
    patch(model, budget=None, cache_dtype="fp8")
    for kept in (0, 1):
        feed(model, cache := DynamicCache(config=model.config), [text], logits_to_keep=kept)
        results.append(feed(model, cache, [[3]]))
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)
