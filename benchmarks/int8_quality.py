"""What `--int8` costs: the KL divergence from the bf16 model, in dense mode."""

from __future__ import annotations

import argparse
from pathlib import Path
from statistics import fmean

import torch

from sfi_cuda import Config
from sfi_cuda._tools import loading
from sfi_cuda._tools.driver import divergence


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--passages", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=256, help="of each (default: %(default)s)")
    args = parser.parse_args()

    ids = torch.tensor(loading.tokenizer(args.model).encode(args.text.read_text(), verbose=False))
    starts = torch.linspace(0, len(ids) - args.tokens, args.passages + 2)[1:-1].long()
    passages = ids[starts[:, None] + torch.arange(args.tokens)]

    def logits(quantized: str | None) -> torch.Tensor:
        cpu = torch.device("cpu")
        source = loading.Source(args.model, args.model, torch.bfloat16, cpu, quantized=quantized)
        driver = source.load().driver(Config(budget=None))
        return driver.feed(passages, all_logits=True).flatten(0, 1)

    exact = logits(None)
    print(f"{fmean(divergence(exact, logits('int8-dynamic'))):.4f}")


if __name__ == "__main__":
    main()
