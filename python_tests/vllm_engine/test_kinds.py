"""Hybrid models, MLA and fp8, on small random models. One process runs all their engines."""

from unittest import mock

import pytest
import small_models
import torch
from common import HAS_GPU, SMALL, assert_equal, compare
from engines import job, patched, run, runs_of
from transformers.models.deepseek_v3 import modeling_deepseek_v3

KINDS = ["gemma4_text", "gpt_oss", "granitemoehybrid", "deepseek_v3"]
MODES = {"small": SMALL, "covering": {}, "stock": None}
RANDOM = torch.Generator().manual_seed(1)
# The second round reuses the first one's blocks, and its prompt ends in a chunk of one token.
ROUNDS = [
    [torch.randint(3, 256, (n,), generator=RANDOM).tolist() for n in lengths]
    for lengths in ((401, 95), (201,))
]
PROMPTS, COUNT = ROUNDS[0] + ROUNDS[1], 10


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    paths = {family: small_models.save(folder, family) for family in small_models.FAMILIES}

    def one(family, settings, **options):
        options |= small_models.OPTIONS.get(family, {})
        options |= {"max_model_len": 512, "num_gpu_blocks_override": 16 if settings else None}
        return job(paths[family], settings, ROUNDS, COUNT, replays=bool(settings), **options)

    jobs = {(kind, mode): one(kind, x) for kind in KINDS for mode, x in MODES.items()}
    jobs |= {("qwen3_next", mode): one("qwen3_next", MODES[mode]) for mode in ("covering", "stock")}
    jobs["fp8"] = one("llama", SMALL, kv_cache_dtype="fp8", max_num_batched_tokens=512)
    skipped = {"kv_cache_dtype": "fp8", "kv_cache_dtype_skip_layers": ["0", "1"]}
    jobs["skipped"] = one("llama", SMALL, **skipped)
    jobs["sliding"] = one("mistral", {})
    return paths, dict(zip(jobs, run(folder, *jobs.values()), strict=True))


@pytest.fixture
def channels_in_vllms_order():
    """transformers sorts MLA's rotated channels, and the scout's rounding depends on the order."""
    stock = modeling_deepseek_v3.apply_rotary_pos_emb_interleave

    def rotate(*args):
        return [x.unflatten(3, (2, -1)).mT.flatten(3) for x in stock(*args)]

    with mock.patch.object(modeling_deepseek_v3, "apply_rotary_pos_emb_interleave", rotate):
        yield


@pytest.mark.parametrize("kind", KINDS)
def test_a_budget_that_covers_the_text_gives_stock_vllms_tokens(engines, kind):
    _, results = engines
    assert_equal(runs_of(results[kind, "covering"]), runs_of(results[kind, "stock"]))
    assert results[kind, "covering"]["stats"][0]["dense_steps"] == 3 * (COUNT - 1)


@pytest.mark.usefixtures("channels_in_vllms_order")
@pytest.mark.parametrize("kind", KINDS)
def test_a_small_budget_gives_patchs_tokens(engines, kind):
    paths, results = engines
    expected = list(patched(paths[kind], SMALL, PROMPTS, COUNT))
    assert_equal(runs_of(results[kind, "small"]), expected)
    fast_steps = results[kind, "small"]["stats"][0]["fast_steps"]
    assert fast_steps == sum(x["fast"] for x in expected) > 12
    assert HAS_GPU or results[kind, "small"]["replays"] >= 2 * (COUNT - 1)


def test_qwen3_5s_linear_layers_which_vllm_runs_only_in_16_bits(engines):
    runs = (runs_of(engines[1]["qwen3_next", mode]) for mode in ("covering", "stock"))
    errors = [e for pair in zip(*runs, strict=True) for e in compare(*pair, tie=0.15)]
    assert len(errors) >= COUNT
    assert max(errors) < 0.15


def test_a_mamba_hybrids_block_holds_several_pages(engines):
    assert engines[1]["granitemoehybrid", "small"]["block_size"] == 256


def test_fp8(engines):
    paths, results = engines
    fp8, plain = (
        list(patched(paths["llama"], SMALL | {"cache_dtype": dtype}, PROMPTS, COUNT))
        for dtype in ("fp8", None)
    )
    assert_equal(runs_of(results["fp8"]), fp8)
    assert_equal(runs_of(results["skipped"]), plain)
    with pytest.raises(AssertionError):
        assert_equal(results["fp8"]["runs"], plain)


def test_a_model_without_full_attention_is_refused(engines):
    assert "does not support a model with no full-attention layer" in engines[1]["sliding"]["error"]
