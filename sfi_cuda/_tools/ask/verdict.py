"""What `compare` advises. docs/commands.md gives the rule."""

from __future__ import annotations

from statistics import fmean
from typing import NamedTuple

from sfi_cuda._tools.ask.comparison import Outcomes

# In docs/quality.md, settings that keep their facts stay below 0.02.
_MOST_KL = 0.05
_MOST_LOSS = 0.02  # of the scored answers, beyond what dense mode changes against itself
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


def divergence(results: list[Outcomes], is_fp8: bool) -> float:
    """Over the prompts that can lose, so that short ones do not hide a loss."""
    lossy = (own for own in results if is_fp8 or _takes_fast_steps(own))
    return fmean([x for own in lossy for x in own["sfi"].kl] or [0])


def verdict(results: list[Outcomes], is_fp8: bool = False) -> Verdict:
    long = [own for own in results if _takes_fast_steps(own)]
    timed = long or results
    stock, sfi = speed(timed, "stock"), speed(timed, "sfi")
    dense = speed(timed, "dense", "dense again")
    if not (stock and dense and sfi):
        return Verdict("too short to gain", "The answers ended at their first token.")
    lossless = f"budget=None{' without fp8' * is_fp8} loses nothing, and decoded at "
    lossless += f"{dense / stock:.2f}x the stock speed."
    lossless += " So the stock model is the fastest here." * (stock > max(dense, sfi))
    if not (long or is_fp8):
        return Verdict("too short to gain", f"No step was fast. {lossless}")

    scored, kl = (
        sum(own["sfi"].is_right is not None for own in results),
        divergence(results, is_fp8),
    )
    exact, ours = min(right(results, "dense"), right(results, "dense again")), right(results, "sfi")
    scores = f"SFI answered {ours} of {scored} rightly, and dense mode {exact}"
    quality = f"{scores if scored else 'No answers were scored'}; the KL is {kl:.4f}."
    unsteady = sum(own["dense"].is_right != own["dense again"].is_right for own in results)
    if exact - ours > _MOST_LOSS * scored + 1.5 * unsteady**0.5 or kl > _MOST_KL:
        return Verdict("use budget=None", f"{quality} {lossless}")
    gain = f"SFI decoded at {sfi / dense:.2f}x dense mode's speed"
    gain += f", and {sfi / stock:.2f}x the stock speed"
    gain += f", on the {len(long)} long prompts." if 0 < len(long) < len(results) else "."
    if not long or sfi < _LEAST_GAIN * max(dense, stock):
        return Verdict("too short to gain", f"{gain} {quality} {lossless}")
    return Verdict("use SFI", f"{gain} {quality}")


def _takes_fast_steps(own: Outcomes) -> bool:
    stats = own["sfi"].answer.stats
    return stats is not None and stats.fast_steps > 0
