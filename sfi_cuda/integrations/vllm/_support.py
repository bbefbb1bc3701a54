"""Reads the option, and refuses what cannot work."""

from __future__ import annotations

from typing import Any, NoReturn

import vllm
from vllm.platforms import current_platform

from sfi_cuda._core.layout import PAGE_SIZE
from sfi_cuda._native import extension
from sfi_cuda.config import Config, with_settings
from sfi_cuda.integrations.vllm import OPTION
from sfi_cuda.integrations.vllm._connectors import refused_uses
from sfi_cuda.integrations.vllm._hooks import Hooks
from sfi_cuda.integrations.vllm._versions import check_parts, find_hooks

FP8 = ("fp8", "fp8_e4m3")


def refuse(feature: str) -> NoReturn:
    raise ValueError(f"sfi_cuda's vLLM backend does not support {feature}")


def check(vllm_config: Any) -> None:
    check_parts()
    slots_of(vllm_config)
    for feature, used in _features(vllm_config, config_of(vllm_config), find_hooks()).items():
        if used:
            refuse(feature)


def config_of(vllm_config: Any) -> Config:
    settings = {name: x for name, x in _settings(vllm_config).items() if name != "slots"}
    try:
        # Packed copies would take several times the memory of the rest of a slot.
        return with_settings(Config(pack=False), settings)
    except TypeError as error:
        raise ValueError(f"additional_config[{OPTION!r}]: {error}") from error


def slots_of(vllm_config: Any) -> int | None:
    slots = _settings(vllm_config).get("slots")
    if slots is not None and (type(slots) is not int or slots < 1):
        raise ValueError(f"slots is {slots!r}, but must be a positive integer")
    return slots


def _settings(vllm_config: Any) -> dict[str, Any]:
    settings = vllm_config.additional_config[OPTION]
    if not isinstance(settings, dict):
        raise ValueError(
            f"additional_config[{OPTION!r}] is {settings!r}, but must be a dict of Config's fields"
        )
    return settings


def _features(vllm_config: Any, config: Config, hooks: Hooks) -> dict[str, object]:
    model, cache = vllm_config.model_config, vllm_config.cache_config
    parallel, device = vllm_config.parallel_config, vllm_config.device_config.device_type
    attention, is_old = vllm_config.attention_config, not hooks.is_current
    block_size = cache.block_size if cache.user_specified_block_size else PAGE_SIZE
    dtypes = ("auto", str(model.dtype).removeprefix("torch."), *FP8)
    return {
        f"the device {device}": device not in ("cpu", "cuda"),
        "CUDA in this build, which had no nvcc": device == "cuda" and not extension.has_cuda(),
        "the CPU model runner that needs no Triton": getattr(
            current_platform, "uses_standalone_cpu_model_runner", None
        )
        and current_platform.uses_standalone_cpu_model_runner(),
        f"MLA on vLLM {vllm.__version__}": model.use_mla and is_old,
        f"linear or Mamba layers on vLLM {vllm.__version__}": model.is_hybrid and is_old,
        "models without attention": model.is_attention_free,
        "LoRA on a model with MLA": model.use_mla and vllm_config.lora_config,
        "fuse_rope_kvcache_cat_mla: turn it off in the compilation config's pass_config": (
            model.use_mla and vllm_config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla
        ),
        "encoder-decoder models": model.is_encoder_decoder,
        f"the {model.runner_type} runner": model.runner_type != "generate",
        "bidirectional attention": attention.use_non_causal,
        "diffusion models": model.is_diffusion,
        "monokernel": getattr(vllm_config.kernel_config, "monokernel", False),
        "the HPC_ATTN backend": getattr(attention.backend, "name", None) == "HPC_ATTN",
        "elastic expert parallelism": parallel.enable_elastic_ep,
        "a window that keeps the prompt in view": model.rswa_window,
        "skip_tokenizer_init": model.skip_tokenizer_init and config.budget is not None,
        "prompt_budget": config.prompt_budget,
        "speculative decoding": vllm_config.speculative_config,
        **refused_uses(vllm_config),
        "kv_sharing_fast_prefill": cache.kv_sharing_fast_prefill,
        "another attention backend for full attention": {"full_attention", "mla_attention"}
        & set(attention.backend_per_kind or ()),
        f"kv_cache_dtype={cache.cache_dtype}": cache.cache_dtype not in dtypes,
        f"block_size={block_size}: it needs {PAGE_SIZE}": block_size != PAGE_SIZE,
        f"pipeline parallelism on vLLM {vllm.__version__}": parallel.pipeline_parallel_size > 1
        and is_old,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "the first Ray executor": parallel.distributed_executor_backend == "ray"
        and not getattr(vllm.envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", True),
        "microbatching": parallel.use_ubatching,
        "batch invariance": vllm.envs.VLLM_BATCH_INVARIANT,
    }
