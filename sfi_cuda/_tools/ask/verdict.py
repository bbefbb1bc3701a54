"""What `compare` advises. docs/commands.md gives the rule."""

from __future__ import annotations

from dataclasses import fields
from statistics import fmean
from typing import NamedTuple

from sfi_cuda._tools.ask.comparison import Result
from sfi_cuda.config import Config

# Settings that kept their facts in `eval` had a mean KL of up to about 0.04.
_MOST_MEAN_KL = 0.05
_MOST_STEP_KL = 1.0  # Here a token that was nearly certain has fallen to about a third.
_TIE_KL = 0.1  # Below this, texts part only where two tokens were about as likely.
_MOST_LOSS = 0.02  # of the scored answers, beyond what dense mode changes against itself
_LEAST_GAIN = 1.05
_ENOUGH_PROMPTS, _ENOUGH_STEPS = 5, 200

_DENSE = "Use sfi_cuda.patch(model, budget=None), which loses nothing."


class Verdict(NamedTuple):
    choice: str
    reasons: list[str]


def verdict(results: list[Result], config: Config) -> Verdict:
    """Only the prompts that can lose count, so that short ones hide neither a loss nor a gain."""
    lossy = [x for x in results if x.is_lossy]
    timed = lossy or results
    stock, sfi = (sum(x.request_s(mode) for x in timed) for mode in ("stock", "sfi"))
    # Other work on the machine only adds time, which must not count as SFI's gain.
    dense = sum(min(x.request_s("dense"), x.request_s("dense again")) for x in timed)
    lossless = f"With budget=None, whole requests ran at {stock / dense:.2f}x the stock speed."
    instead = _DENSE + " Here the stock model is faster than that." * (stock < dense)
    if not lossy:
        cause = "No step was sparse: the prompts were shorter than dense_until, or the answers "
        cause += "were a single token."
        if config.budget is None:
            cause = "No prompt is longer than prompt_budget."
        return Verdict("too short to gain", [cause, lossless, instead])

    loses, quality = _quality(lossy)
    if loses:
        larger = f" Or compare again with --budget {2 * config.budget}." if config.budget else ""
        larger += " Or compare again without prompt_budget." * bool(config.prompt_budget)
        return Verdict("use budget=None", [*quality, lossless, instead + larger])
    memory = [max(x.modes[mode].memory for x in lossy) for mode in ("sfi", "dense")]
    growth = memory[0] / max(memory[1], 1)
    gain = f"Whole requests, to their last token, ran at {dense / sfi:.2f}x dense mode's speed and "
    gain += f"{stock / sfi:.2f}x the stock speed, with {growth:.2f}x dense mode's memory"
    gain += f", on the {len(lossy)} long prompts." if len(lossy) < len(results) else "."
    if min(dense, stock) / sfi < max(_LEAST_GAIN, growth):
        is_slow = min(dense, stock) / sfi < _LEAST_GAIN
        rule = (
            "That is a gain of less than 5%."
            if is_slow
            else "Memory grows by more than speed does."
        )
        return Verdict("too short to gain", [gain, rule, *quality, lossless, instead])
    changed = (x.name for x in fields(config) if getattr(config, x.name) != x.default)
    settings = "".join(f", {name}={getattr(config, name)!r}" for name in changed)
    return Verdict("use SFI", [gain, *quality, f"Use sfi_cuda.patch(model{settings})."])


def mean_divergence(results: list[Result]) -> float:
    lossy = (x for x in results if x.is_lossy)
    return fmean([kl for x in lossy for kl in x.lossy_kl] or [0])


def _quality(results: list[Result]) -> tuple[bool, list[str]]:
    """Whether SFI loses, and the evidence."""
    worst = max(results, key=_badness)
    loses = _badness(worst) > 1
    text = f"SFI loses badly on {worst.name}" if loses else f"The worst prompt is {worst.name}"
    kl = worst.lossy_kl or [0]
    text += f": its KL divergence from dense mode is {fmean(kl):.4f} on average, and "
    text += f"{max(kl):.2f} at worst. 0 means identical predictions. Over "
    reasons = [
        text + f"{_MOST_MEAN_KL} on average, or {_MOST_STEP_KL:.0f} at worst, counts as a loss."
    ]

    modes = ("sfi", "dense", "dense again")
    if lost := [x.name for x in results if x.is_lost]:
        reasons.append(f"Only dense mode got the right answer on: {', '.join(lost)}.")
    marks = [[x.modes[mode].is_right for mode in modes] for x in results if x.has_expected]
    # An answer that runs on where dense mode has finished rightly is a loss, even if it was cut.
    marks = [[bool(x[0]), True, True] if x[1] and x[2] else x for x in marks]
    if scored := [x for x in marks if None not in x]:
        ours, *exact = (sum(map(bool, column)) for column in zip(*scored, strict=True))
        unsteady = sum(x[1] != x[2] for x in scored)
        loses |= min(exact) - ours > _MOST_LOSS * len(scored) + 1.5 * unsteady**0.5
        reasons.append(
            f"SFI answered {ours} of {len(scored)} correctly, and dense mode {min(exact)}."
        )
    if unscored := len(marks) - len(scored):
        reasons.append(f"Not scored, since an answer was cut off by --max-new-tokens: {unscored}.")
    if cut := sum(x.is_lost and x.modes["sfi"].is_right is None for x in results):
        reasons.append(f"Counted as wrong, though SFI's answer was only cut off: {cut}.")
    if not marks:
        reasons.append("Correctness was not checked, because no expected answers were given.")
    steps = sum(len(x.lossy_kl) for x in results)
    if not loses and (len(results) < _ENOUGH_PROMPTS or steps < _ENOUGH_STEPS):
        thin = f"The evidence is thin (long prompts: {len(results)}; steps compared: {steps})"
        reasons.append(f"{thin}, so it could detect only a large loss.")
    return loses, reasons


def _badness(result: Result) -> float:
    """Above 1, the prompt loses badly."""
    most = _TIE_KL if result.is_lost else _MOST_STEP_KL
    return max(
        fmean(result.lossy_kl or [0]) / _MOST_MEAN_KL, max(result.lossy_kl, default=0) / most
    )
