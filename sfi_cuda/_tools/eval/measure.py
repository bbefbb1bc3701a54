"""Runs one setting over one document, and compares it with the dense model."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_cuda._tools import driver
from sfi_cuda._tools.eval.hard import HardDocument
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
        kl += driver.divergence(dense, ours)
        same += (dense.argmax(1) == ours.argmax(1)).tolist()
    return kl, same


class Examiner:
    def __init__(self, runner: Runner, document: Document) -> None:
        self._runner, self._document = runner, document
        runner.read(document.context)
        self._answers = sorted(j for q in document.questions for j in q.answer)
        self._dense_answers = self._predict_answers(DENSE)
        self.dense_right = self._judge(self._dense_answers)
        self._prose = forced(runner, document.prose)
        self._greedy, self._dense_seconds = [int(runner.start(DENSE).argmax())], 0.0
        for _ in range(GREEDY_TOKENS):
            result, seconds = runner.step(self._greedy[-1])
            self._greedy.append(int(result.argmax()))
            self._dense_seconds += seconds

    def examine(self, config: Config) -> Result:
        ours = self._dense_answers if config == DENSE else self._predict_answers(config)
        result: Result = {"tasks": [q.task for q in self._document.questions]}
        result |= {
            "right": self._judge(ours),
            "answer_kl": driver.divergence(self._dense_answers, ours),
        }
        return result | (self._as_reference() if config == DENSE else self._compared(config))

    def right(self, config: Config) -> list[bool]:
        return self.dense_right if config == DENSE else self._judge(self._predict_answers(config))

    def _judge(self, predicted: Tensor) -> list[bool]:
        """An answer is right if greedy decoding would write it: each token is the likeliest."""
        likeliest = dict(zip(self._answers, predicted.argmax(1).tolist(), strict=True))
        quiz, questions = self._document.quiz, self._document.questions
        return [all(likeliest[j] == quiz[j] for j in q.answer) for q in questions]

    def _predict_answers(self, config: Config) -> Tensor:
        """The log-probabilities from which each token of an answer is chosen."""
        pieces = chain([self._runner.start(config)], self._runner.force(self._document.quiz[:-1]))
        rows, wanted = chain.from_iterable(pieces), set(self._answers)
        return torch.stack([x.to("cpu", copy=True) for j, x in enumerate(rows) if j in wanted])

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


class HardExaminer:
    """Questions go through decode steps, and the model's own answers stay in its context."""

    def __init__(self, runner: Runner, document: HardDocument, tokenizer: Any) -> None:
        self._runner, self._questions, self._tokenizer = runner, document.questions, tokenizer
        runner.read(document.context)

    def examine(self, config: Config) -> Result:
        self._runner.start(config)
        answers = [self._answer(q.tokens, q.limit) for q in self._questions]
        right = [q.judge(answer) for q, answer in zip(self._questions, answers, strict=True)]
        return {"tasks": [q.task for q in self._questions], "right": right, "answers": answers}

    def _answer(self, question: list[int], limit: int) -> str:
        """Greedy, up to the end of its line."""
        *_, result = self._runner.force(question)
        tokens, answer = list[int](), ""
        while len(tokens) < limit:
            token = int(result[-1].argmax())
            text = self._tokenizer.decode([*tokens, token])
            if token in self._tokenizer.all_special_ids or ("\n" in text.lstrip()):
                break
            tokens, answer = [*tokens, token], text
            result, _ = self._runner.step(token)
        return answer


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
