"""Feeds tokens to a patched model's decode path."""

from __future__ import annotations

import time
from collections.abc import Iterator

import torch
from torch import Tensor

import sfi_cuda
from sfi_cuda._tools.driver import Driver, Models

_OPENING = 16  # the prompt's last tokens, which make each setting's first selection


class Runner:
    """One sequence. Its prompt is read once for each `prompt_budget`."""

    def __init__(self, models: Models) -> None:
        self._models = models

    def read(self, prompt: list[int]) -> None:
        self._head, self._tail = prompt[:-_OPENING], prompt[-_OPENING:]
        self._readers: dict[int | None, Driver] = {}
        self._driver = self._reader(None)

    def start(self, config: sfi_cuda.Config) -> Tensor:
        """Goes back to the end of the prompt. Returns the log-probabilities of the next token."""
        del self._driver  # The last copy may have pages of its own.
        self._driver = self._models.driver(config).continuing(self._reader(config.prompt_budget))
        return self._feed(self._tail, all_logits=False)

    def force(self, tokens: list[int]) -> Iterator[Tensor]:
        """The log-probabilities after each token, in pieces."""
        return (x.float().log_softmax(1) for x in self._driver.force(tokens))

    def step(self, token: int) -> tuple[Tensor, float]:
        """One decode step, and its seconds."""
        began = time.perf_counter()
        result = self._feed([token]).cpu()
        return result, time.perf_counter() - began

    def stats(self) -> sfi_cuda.Stats:
        """Since `start`."""
        return sfi_cuda.stats(self._driver.model)

    def _reader(self, prompt_budget: int | None) -> Driver:
        if prompt_budget not in self._readers:
            reader = self._models.driver(sfi_cuda.Config(budget=None, prompt_budget=prompt_budget))
            if self._head:
                reader.feed(torch.tensor([self._head]))
            self._readers[prompt_budget] = reader
        return self._readers[prompt_budget]

    def _feed(self, tokens: list[int], all_logits: bool = True) -> Tensor:
        return self._driver.feed(torch.tensor([tokens]), all_logits)[0].float().log_softmax(1)
