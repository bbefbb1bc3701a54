"""What `compare` advises. docs/commands.md gives the rule."""

from __future__ import annotations

from statistics import fmean
from typing import NamedTuple

from sfi_cuda._tools.ask.comparison import Outcomes

# In docs/quality.md, settings that keep their facts stay below 0.02.
_MOST_KL = 0.05
_LEAST_GAIN = 1.05


class Verdict(NamedTuple):
    choice: str
    reason: str


def speed(results: list[Outcomes], *modes: str) -> float | None:
    """Tokens a second, over all decode steps of these modes."""
    answers = [own[mode].answer for own in results for mode in modes]
    timed = [(len(x.tokens) - 1, x.tokens_per_s) for x in answers if x.tokens_per_s]
    return sum(n for n, _ in timed) / sum(n / rate for n, rate in timed) if timed else None


def right(results: list[Outcomes], mode: str) -> int:
    return sum(bool(own[mode].is_right) for own in results)


def divergence(results: list[Outcomes]) -> float:
    """Over the prompts that took fast steps, so that short ones do not hide a loss."""
    return fmean([x for own in results if _fast_steps(own) for x in own["sfi"].kl] or [0])


def verdict(results: list[Outcomes]) -> Verdict:
    stock, sfi = speed(results, "stock"), speed(results, "sfi")
    dense = speed(results, "dense", "dense again")
    if not (stock and dense and sfi):
        return Verdict("too short to gain", "The answers ended at their first token.")
    lossless = f"budget=None loses nothing, and decoded at {dense / stock:.2f}x the stock speed."
    scored = sum(own["sfi"].is_right is not None for own in results)
    exact, ours = min(right(results, "dense"), right(results, "dense again")), right(results, "sfi")
    kl = divergence(results)
    if not any(map(_fast_steps, results)):
        return Verdict("too short to gain", f"No step was fast. {lossless}")
    if ours < exact:
        loss = f"SFI answered {ours} of {scored} rightly, and dense mode {exact}."
        return Verdict("use budget=None", f"{loss} {lossless}")
    if kl > _MOST_KL:
        loss = f"SFI's next tokens are far from dense mode's: the KL is {kl:.3f}, over {_MOST_KL}."
        return Verdict("use budget=None", f"{loss} {lossless}")
    gain = f"SFI decoded at {sfi / dense:.2f}x dense mode's speed"
    if sfi < _LEAST_GAIN * dense:
        return Verdict("too short to gain", f"{gain}. {lossless}")
    quality = f"It answered {ours} of {scored} rightly, against dense mode's {exact}"
    quality = quality if scored else "No answers were scored"
    return Verdict(
        "use SFI", f"{gain}, and {sfi / stock:.2f}x the stock speed. {quality}; the KL is {kl:.4f}."
    )


def _fast_steps(own: Outcomes) -> int:
    stats = own["sfi"].answer.stats
    return stats.fast_steps if stats else 0
