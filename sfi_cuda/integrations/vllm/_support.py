"""Reads the option, and refuses what cannot work."""

from __future__ import annotations

from typing import Any, NoReturn

import vllm

from sfi_cuda._core.defaults import resolve
from sfi_cuda._core.layout import PAGE_SIZE
from sfi_cuda._native import extension
from sfi_cuda.config import Config
from sfi_cuda.integrations.vllm import OPTION

# The plugin reads private parts of the model runners.
_VERSION = "0.32."


def refuse(feature: str) -> NoReturn:
    raise ValueError(f"sfi_cuda's vLLM backend does not support {feature}")


def config_of(vllm_config: Any) -> Config:
    if not vllm.__version__.startswith(_VERSION):
        refuse(f"vLLM {vllm.__version__}: it needs {_VERSION}x")
    settings = vllm_config.additional_config[OPTION]
    if not isinstance(settings, dict):
        raise ValueError(
            f"additional_config[{OPTION!r}] is {settings!r}, but must be a dict of Config's fields"
        )
    try:
        # Packed buffers for max_num_seqs requests would take much of the cache's memory.
        config = resolve({"pack": False} | settings)
    except TypeError as error:
        raise ValueError(f"additional_config[{OPTION!r}]: {error}") from error
    for feature, used in _features(vllm_config, config).items():
        if used:
            refuse(feature)
    return config


def _features(vllm_config: Any, config: Config) -> dict[str, object]:
    model, cache = vllm_config.model_config, vllm_config.cache_config
    parallel, device = vllm_config.parallel_config, vllm_config.device_config.device_type
    return {
        f"the device {device}": device not in ("cpu", "cuda"),
        "CUDA in this build, which had no nvcc": device == "cuda" and not extension.has_cuda(),
        f"cache_dtype={config.cache_dtype!r}": config.cache_dtype,
        "MLA": model.use_mla,
        "models with linear or Mamba layers": model.is_hybrid or model.is_attention_free,
        "encoder-decoder models": model.is_encoder_decoder,
        f"the {model.runner_type} runner": model.runner_type != "generate",
        "bidirectional attention": model.is_mm_prefix_lm
        or vllm_config.attention_config.use_non_causal,
        "sliding-window layers": model.rswa_window,
        "skip_tokenizer_init": model.skip_tokenizer_init and config.budget is not None,
        "sleep mode": model.enable_sleep_mode,
        "speculative decoding": vllm_config.speculative_config,
        "KV connectors": vllm_config.kv_transfer_config,
        "another attention backend beside it": vllm_config.attention_config.backend
        or vllm_config.attention_config.backend_per_kind,
        f"kv_cache_dtype={cache.cache_dtype}": cache.cache_dtype != "auto",
        f"block_size={cache.block_size}: it needs {PAGE_SIZE}": cache.user_specified_block_size
        and cache.block_size != PAGE_SIZE,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "the first Ray executor": parallel.distributed_executor_backend == "ray"
        and not vllm.envs.VLLM_USE_RAY_V2_EXECUTOR_BACKEND,
        "microbatching": parallel.use_ubatching,
        "batch invariance": vllm.envs.VLLM_BATCH_INVARIANT,
    }
