"""The vLLM plugin. `additional_config={"sfi_cuda": {...}}` turns it on: see docs/vllm.md."""

from __future__ import annotations

import functools
from typing import Any

from sfi_cuda._extras import require

OPTION = "sfi_cuda"


def register() -> None:
    """vLLM calls this in each of its processes. Without the option, both hooks only pass on."""
    require("vllm", "vllm")
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    create_config, init_device = EngineArgs.create_engine_config, WorkerWrapperBase.init_device
    if hasattr(init_device, OPTION):
        return

    @functools.wraps(create_config)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        vllm_config = create_config(self, *args, **kwargs)
        if _is_asked_for(vllm_config):
            from sfi_cuda.integrations.vllm._support import config_of

            config_of(vllm_config)  # a refusal is clearest here, before any worker starts
        return vllm_config

    @functools.wraps(init_device)
    def attached(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = init_device(self, *args, **kwargs)
        if _is_asked_for(self.vllm_config):
            from sfi_cuda.integrations.vllm._support import config_of

            config = config_of(self.vllm_config)
            from sfi_cuda.integrations.vllm._worker import Attachment

            Attachment(self.worker, config)
        return result

    setattr(attached, OPTION, True)
    EngineArgs.create_engine_config, WorkerWrapperBase.init_device = checked, attached


def _is_asked_for(vllm_config: Any) -> bool:
    options = vllm_config.additional_config
    return isinstance(options, dict) and OPTION in options
