"""The vLLM plugin. `additional_config={"sfi_cuda": {...}}` turns it on: see docs/vllm.md."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from sfi_cuda._extras import require

OPTION = "sfi_cuda"


def register() -> None:
    """vLLM calls this in each of its processes. Without the option, the hooks only pass on."""
    require("vllm", "vllm")
    from vllm.engine.arg_utils import EngineArgs

    if hasattr(create_config := EngineArgs.create_engine_config, OPTION):
        return

    @functools.wraps(create_config)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        vllm_config = create_config(self, *args, **kwargs)
        if is_asked_for(vllm_config):
            from sfi_cuda.integrations.vllm._support import check

            check(vllm_config)  # a refusal is clearest here, before any worker starts
        return vllm_config

    setattr(checked, OPTION, True)
    EngineArgs.create_engine_config = checked
    # A later vLLM that lacks these must still run without the option. With it, `check` names them.
    with contextlib.suppress(ImportError, AttributeError):
        _hook_workers()
        _hook_server()


def is_asked_for(vllm_config: Any) -> bool:
    options = vllm_config.additional_config
    return isinstance(options, dict) and OPTION in options


def _hook_workers() -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    init_device = WorkerWrapperBase.init_device

    @functools.wraps(init_device)
    def attached(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = init_device(self, *args, **kwargs)
        if is_asked_for(self.vllm_config):
            from sfi_cuda.integrations.vllm._support import check

            hooks = check(self.vllm_config)
            from sfi_cuda.integrations.vllm._worker import Attachment

            Attachment(self.worker, hooks)
        return result

    WorkerWrapperBase.init_device = attached


def _hook_server() -> None:
    from vllm.v1.engine.async_llm import AsyncLLM

    do_log_stats = AsyncLLM.do_log_stats

    @functools.wraps(do_log_stats)
    async def with_metrics(self: Any) -> None:
        await do_log_stats(self)
        if is_asked_for(self.vllm_config):
            from sfi_cuda.integrations.vllm._metrics import metrics

            metrics().update((await self.collective_rpc("sfi_stats"))[0])

    AsyncLLM.do_log_stats = with_metrics
