"""All of a model's linear layers, one after another as in a decode step, against torch's."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from sfi_cuda._tools.bench.report import Row
from sfi_cuda._tools.bench.timing import Machine
from sfi_cuda.integrations.transformers.linear import LinearMode

COLUMNS = {
    "batch": ("Batch", "{}"),
    "read_ms": ("Reading the weights ms", "{:.1f}"),
    "ms": ("ms", "{:.1f}"),
    "share": ("Of read bandwidth", "{:.0%}"),
    "torch_share": ("torch's", "{:.0%}"),
    "over_torch": ("Over torch", "{:.2f}x"),
}


@torch.no_grad()
def measure(model: nn.Module, dtype: torch.dtype, batch: int, machine: Machine, rounds: int) -> Row:
    """The times include Python's share of each call."""
    layers = [module for module in model.modules() if type(module) is nn.Linear]
    if not layers:
        raise ValueError(f"{type(model).__name__} has no plain linear layers")
    inputs = [torch.randn(batch, 1, layer.in_features, dtype=dtype) for layer in layers]

    def run(context: Callable[[], AbstractContextManager[object]]) -> None:
        with context():
            for layer, x in zip(layers, inputs, strict=True):
                layer(x)

    runs = {"ours": partial(run, LinearMode), "torch": partial(run, nullcontext)}
    seconds = machine.interleave(runs | machine.streams(), rounds)
    weights: list[Tensor] = [getattr(x.weight, "qdata", x.weight) for x in layers]
    read = sum(weight.nbytes for weight in weights) / machine.limits(seconds)[0]
    return {
        "batch": batch,
        "read_ms": read * 1e3,
        "ms": seconds["ours"] * 1e3,
        "share": read / seconds["ours"],
        "torch_share": read / seconds["torch"],
        "over_torch": seconds["torch"] / seconds["ours"],
    }
