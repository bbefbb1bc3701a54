"""Times the kernels against the machine's bandwidth and other libraries."""

from __future__ import annotations

import argparse

import torch
from harness import Machine, Runs, hardware, print_table
from peers import dense_peers

from sfi_cuda import Config, _device, ops

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LAYOUTS = ("head-major", "token-major")


def measure(
    args: argparse.Namespace, dtype: torch.dtype, layout: str, machine: Machine
) -> list[str]:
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
    config = Config(budget=tokens // 8 - Config.sink - Config.recent, scout=0)
    start = lens - config.recent
    scores = ops.scored_decode(q, *cache)[2]
    indices = ops.select_tokens(scores, norms, table, lens, config)
    packed = ops.pack_tokens(*cache, indices)
    slow = torch.ones(batch, dtype=torch.bool)

    def slow_step() -> None:
        ops.mixed_decode(q, *cache, None, start, slow, scores)
        ops.select_tokens(scores, norms, table, lens, config, out=indices)
        ops.pack_tokens(*cache, indices, out=packed)

    peers = dense_peers(q, flat_k, flat_v, cache)
    runs: Runs = {
        "dense": lambda: ops.dense_decode(q, *cache),
        "scored": lambda: ops.mixed_decode(q, *cache, None, start, slow, scores),
        "slow": slow_step,
        "packed": lambda: ops.sparse_decode(q, *cache, None, start, packed=packed),
        "indices": lambda: ops.sparse_decode(q, *cache, indices, start),
        "topk": lambda: ops.topk_blocks(scores, lens, tokens // 8),
        "torch.topk": lambda: scores.topk(tokens // 8, sorted=False),
    }
    t = machine.interleave(runs | peers | machine.streams(), args.rounds)
    size, limit = 2 * flat_k.nbytes, machine.bandwidth(t)
    return [
        f"{limit / 1e9:.1f}",
        f"{t['dense'] * 1e3:.3g}",
        *(f"{size / t[name] / limit:.0%}" for name in ("dense", "scored")),
        "; ".join(f"{t[name] / t['dense']:.2f}x {name}" for name in peers),
        f"{t['slow'] / t['dense']:.2f}x",
        *(f"{t['dense'] / t[name]:.2f}x" for name in ("packed", "indices")),
        f"{t['torch.topk'] / t['topk']:.1f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shape = {"batch": 8, "q-heads": 32, "kv-heads": 8, "head-dim": 128, "tokens": 16384}
    for name, default in (shape | {"page-size": 64, "rounds": 21}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--device", help="default: cuda if there is one")
    args = parser.parse_args()

    torch.manual_seed(0)
    machine = Machine(_device.choose(args.device))
    torch.set_default_device(machine.device)
    print(hardware(machine.device), end="\n\n")
    header = ["dtype", "Pages", "Limit GB/s", "Dense ms", "Dense, of limit", "Scored, of limit"]
    header += ["Dense over peers", "Slow step's time", "Fast, packed", "Fast, indices", "Top-k"]
    cases = [(dtype, layout) for layout in args.layouts for dtype in args.dtypes]
    print_table(header, ([d, lay, *measure(args, DTYPES[d], lay, machine)] for d, lay in cases))


if __name__ == "__main__":
    main()
