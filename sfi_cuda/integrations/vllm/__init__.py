"""The vLLM plugin. `additional_config={"sfi_cuda": {...}}` turns it on: see docs/vllm.md."""

from __future__ import annotations

import functools
from typing import Any

from sfi_cuda._extras import require

OPTION = "sfi_cuda"


def register() -> None:
    """vLLM calls this in each of its processes. Only a config that has the option is changed."""
    require("vllm", "vllm")
    from vllm.engine.arg_utils import EngineArgs

    if hasattr(create_config := EngineArgs.create_engine_config, OPTION):
        return

    @functools.wraps(create_config)
    def with_sfi(self: Any, *args: Any, **kwargs: Any) -> Any:
        has_own_limit = getattr(self, "max_num_seqs", None) is not None
        vllm_config = create_config(self, *args, **kwargs)
        if is_asked_for(vllm_config):
            from sfi_cuda.integrations.vllm._engine import turn_on

            turn_on(vllm_config, has_own_limit)
        return vllm_config

    setattr(with_sfi, OPTION, True)
    EngineArgs.create_engine_config = with_sfi


def is_asked_for(vllm_config: Any) -> bool:
    options = vllm_config.additional_config
    return isinstance(options, dict) and OPTION in options
