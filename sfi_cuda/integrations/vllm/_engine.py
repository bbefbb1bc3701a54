"""Changes an engine's config so that it runs our workers."""

from __future__ import annotations

from typing import Any

from vllm.logger import init_logger

from sfi_cuda.integrations.vllm._support import FP8, check, config_of

logger = init_logger("vllm.sfi_cuda")
_FP8_REQUESTS = 256  # vLLM's own default on smaller GPUs


def turn_on(vllm_config: Any, has_own_limit: bool) -> None:
    """`has_own_limit` says that the user has set `max_num_seqs`."""
    check(vllm_config)  # A refusal is clearest here, before any worker starts.
    from sfi_cuda.integrations.vllm._metrics import hook_server

    hook_server()
    parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config
    parallel.worker_cls = f"{__package__}._worker.{parallel.worker_cls.replace('.', '/')}"
    is_fp8 = vllm_config.cache_config.cache_dtype in FP8 or config_of(vllm_config).cache_dtype
    limit = max(_FP8_REQUESTS, getattr(scheduler, "max_num_active_seqs", None) or 0)
    if is_fp8 and not has_own_limit and scheduler.max_num_seqs > limit:
        logger.info("With fp8 each request keeps its latest keys: max_num_seqs is %d", limit)
        scheduler.max_num_seqs = limit
