"""What a run's figures allow one to say."""

from __future__ import annotations

from sfi_cuda._tools.eval.hard import CHANCE
from sfi_cuda._tools.eval.intervals import Estimate

_LARGEST_NOISE = 0.1
_LUCK = 0.05


def dense_fails(task: str, share: Estimate) -> bool:
    """Whether its answers could be guesses."""
    return share.low <= CHANCE.get(task, _LUCK)


def verdict(against_dense: dict[int, Estimate], questions: int) -> str:
    """`against_dense` is by budget, over the questions of the tasks that the dense model can do."""
    if not questions:
        return "The dense model fails every task, so this run cannot say which budget is enough."
    if not against_dense:
        return "Every budget tried covers the whole text, so raise --length or lower --budget."
    losing = max((b for b, x in against_dense.items() if x.high < 0), default=0)
    left = sorted(b for b in against_dense if b > losing)
    if not left:
        return (
            f"The largest budget tried, {losing}, loses answers against the dense model "
            f"({_points(against_dense[losing])}, over {questions} questions), so try a larger one."
        )
    for budget in left:
        if against_dense[budget].low >= -_LARGEST_NOISE:
            return (
                f"The smallest budget tried whose loss is within the noise is {budget} "
                f"({_points(against_dense[budget])}, over {questions} questions)."
            )
    return (
        f"The sample is too small to say: with {questions} questions, budget {left[-1]} is at "
        f"{_points(against_dense[left[-1]])}, so raise --documents."
    )


def _points(x: Estimate) -> str:
    return f"{100 * x.low:+.1f} to {100 * x.high:+.1f} points"
