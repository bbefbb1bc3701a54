"""Multi-head latent attention in the absorbed form: the history is never expanded."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from sfi_cuda._chain import Chain
from sfi_cuda._method import Options
from sfi_cuda._prefill import Prefill
from sfi_cuda._steps import Step
from sfi_cuda.integrations.transformers._override import Override


class KeepLatent(Override):
    """Hands the latent and the rotated part to the attention function, unexpanded."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__(attention, "expand_kv")

    def __call__(self, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        return latent, rotated

    def attend(
        self,
        step: Step | Chain,
        number: int,
        q: Tensor,
        latent: Tensor,
        rotated: Tensor,
        options: Options,
    ) -> Tensor:
        """All are [batch, n, heads, dim]. The projection's key half goes into the query."""
        plain = q.shape[3] - rotated.shape[3]
        weight = self._weight(step, number, latent).unflatten(0, (q.shape[2], -1))
        absorbed = torch.einsum("bnhd,hdl->bnhl", q[..., :plain], weight[:, :plain])
        query, key = torch.cat([absorbed, q[..., plain:]], 3), torch.cat([latent, rotated], 3)
        scale = options.scale or q.shape[3] ** -0.5
        options = options._replace(scale=scale, v_dim=latent.shape[3])
        if isinstance(step, Prefill) and step.is_first:
            # Among new tokens alone, the expanded form takes a third of the arithmetic.
            step.observe(number, query, key, None, options)
            k, v = self.stock(latent.transpose(1, 2), rotated.transpose(1, 2))
            return step.attend_to_new(q, k.transpose(1, 2), v.transpose(1, 2), options)
        out = step.attend(number, query, key, None, options)
        return torch.einsum("bnhl,hdl->bnhd", out, weight[:, plain:])

    def _weight(self, step: Step | Chain, number: int, like: Tensor) -> Tensor:
        projection: Any = self.owner.kv_b_proj
        if getattr(projection, "bias", None) is not None:
            raise ValueError("kv_b_proj has a bias, which cannot be absorbed")
        if type(projection) is nn.Linear and not projection.weight.is_meta:
            return projection.weight
        # An adapter or a quantized layer shows its matrix only when it is run: once a prefill.
        known = step.controller.projections
        if step.prefills or number not in known:
            with torch.no_grad():
                identity = torch.eye(like.shape[3], dtype=like.dtype, device=like.device)
                known[number] = projection(identity).T.contiguous()
        return known[number]
