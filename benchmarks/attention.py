"""Times the kernels against the machine's read bandwidth and torch's SDPA."""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from harness import Memory, hardware, interleave, print_table

from sfi_cuda import Config, ops

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LAYOUTS = ("head-major", "token-major")


def measure(args: argparse.Namespace, dtype: torch.dtype, layout: str, memory: Memory) -> list[str]:
    batch, tokens, kv_heads, dim = args.batch, args.tokens, args.kv_heads, args.head_dim
    pages = batch * tokens // args.page_size
    q = torch.randn(batch, 1, args.q_heads, dim).to(dtype)
    flat_k, flat_v = (torch.randn(batch, kv_heads, tokens, dim).to(dtype) for _ in "kv")

    def pool(*tail: int, dtype: torch.dtype) -> torch.Tensor:
        if layout == "token-major":
            return torch.empty(pages, args.page_size, kv_heads, *tail, dtype=dtype)
        return torch.empty(pages, kv_heads, args.page_size, *tail, dtype=dtype).transpose(1, 2)

    table = torch.randperm(pages, dtype=torch.int32).view(batch, -1)
    lens = torch.full((batch,), tokens, dtype=torch.int32)
    cache = (pool(dim, dtype=dtype), pool(dim, dtype=dtype), table, lens)
    norms = pool(dtype=torch.float32)
    ops.append_tokens(flat_k.transpose(1, 2), flat_v.transpose(1, 2), *cache, key_norms=norms)

    # Sink, selection and window together are an eighth of the tokens. Random keys scatter the
    # selection evenly, which is the worst case for a gather.
    config = Config(budget=tokens // 8 - Config.sink - Config.recent)
    start = lens - config.recent
    scores = ops.scored_decode(q, *cache)[2]
    indices = ops.select_tokens(scores, norms, table, lens, config)
    packed = ops.pack_tokens(*cache, indices)
    slow = torch.ones(batch, dtype=torch.bool)

    def slow_step() -> None:
        ops.mixed_decode(q, *cache, None, start, slow, scores)
        ops.select_tokens(scores, norms, table, lens, config, out=indices)
        ops.pack_tokens(*cache, indices, out=packed)

    folded = q.view(batch, kv_heads, -1, dim)
    runs: dict[str, Callable[[], object]] = {
        "dense": lambda: ops.dense_decode(q, *cache),
        "sdpa": lambda: F.scaled_dot_product_attention(folded, flat_k, flat_v),
        "slow": slow_step,
        "packed": lambda: ops.sparse_decode(q, *cache, None, start, packed=packed),
        "indices": lambda: ops.sparse_decode(q, *cache, indices, start),
    }
    t = interleave(runs | memory.readers(), args.rounds, memory.evict)
    rate, limit = 2 * flat_k.nbytes / t["dense"], memory.bandwidth(t)
    return [
        f"{limit / 1e9:.1f}",
        f"{t['dense'] * 1e3:.1f}",
        f"{rate / 1e9:.1f}",
        f"{rate / limit:.0%}",
        f"{t['sdpa'] / t['dense']:.2f}x",
        f"{t['slow'] / t['dense']:.2f}x",
        f"{t['dense'] / t['packed']:.2f}x",
        f"{t['dense'] / t['indices']:.2f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shape = {"batch": 8, "q-heads": 32, "kv-heads": 8, "head-dim": 128, "tokens": 16384}
    for name, default in (shape | {"page-size": 64, "rounds": 21}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    args = parser.parse_args()

    torch.manual_seed(0)
    memory = Memory()
    print(hardware(), end="\n\n")
    header = ["dtype", "Pages", "Read GB/s", "Dense ms", "Dense GB/s", "Share of read"]
    header += ["Over SDPA", "Slow step's time", "Fast, packed", "Fast, indices"]
    cases = [(dtype, layout) for layout in args.layouts for dtype in args.dtypes]
    print_table(header, ([d, lay, *measure(args, DTYPES[d], lay, memory)] for d, lay in cases))


if __name__ == "__main__":
    main()
