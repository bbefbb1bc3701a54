"""Runs many generations of mixed lengths in one process, and fails if resident memory grows.

The model is small and random, so that its cache is most of the memory.
"""

from __future__ import annotations

import argparse
import ctypes
import random
import statistics

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import sfi_cuda
from sfi_cuda._tools.memory import resident

_ALLOWED = 2  # MiB; one leaked cache of average length has 4


class Bytes:
    def get_vocab(self) -> dict[str, int]:
        return {chr(i): i for i in range(256)}

    def decode(self, ids: list[int]) -> str:
        return "".join(map(chr, ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=200)
    count = parser.parse_args().generations
    if count < 8:
        parser.error("--generations must be at least 8")
    rng = random.Random(torch.manual_seed(0).initial_seed())
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "max_position_embeddings": 8192}
    config = LlamaConfig(vocab_size=256, pad_token_id=0, eos_token_id=None, **sizes, **heads)
    model = AutoModelForCausalLM.from_config(config).eval()
    sfi_cuda.patch(model, Bytes(), budget=2048)
    calls: list[dict[str, object]] = [{}, {"do_sample": True}, {"num_beams": 2}]
    calls.append({"cache_implementation": "static"})

    mib, fast_steps = [], 0
    for _ in range(count):
        ids = torch.randint(1, 256, (rng.choice([1, 1, 2]), rng.randint(1, 4000)))
        mask = torch.ones_like(ids)
        mask[1:, : ids.shape[1] // 2] = 0
        call = rng.choice(calls)
        model.generate(ids, attention_mask=mask, max_new_tokens=rng.randint(1, 48), **call)
        fast_steps += sfi_cuda.stats(model).fast_steps
        ctypes.CDLL(None).malloc_trim(0)
        mib.append(resident() / 2**20)
    quarters = [statistics.median(mib[i * count // 4 : (i + 1) * count // 4]) for i in range(4)]
    print(f"{count} generations, {fast_steps} fast steps")
    print("Median resident MiB in each quarter:", *(f"{x:.1f}" for x in quarters))
    if quarters[3] > quarters[1] + _ALLOWED:
        raise SystemExit("Resident memory grew.")


if __name__ == "__main__":
    main()
