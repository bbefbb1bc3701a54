"""Gemma 4 runs the layers that read another's keys only for the end of a prompt."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from sfi_cuda._local.steps import Prefill
from sfi_cuda.integrations.transformers.cache.paged import find_state
from sfi_cuda.integrations.transformers.masks import LazyMask
from sfi_cuda.integrations.transformers.override import Override
from sfi_cuda.integrations.transformers.passes import this_thread

SLICES = "_maybe_slice_kv_shared_inputs"


class KeepLastQueries(Override):
    """Layers that read another's keys run only for the prompt's last tokens, whose logits count.

    They need a few more than the stock model keeps, to make their selections from.
    """

    def call(
        self,
        hidden: Tensor,
        per_layer: Tensor | None,
        rotary: Any,
        masks: dict[str, Any],
        wanted: Any,
        cache: Any,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        state = find_state(cache) if hidden.shape[1] > 1 else None
        running = this_thread.running
        step = running.step if state and running and running.kv is state.kv else None
        is_lazy = all(type(mask) is LazyMask for mask in masks.values())
        if not (type(step) is Prefill and type(wanted) is int and wanted and is_lazy):
            return hidden, per_layer, rotary, masks
        assert running is not None
        kept, running.kept_tokens = step.fewest_queries(wanted), wanted
        *sliced, _ = self.stock(hidden, per_layer, rotary, {}, kept, cache, **kwargs)
        return *sliced, {kind: mask.for_last(sliced[0].shape[1]) for kind, mask in masks.items()}
