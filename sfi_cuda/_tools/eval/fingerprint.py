"""Tells whether stored results came from the model at hand."""

from __future__ import annotations

import hashlib
import json
from typing import Any

import torch

from sfi_cuda.integrations.transformers.shortcuts import plain_tensors


def fingerprint(model: Any, tokenizer: Any) -> str:
    """Of the weights, the model's own settings and the vocabulary."""
    settings = model.config.to_diff_dict() | {"transformers_version": None, "_name_or_path": None}
    described = json.dumps([settings, tokenizer.get_vocab()], sort_keys=True, default=str)
    digest = hashlib.sha256(described.encode())
    for _, weight in sorted(model.state_dict().items()):
        for part in plain_tensors(weight):
            digest.update(part.flatten().cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()
