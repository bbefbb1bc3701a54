"""Draws the picture of docs/method.md."""

from __future__ import annotations

from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from transformers import AutoTokenizer

import sfi_cuda
from sfi_cuda._tools.loading import Source

_DOCS = Path(__file__).resolve().parents[1] / "docs"
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT, _STEPS, _LAYER, _HEAD = 3000, 240, 20, 0


def selection() -> Figure:
    source = Source(_MODEL, _MODEL, torch.float32, torch.device("cpu"))
    ids = torch.tensor(AutoTokenizer.from_pretrained(_MODEL).encode(topics["types"], verbose=False))
    driver = source.load().driver(sfi_cuda.Config(budget=256))
    driver.feed(ids[None, :_PROMPT])
    with sfi_cuda.trace(driver.model, [_LAYER]) as steps:
        for token in ids[_PROMPT : _PROMPT + _STEPS]:
            driver.feed(token[None, None])

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, marks = figure.subplots(), {}
    for step, traced in enumerate(steps):
        if traced.kinds == ["slow"]:
            marks["slow step"] = axes.axhline(step, color="black", linewidth=1)
            continue
        read = traced.layers[_LAYER]
        scouted, recent = read.scouted[0][_HEAD], sfi_cuda.Config.recent
        selected = (read.positions[0][_HEAD] & ~scouted)[:-recent]
        for name, chosen, colour in (
            ("selected", selected, "tab:red"),
            ("scouted", scouted, "tab:blue"),
        ):
            places = chosen.nonzero()[:, 0]
            (marks[name],) = axes.plot(places, [step] * len(places), "s", ms=0.8, mew=0, c=colour)
        window = [_PROMPT + step + 1 - sfi_cuda.Config.recent, _PROMPT + step]
        (marks["recent window"],) = axes.plot(window, [step] * 2, c="lightgrey", linewidth=1.2)
    title = f"What layer {_LAYER}, KV head {_HEAD} of SmolLM2-135M reads at a budget of 256"
    axes.set(xlabel="position", ylabel="decode step", title=title)
    axes.set(xlim=(0, _PROMPT + _STEPS), ylim=(_STEPS, -1))
    figure.legend(
        marks.values(), marks, loc="outside lower center", ncols=4, markerscale=7, frameon=False
    )
    return figure


if __name__ == "__main__":
    selection().savefig(_DOCS / "selection.png", dpi=120)
