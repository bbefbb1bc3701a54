"""MLA's up-projection: decode steps absorb it into their queries, and prompts expand the keys."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Projection(NamedTuple):
    keys: Tensor
    """[heads, plain channels, latent]"""
    values: Tensor
    """[heads, latent, value channels]"""

    def absorb(self, q: Tensor) -> Tensor:
        """`q` is [..., heads, dim], with the rotated channels last."""
        plain = self.keys.shape[1]
        absorbed = torch.einsum("...hd,hdl->...hl", q[..., :plain], self.keys)
        return torch.cat([absorbed, q[..., plain:]], -1)

    def to_values(self, out: Tensor) -> Tensor:
        """`out` is [..., heads, latent]."""
        return torch.einsum("...hl,hld->...hd", out, self.values)

    def expand(self, k: Tensor) -> tuple[Tensor, Tensor]:
        """[1, 1, tokens, latent + rope] gives K and V as [1, heads, tokens, dim]."""
        latent, rotated = k[0, 0].tensor_split([self.keys.shape[2]], 1)
        plain = torch.einsum("nl,hdl->hnd", latent, self.keys)
        keys = torch.cat([plain, rotated.expand(len(plain), -1, -1)], 2)
        return keys[None], torch.einsum("nl,hld->hnd", latent, self.values)[None]
