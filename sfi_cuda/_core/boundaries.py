"""Finds the tokens that end a sentence."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from sfi_cuda._native import extension


class Tokenizer(Protocol):
    def get_vocab(self) -> dict[str, int]: ...
    def decode(self, ids: list[int], /) -> str: ...


def boundary_table(tokenizer: Tokenizer, vocab_size: int) -> Tensor:
    """One bool for each token id of the model."""
    if not (hasattr(tokenizer, "get_vocab") and hasattr(tokenizer, "decode")):
        kind = type(tokenizer).__name__
        raise TypeError(f"tokenizer is a {kind}, which lacks get_vocab() or decode()")
    # A tokenizer may have tokens that the model has no embedding for, and so never reads.
    texts = ((i, tokenizer.decode([i])) for i in tokenizer.get_vocab().values() if i < vocab_size)
    ids = [i for i, text in texts if extension.is_boundary(text.encode(errors="replace"))]
    if not ids:
        raise ValueError(
            "tokenizer has no token that ends a sentence (. ? ! ; or a newline) among the model's "
            f"{vocab_size}"
        )
    table = torch.zeros(vocab_size, dtype=torch.bool, device="cpu")
    table[ids] = True
    return table
