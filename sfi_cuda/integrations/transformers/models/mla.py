"""Multi-head latent attention in the absorbed form: the history is never expanded."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks

from sfi_cuda._core.gradients import without_gradient
from sfi_cuda._core.latent import Projection
from sfi_cuda._core.layer import AttentionOptions
from sfi_cuda._local.steps import DraftSteps, Prefill, Step
from sfi_cuda.integrations.transformers import shortcuts
from sfi_cuda.integrations.transformers.override import Override

_PROBES = 4
_LINEAR_FORWARD = nn.Linear.forward if shortcuts.is_library_function(nn.Linear.forward) else None


class KeepLatent(Override):
    """Hands the latent and the rotated part to the attention function, unexpanded."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__(attention, "expand_kv")
        self._computed: tuple[Tensor, Tensor, Tensor] | None = None
        """Some latents, what `kv_b_proj` made of them, and its matrix at that time."""

    def call(self, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        return latent, rotated

    def attend(
        self,
        step: Step | DraftSteps,
        number: int,
        q: Tensor,
        latent: Tensor,
        rotated: Tensor,
        options: AttentionOptions,
    ) -> Tensor:
        """All are [batch, heads, n, dim]. The projection's key half goes into the query."""
        plain, weight = q.shape[3] - rotated.shape[3], self._matrix(latent)
        weight = weight.unflatten(0, (q.shape[1], -1))
        projection = Projection(weight[:, :plain], weight[:, plain:].mT)
        query = projection.absorb(q.transpose(1, 2)).transpose(1, 2)
        key, options = torch.cat([latent, rotated], 3), options._replace(v_dim=latent.shape[3])
        if isinstance(step, Prefill) and step.is_first:
            # Among new tokens alone, the expanded form takes a third of the arithmetic.
            step.store_and_select(number, query, key, None, options)
            k, v = self.stock(latent, rotated)
            return step.attend_to_new(q, k, v, options)
        return projection.to_values(step.attend(number, query, key, None, options))

    def _matrix(self, like: Tensor) -> Tensor:
        module: Any = self.owner.kv_b_proj
        if getattr(module, "bias", None) is not None:
            raise ValueError("kv_b_proj has a bias, which cannot be absorbed")
        if _is_stock_linear(module):
            weight: Tensor = module.weight
            return weight
        return without_gradient(self._matrix_by_running(module, like), *module.parameters())

    @torch.no_grad()
    def _matrix_by_running(self, module: nn.Module, like: Tensor) -> Tensor:
        """An adapted or quantized layer shows its matrix only when it is run.

        Each pass asks it for the same few products, and so notices any change.
        """
        if any("adapter_names" in getattr(x, "keywords", ()) for x in shortcuts.hooks_of(module)):
            raise ValueError("kv_b_proj cannot be absorbed with adapter_names, one for each row")
        # The probes cannot show code that treats each row or position differently.
        if shortcuts.unknown_part(module, modules=(*shortcuts.MODULES, "peft.", "bitsandbytes.")):
            raise ValueError("kv_b_proj cannot be absorbed while it has a hook or code of its own")
        if self._computed is not None:
            probes, results, matrix = self._computed
            is_alike = (probes.dtype, probes.device) == (like.dtype, like.device)
            if is_alike and torch.equal(module(probes), results):
                return matrix.to(like.dtype)
        size, random = like.shape[3], torch.Generator().manual_seed(0)
        # From small latents to far larger ones than a model has, so that a clamp shows.
        sizes = torch.logspace(-1, 2, _PROBES, device="cpu")[:, None]
        probes = (torch.randn(1, 1, _PROBES, size, generator=random, device="cpu") * sizes).to(like)
        columns = module(torch.eye(size + 1, size).to(like)[None, None])[0, 0]
        if columns[-1].any():
            raise ValueError("kv_b_proj has a bias, which cannot be absorbed")
        results, matrix = module(probes), Tensor.contiguous(columns[:-1].T)
        error = (results - probes.float() @ matrix.float().T).norm(dim=3)
        if not (error <= 0.03 * results.float().norm(dim=3)).all():
            raise ValueError("kv_b_proj cannot be absorbed, because it is no linear function")
        self._computed = probes, results, matrix
        return matrix.to(like.dtype)


def _is_stock_linear(module: Any) -> bool:
    """Whether its weight is all that it does. torchao, for one, replaces the weight alone."""
    return (
        type(module) is nn.Linear
        and type(module.weight) in (Tensor, nn.Parameter)
        and not (
            module.weight.is_meta or shortcuts.hooks_of(module) or "forward" in module.__dict__
        )
        and not (global_hooks._global_forward_hooks or global_hooks._global_forward_pre_hooks)
        and nn.Linear.forward is _LINEAR_FORWARD
        and nn.functional.linear is torch._C._nn.linear
        and not shortcuts.has_users_mode()
    )
