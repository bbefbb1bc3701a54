"""Loading a model and stepping it, for the end-to-end benchmarks."""

from __future__ import annotations

import copy
import inspect
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache, logging

import sfi_cuda

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = {
    "stock": None,
    "dense": sfi_cuda.Config(budget=None),
    "sfi": sfi_cuda.Config(),
    "sfi, pack=False": sfi_cuda.Config(pack=False),
}


def manual() -> str:
    """Real text that needs no download: some 20,000 tokens of Python's reference manual."""
    return topics["compound"] + topics["types"]


def load(name: str, dtype: str) -> Any:
    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))


def in_mode(model: Any, mode: str) -> Any:
    """A model of its own over the same weights."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    if MODES[mode] is not None:
        sfi_cuda.patch(twin, config=MODES[mode])
    return twin


class Stepper:
    def __init__(self, model: Any, cache: Any = None) -> None:
        self.model = model
        self.cache = DynamicCache(config=model.config) if cache is None else cache
        names = inspect.signature(model.forward).parameters
        self._keyword = "cache" if "cache" in names else "past_key_values"

    @torch.no_grad()
    def __call__(self, ids: Tensor) -> None:
        self.model(ids, logits_to_keep=1, **{self._keyword: self.cache})
