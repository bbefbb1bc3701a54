"""Multi-head latent attention in the absorbed form: the history is never expanded."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from sfi_cuda._core.layer import AttentionOptions
from sfi_cuda._local.steps import Chain, Prefill
from sfi_cuda.integrations.transformers._identity import adapters_of
from sfi_cuda.integrations.transformers._layer import PagedLayer
from sfi_cuda.integrations.transformers._override import Override


def _is_plain(projection: Any) -> bool:
    """Whether its weight is all that it does. torchao, for one, replaces the weight alone."""
    return (
        type(projection) is nn.Linear
        and type(projection.weight) in (Tensor, nn.Parameter)
        and not (
            projection.weight.is_meta or projection._forward_hooks or projection._forward_pre_hooks
        )
    )


class KeepLatent(Override):
    """Hands the latent and the rotated part to the attention function, unexpanded."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__(attention, "expand_kv")

    def __call__(self, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        return latent, rotated

    def attend(
        self,
        layer: PagedLayer,
        q: Tensor,
        latent: Tensor,
        rotated: Tensor,
        options: AttentionOptions,
    ) -> Tensor:
        """All are [batch, heads, n, dim]. The projection's key half goes into the query."""
        step, plain = layer.owner.step, q.shape[3] - rotated.shape[3]
        assert step is not None
        weight = self._weight(layer, latent).unflatten(0, (q.shape[1], -1))
        absorbed = torch.einsum("bhnd,hdl->bhnl", q[..., :plain], weight[:, :plain])
        query, key = torch.cat([absorbed, q[..., plain:]], 3), torch.cat([latent, rotated], 3)
        options = AttentionOptions(
            options.scale, options.softcap, options.sink_logits, latent.shape[3]
        )
        if isinstance(step, Prefill) and step.is_first:
            # Among new tokens alone, the expanded form takes a third of the arithmetic.
            step.store_and_select(layer.number, query, key, None, options)
            k, v = self.stock(latent, rotated)
            return step.attend_to_new(q, k, v, options)
        out = step.attend(layer.number, query, key, None, options)
        return torch.einsum("bnhl,hdl->bnhd", out, weight[:, plain:])

    def _weight(self, layer: PagedLayer, like: Tensor) -> Tensor:
        projection: Any = self.owner.kv_b_proj
        if getattr(projection, "bias", None) is not None:
            raise ValueError("kv_b_proj has a bias, which cannot be absorbed")
        if _is_plain(projection):
            weight: Tensor = projection.weight
            return weight
        # An adapter or a quantized layer shows its matrix only when it is run: once a prefill.
        step = layer.owner.step
        prefills = isinstance(step.steps[0] if isinstance(step, Chain) else step, Prefill)
        state = adapters_of(projection)
        if prefills or layer.projection is None or layer.projection[0] != state:
            layer.projection = state, _matrix_of(projection, like, is_checked=prefills)
        return layer.projection[1].to(like.dtype)


@torch.no_grad()
def _matrix_of(projection: Any, like: Tensor, is_checked: bool) -> Tensor:
    """Checking it reads the device."""
    hooks = projection._forward_pre_hooks.values()
    if any("adapter_names" in getattr(hook, "keywords", ()) for hook in hooks):
        raise ValueError("kv_b_proj cannot be absorbed with adapter_names, an adapter for each row")
    size = like.shape[3]
    results = projection(torch.eye(size + 1, size, dtype=like.dtype, device=like.device))
    if is_checked and results[-1].any():
        raise ValueError("kv_b_proj has a bias, which cannot be absorbed")
    matrix: Tensor = results[:-1].T.contiguous()
    return matrix
