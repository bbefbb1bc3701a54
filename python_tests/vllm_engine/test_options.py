"""What is refused before any worker starts, on every version."""

import pytest
import vllm
from common import SMOL
from engines import ENGINE
from vllm.engine.arg_utils import EngineArgs

from sfi_cuda.integrations.vllm._support import config_of


def configure(settings, **options):
    options = {"model": SMOL, "additional_config": {"sfi_cuda": settings}} | options
    return EngineArgs(**ENGINE | options).create_engine_config()


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (True, {}, "must be a dict"),
        ({"budgte": 5}, {}, "budgte"),
        ({"budget": 0}, {}, "budget is 0"),
        ({"slots": 0}, {}, "slots is 0"),
        ({}, {"block_size": 32}, "block_size=32"),
        ({}, {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype=fp8_e5m2"),
        ({"prompt_budget": 512}, {}, "prompt_budget"),
        ({}, {"skip_tokenizer_init": True}, "skip_tokenizer_init"),
        ({}, {"runner": "pooling"}, "pooling runner"),
        (
            {},
            {"attention_config": {"backend_per_kind": {"full_attention": "CPU_ATTN"}}},
            "another attention backend",
        ),
        (
            {},
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            "speculative",
        ),
    ],
)
def test_refusals(settings, options, message):
    with pytest.raises(ValueError, match=message):
        configure(settings, **options)


@pytest.mark.parametrize(("settings", "limit"), [({}, 6144), ({"dense_until": 0}, 2308)])
def test_without_a_budget_rows_stay_dense_as_long_as_under_patch(settings, limit):
    assert config_of(configure(settings)).dense_limit == limit


def test_an_older_version_is_refused_only_when_asked_for(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.30.1")
    configure(None, additional_config={})
    with pytest.raises(ValueError, match=r"does not support vLLM 0\.30\.1: it runs on 0\.32"):
        configure({})


def test_the_models_own_dtype_is_the_way_out_of_fp8():
    config = configure({}, dtype="bfloat16", kv_cache_dtype="bfloat16")
    assert config.cache_config.cache_dtype == "bfloat16"


def test_without_the_option_the_worker_is_vllms_own():
    assert configure(None, additional_config={}).parallel_config.worker_cls.startswith("vllm.")
    assert configure({}).parallel_config.worker_cls.startswith("sfi_cuda.")
