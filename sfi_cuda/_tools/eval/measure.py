"""Runs one setting over one document, and compares it with the dense model."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_cuda._tools.eval.runner import Runner
from sfi_cuda._tools.eval.tasks import Document
from sfi_cuda.config import Config

DENSE = Config(budget=None)
GREEDY_TOKENS = 48

Result = dict[str, Any]


class Text(NamedTuple):
    """Tokens that follow the prompt, and the dense model's log-probabilities after each."""

    tokens: list[int]
    dense: Tensor


def forced(runner: Runner, tokens: list[int]) -> Text:
    runner.start(DENSE)
    return Text(tokens, torch.cat(list(runner.force(tokens))).cpu())


def divergence(runner: Runner, config: Config, text: Text) -> tuple[list[float], list[bool]]:
    """After each token: KL from the dense model, and whether the likeliest token is the same."""
    runner.start(config)
    kl: list[float] = []
    same: list[bool] = []
    for piece in runner.force(text.tokens):
        ours, dense = piece.cpu(), text.dense[len(kl) : len(kl) + len(piece)]
        kl += (dense.exp() * (dense - ours).nan_to_num(0)).sum(1).clamp(min=0).tolist()
        same += (dense.argmax(1) == ours.argmax(1)).tolist()
    return kl, same


class Examiner:
    def __init__(self, runner: Runner, document: Document) -> None:
        self._runner, self._document = runner, document
        runner.read(document.context)
        self._prose = forced(runner, document.prose)
        self._greedy, self._dense_seconds = [int(runner.start(DENSE).argmax())], 0.0
        for _ in range(GREEDY_TOKENS):
            result, seconds = runner.step(self._greedy[-1])
            self._greedy.append(int(result.argmax()))
            self._dense_seconds += seconds

    def examine(self, config: Config) -> Result:
        runner, quiz = self._runner, self._document.quiz
        # An answer is right if greedy decoding would write it: each token is the likeliest.
        pieces = chain([runner.start(config)], runner.force(quiz[:-1]))
        likeliest = torch.cat([piece.argmax(1) for piece in pieces]).tolist()
        questions = self._document.questions
        right = [all(likeliest[j] == quiz[j] for j in q.answer) for q in questions]
        result: Result = {"tasks": [q.task for q in questions], "right": right}
        return result | (self._as_reference() if config == DENSE else self._compared(config))

    def _as_reference(self) -> Result:
        """The other figures measure the distance from this very run."""
        n = len(self._prose.tokens)
        fit = {"kl": [0.0] * n, "top1": [True] * n, "greedy": [True] * GREEDY_TOKENS}
        return fit | {"read": 1.0, "slow": 0.0, "seconds": self._dense_seconds}

    def _compared(self, config: Config) -> Result:
        runner = self._runner
        kl, top1 = divergence(runner, config, self._prose)
        stats = runner.stats()
        runner.start(config)
        steps = [runner.step(token) for token in self._greedy[:-1]]
        pairs = zip(steps, self._greedy[1:], strict=True)
        return {
            "kl": kl,
            "top1": top1,
            "greedy": [int(ours.argmax()) == dense for (ours, _), dense in pairs],
            "read": stats.kv_read_fraction,
            "slow": stats.slow_steps / len(kl),
            "seconds": sum(seconds for _, seconds in steps),
        }


def sampled(
    runner: Runner, count: int, seed: int, never: list[int], tick: Callable[[], object]
) -> Text:
    """The dense model's own text at temperature 1, without the tokens that would end it."""
    random = torch.Generator().manual_seed(seed)
    tokens, results = [], [runner.start(DENSE).cpu()]
    for _ in range(count):
        weights = results[-1][0].index_fill(0, torch.tensor(never, dtype=torch.long), -torch.inf)
        tokens.append(int(torch.multinomial(weights.softmax(0), 1, generator=random)))
        results.append(runner.step(tokens[-1])[0])
        tick()
    return Text(tokens, torch.cat(results[1:]))
