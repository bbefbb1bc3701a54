"""The model of `sfi-cuda serve`, which transformers may load in a process of its own."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from transformers.cli.serving import model_manager

import sfi_cuda
from sfi_cuda._tools import int8
from sfi_cuda._tools.terminal import note

STOCK_LOADER: Any = getattr(model_manager, "ModelLoader", model_manager.ModelManager)


class PatchingLoader(STOCK_LOADER):  # type: ignore[misc]
    settings: dict[str, Any]
    """`patch`'s keywords."""
    is_int8: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Only an instance's attributes reach the other process.
        self.settings, self.is_int8 = PatchingLoader.settings, PatchingLoader.is_int8
        super().__init__(*args, **kwargs)

    def _load_model(self, *args: Any, **kwargs: Any) -> Any:
        model = super()._load_model(*args, **kwargs)
        if self.is_int8:
            int8.quantize(model, is_dynamic=True)
        sfi_cuda.patch(model, **self.settings)
        model.generate = partial(_logged, model, model.generate)
        return model


def _logged(model: Any, generate: Callable[..., Any], **kwargs: Any) -> Any:
    """The log has a request's figures, and none of its text."""
    began, arrivals, outcome = time.perf_counter(), list[float](), "cancelled or failed"

    def clock(ids: Tensor, scores: Any, **_: Any) -> Tensor:
        arrivals.append(time.perf_counter() - began)
        return ids.new_zeros(len(ids)).bool()

    kwargs["stopping_criteria"] = [*(kwargs.get("stopping_criteria") or ()), clock]
    try:
        output = generate(**kwargs)
        outcome = "done"
        return output
    finally:
        line = f"sfi_cuda: request {outcome}: {kwargs['input_ids'].shape[1]} prompt tokens"
        if arrivals:
            stats = sfi_cuda.stats(model)
            line += (
                f", {stats.reused_tokens} reused; first token after {arrivals[0]:.2f} s; "
                f"{len(arrivals)} tokens after {arrivals[-1]:.2f} s; {stats.fast_steps} fast, "
                f"{stats.slow_steps} slow, {stats.dense_steps} dense steps; "
                f"read {stats.kv_read_fraction:.0%} of the KV cache"
            )
        note(line)
