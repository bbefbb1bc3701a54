"""Quality against bytes read."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from sfi_cuda._files import replacing
from sfi_cuda._tools.eval.report import Row

_PANELS = {"accuracy": ("Answers right, %", 100), "kl": ("KL from the dense model, on the text", 1)}


def plot(rows: list[Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title)
    for axes, (key, (label, factor)) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        for setting in dict.fromkeys(row["setting"] for row in rows):
            own = sorted((r for r in rows if r["setting"] == setting), key=lambda r: r["read"])
            x = [100 * row["read"] for row in own]
            y, low, high = ([factor * r[key][n] for r in own] for n in ("value", "low", "high"))
            (line,) = axes.plot(x, y, "o-", label=setting)
            axes.vlines(x, low, high, color=line.get_color(), alpha=0.5)
            for row, *point in zip(own, x, y, strict=True):
                axes.annotate(row["budget"] or "", point, (4, 4), textcoords="offset points")
        axes.set(xlabel="Cache bytes read, % of dense", ylabel=label, xlim=0)
    figure.axes[0].legend()
    with replacing(path) as draft:
        figure.savefig(draft, dpi=110)
