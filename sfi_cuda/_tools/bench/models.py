"""Loading a transformers model, filling its cache and stepping it."""

from __future__ import annotations

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache, logging

import sfi_cuda
from sfi_cuda._selftest.workload import noise

_REAL_TOKENS = 16  # at the end of a synthetic prompt: their queries make the first selection


class Source(NamedTuple):
    model: str
    tokenizer: str
    dtype: torch.dtype
    device: torch.device
    random_weights: bool

    def load(self) -> Any:
        logging.disable_progress_bar()
        if self.random_weights:
            config = AutoConfig.from_pretrained(self.model)
            model = AutoModelForCausalLM.from_config(config, dtype=self.dtype)
        else:
            model = AutoModelForCausalLM.from_pretrained(self.model, dtype=self.dtype)
        return model.to(self.device).eval()

    def twin(self, model: Any, config: sfi_cuda.Config | None) -> Any:
        """A model of its own over the same weights. Without `config` it is stock."""
        twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        if config is not None:
            sfi_cuda.patch(twin, AutoTokenizer.from_pretrained(self.tokenizer), config)
        return twin


class Stepper:
    def __init__(self, model: Any, cache: Any = None) -> None:
        self.model = model
        self.cache = DynamicCache(config=model.config) if cache is None else cache
        names = inspect.signature(model.forward).parameters
        self._keyword = "cache" if "cache" in names else "past_key_values"

    @torch.no_grad()
    def __call__(self, ids: Tensor) -> None:
        self.model(ids.to(self.model.device), logits_to_keep=1, **{self._keyword: self.cache})


class Prompt:
    """One row, read once by the stock model. A synthetic one has random keys and values."""

    def __init__(self, model: Any, ids: Tensor, length: int, steps: int, synthetic: bool) -> None:
        c = model.config.get_text_config()
        limit = getattr(c, "max_position_embeddings", length + steps)
        if length + steps > limit and not getattr(c, "rope_parameters", None):
            raise ValueError(f"--context is {length + steps}, but the model has {limit} positions")
        head = max(length - _REAL_TOKENS, 1)
        stock = Stepper(model)
        stock(ids[None, : 1 if synthetic else head])
        self._cache, self._tail = stock.cache, ids[-(length - head) :] if length > head else None
        random = torch.Generator(model.device).manual_seed(0)
        for layer in self._cache.layers if synthetic and head > 1 else ():
            if getattr(layer, "keys", None) is not None:
                shapes = ((1, x.shape[1], head - 1, x.shape[3]) for x in (layer.keys, layer.values))
                layer.update(*(noise(shape, model.dtype, random) for shape in shapes))

    def stepper(self, model: Any, batch: int) -> Stepper:
        stepper = Stepper(model, copy.deepcopy(self._cache))
        if self._tail is not None:
            stepper(self._tail[None])
        stepper.cache.reorder_cache(torch.zeros(batch, dtype=torch.long, device=model.device))
        return stepper
