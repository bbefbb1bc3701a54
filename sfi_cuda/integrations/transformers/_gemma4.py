"""The two places where Gemma 4 handles its masks by itself."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import create_masks_for_generate

from sfi_cuda._local.steps import Prefill
from sfi_cuda.integrations.transformers._adopt import find_adopted
from sfi_cuda.integrations.transformers._masks import LazyMask
from sfi_cuda.integrations.transformers._override import Override

_SLICES = "_maybe_slice_kv_shared_inputs"


def overrides(model: Any, decoder: nn.Module) -> list[Override]:
    own: list[Override] = [KeepLastQueries(decoder, _SLICES)] if hasattr(decoder, _SLICES) else []
    if model.config.model_type == "gemma4_unified":
        own.append(CausalForText(model.base_model, "forward"))
    return own


class KeepLastQueries(Override):
    """Layers that read another's keys run only for the prompt's last tokens, whose logits count.

    They need a few more than the stock model keeps, to make their selections from.
    """

    def __call__(
        self,
        hidden: Tensor,
        per_layer: Tensor | None,
        rotary: Any,
        masks: dict[str, Any],
        wanted: Any,
        cache: Any,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        found = find_adopted(cache) if hidden.shape[1] > 1 else None
        step = found.shared.owner.step if found else None
        is_lazy = all(type(mask) is LazyMask for mask in masks.values())
        if not (type(step) is Prefill and type(wanted) is int and wanted and is_lazy):
            return hidden, per_layer, rotary, masks
        assert found is not None
        kept, found.shared.kept_tokens = step.fewest_queries(wanted), wanted
        *sliced, _ = self.stock(hidden, per_layer, rotary, {}, kept, cache, **kwargs)
        return *sliced, {kind: mask.for_last(sliced[0].shape[1]) for kind, mask in masks.items()}


class CausalForText(Override):
    """This model lays its mask for images over the causal one even when there are none."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ids, kinds = kwargs.get("input_ids"), kwargs.get("mm_token_type_ids")
        mask = kwargs.get("attention_mask")
        if ids is not None and not isinstance(mask, dict) and (kinds is None or not kinds.any()):
            # Only the shape, the dtype and the device of the embeddings count.
            embeds = torch.empty((*ids.shape, 0), dtype=self.owner.dtype, device=ids.device)
            cache = kwargs.get("cache", kwargs.get("past_key_values"))
            kwargs["attention_mask"] = create_masks_for_generate(
                self.owner.config.get_text_config(), embeds, mask, cache, kwargs.get("position_ids")
            )
        return self.stock(*args, **kwargs)
