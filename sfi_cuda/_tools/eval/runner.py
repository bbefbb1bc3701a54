"""Feeds tokens to a patched model's decode path."""

from __future__ import annotations

import copy
import inspect
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

import sfi_cuda
from sfi_cuda._core.boundaries import boundary_table
from sfi_cuda.integrations.transformers import _patch
from sfi_cuda.integrations.transformers._generate import only_decoding, running

# On CUDA each token of a pass saves every layer's selection and fit, so passes are shorter there.
_PASS_TOKENS = {"cpu": 128, "cuda": 16}
_OPENING = 16  # the prompt's last tokens, which make each setting's first selection


class Runner:
    """One sequence. Its prompt is read once, and any settings can then go on from there."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model
        self._boundaries = boundary_table(tokenizer, model.get_input_embeddings().weight.shape[0])
        names = inspect.signature(model.forward).parameters
        self._keyword = "cache" if "cache" in names else "past_key_values"

    def read(self, prompt: list[int]) -> None:
        self._head, self._tail = prompt[:-_OPENING], prompt[-_OPENING:]
        self._cache = DynamicCache(config=self._model.config.get_text_config())
        self._use(sfi_cuda.Config(budget=None))
        if self._head:
            self._forward(self._head, logits_to_keep=1)
        self._prompt = self._cache

    def start(self, config: sfi_cuda.Config) -> Tensor:
        """Goes back to the end of the prompt. Returns the log-probabilities of the next token."""
        self._use(config)
        del self._cache  # The last copy may have pages of its own.
        self._cache = copy.deepcopy(self._prompt)
        return self._forward(self._tail, logits_to_keep=1)

    def force(self, tokens: list[int]) -> Iterator[Tensor]:
        """The log-probabilities after each token, in pieces.

        Each takes the decode step that it would take alone; only the linear layers are batched.
        """
        size = _PASS_TOKENS[self._model.device.type]
        for first in range(0, len(tokens), size):
            with running(only_decoding(self._model.get_decoder())):
                result = self._forward(tokens[first : first + size])
            yield result

    def step(self, token: int) -> tuple[Tensor, float]:
        """One decode step, and its seconds."""
        began = time.perf_counter()
        result = self._forward([token]).cpu()
        return result, time.perf_counter() - began

    def stats(self) -> sfi_cuda.Stats:
        """Since `start`."""
        return sfi_cuda.stats(self._model)

    def _use(self, config: sfi_cuda.Config) -> None:
        _patch.install(self._model, self._boundaries, config)

    @torch.no_grad()
    def _forward(self, tokens: list[int], **options: Any) -> Tensor:
        ids = torch.tensor([tokens], device=self._model.device)
        logits: Tensor = self._model(ids, **{self._keyword: self._cache}, **options).logits[0]
        return logits.float().log_softmax(1)
