"""Times MLA decode on the CPU: the kernel against its roofline, then a whole model."""

from __future__ import annotations

import argparse
import copy
from functools import partial

import torch
from harness import CPU, Machine, Runs, hardware, print_table
from models import DEFAULT_MODEL, MODES, Stepper, manual
from transformers import AutoModelForCausalLM, AutoTokenizer, DeepseekV2Config

import sfi_cuda
from sfi_cuda import ops
from sfi_cuda._boundaries import boundary_table
from sfi_cuda._timing import timer

HEADS, LATENT, ROPE, PAGE_SIZE = 16, 512, 64, 64


def kernel_row(args: argparse.Namespace, dtype: torch.dtype, machine: Machine) -> list[str]:
    q = torch.randn(args.batch, 1, HEADS, LATENT + ROPE).to(dtype)
    flat = torch.randn(args.batch, args.tokens, LATENT + ROPE).to(dtype)
    pool = flat.view(-1, PAGE_SIZE, LATENT + ROPE)
    table = torch.randperm(len(pool), dtype=torch.int32).view(args.batch, -1)
    lens = torch.full((args.batch,), args.tokens, dtype=torch.int32)
    # The matrix rate is the better of fp32 and the cache's own dtype.
    squares = {
        f"matmul {kind}": torch.randn(1024, 1024).to(kind) for kind in {torch.float32, dtype}
    }
    runs: Runs = {name: partial(torch.mm, x, x.T) for name, x in squares.items()}
    runs["ours"] = lambda: ops.mla_dense_decode(q, pool, table, lens, LATENT)
    runs["torch"] = lambda: (q[:, 0] @ flat.mT / 24).softmax(2) @ flat[..., :LATENT]
    t = machine.interleave(runs | machine.streams(), args.rounds)

    rate, bandwidth = 2 * 1024**3 / min(t[name] for name in squares), machine.bandwidth(t)
    flops = 2 * args.batch * args.tokens * HEADS * (2 * LATENT + ROPE)
    roofline = max(flops / rate, flat.nbytes / bandwidth)
    figures = (f"{x:.1f}" for x in (bandwidth / 1e9, rate / 1e9, t["ours"] * 1e3))
    return [
        str(dtype)[6:],
        *figures,
        f"{roofline / t['ours']:.0%}",
        f"{t['torch'] / t['ours']:.2f}x",
    ]


def model_row(args: argparse.Namespace) -> list[str]:
    """Two layers with DeepSeek-V2-Lite's attention, random weights and a random cache.

    The feed-forward layers and the vocabulary are small. Boundaries come from real text.
    """
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    text = torch.tensor(tokenizer.encode(manual(), verbose=False))
    ends = boundary_table(tokenizer, len(tokenizer))[text[: args.steps + 1]]
    sizes = {"hidden_size": 2048, "intermediate_size": 1408, "vocab_size": 256, "q_lora_rank": None}
    layers = {"num_hidden_layers": 2, "first_k_dense_replace": 2, "num_experts_per_tok": 1}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS}
    model = AutoModelForCausalLM.from_config(DeepseekV2Config(**sizes, **layers, **heads)).eval()

    steppers = {}
    for mode in ("stock", "dense", "sfi"):
        steppers[mode] = stepper = Stepper(copy.deepcopy(model))
        if MODES[mode] is not None:
            sfi_cuda.patch(stepper.model, Bytes(), MODES[mode])
        for layer in range(2):
            history = torch.randn(1, 1, args.tokens - len(ends), LATENT + ROPE)
            stepper.cache.update(*history.split(LATENT, 3), layer)
    total = dict.fromkeys(steppers, 0.0)
    for step, ids in enumerate(torch.where(ends, ord("."), ord("a")).view(-1, 1, 1)):
        for mode, stepper in steppers.items():
            total[mode] += timer(partial(stepper, ids), CPU)() * (step > 0)
    times = (f"{seconds / args.steps * 1e3:.1f}" for seconds in total.values())
    return [*times, *(f"{total['stock'] / total[mode]:.0f}x" for mode in ("dense", "sfi"))]


class Bytes:
    def get_vocab(self) -> dict[str, int]:
        return {chr(i): i for i in range(256)}

    def decode(self, ids: list[int]) -> str:
        return "".join(map(chr, ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch": 4, "tokens": 16384, "rounds": 15, "steps": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    machine = Machine()
    print(hardware(), end="\n\n")
    header = ["dtype", "Read GB/s", "Matrix GFLOP/s", "Kernel ms", "Of roofline", "Over torch"]
    print_table(header, (kernel_row(args, d, machine) for d in (torch.float32, torch.bfloat16)))
    header = ["Stock ms", "Dense mode ms", "SFI ms", "Dense mode over stock", "SFI over stock"]
    print_table(header, [model_row(args)])


if __name__ == "__main__":
    main()
