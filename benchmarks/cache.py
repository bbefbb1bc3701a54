"""What fp8, shared pages and saving give. docs/performance.md and docs/quality.md have the figures.

usage: python benchmarks/cache.py kernel
       python benchmarks/cache.py rows|load MODEL [--length N]
       python benchmarks/cache.py quality MODEL TEXT [--length N] [--seed N]
"""

from __future__ import annotations

import argparse
import copy
import ctypes
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sfi_cuda
from sfi_cuda import Config, ops
from sfi_cuda._selftest.workload import Heads, Workload
from sfi_cuda._tools.bench.names import SHAPES
from sfi_cuda._tools.bench.timing import Machine
from sfi_cuda._tools.documents import read_document
from sfi_cuda._tools.driver import Models
from sfi_cuda._tools.eval import intervals
from sfi_cuda._tools.eval.measure import Examiner, Text, divergence
from sfi_cuda._tools.eval.runner import Runner
from sfi_cuda._tools.eval.tasks import MAX_QUESTIONS, make_documents
from sfi_cuda._tools.memory import resident


def kernel(args: argparse.Namespace) -> None:
    """Dense decode of 8 rows of 16K, and the bytes of one row of 8K with all that it has."""
    machine = Machine(torch.device("cpu"))
    for name in ("llama-3-8b", "gemma-2-9b", "smollm2-135m", "llama-3-70b", "deepseek-v2-lite"):
        heads = Heads(*SHAPES[name])
        w = Workload(heads, torch.bfloat16, [16384] * 8, machine.device, 128, head_major=True)
        shape: dict[str, Any] = {"kv_heads": heads.kv, "head_dim": heads.dim, "v_dim": heads.v_dim}
        empty: Callable[..., ops.Layer] = partial(ops.Layer.empty, dtype=torch.bfloat16, **shape)
        fp8 = empty(Config(cache_dtype="fp8"), pages=len(w.k), slots=0)
        pages = torch.arange(len(w.k), dtype=torch.int32)[:, None]
        each = (fp8.k_cache, fp8.v_cache, pages, torch.full_like(pages[:, 0], 128))
        ops.append_tokens(
            w.k, w.v if isinstance(w.v, torch.Tensor) else None, *each, scales=fp8.scales
        )
        runs: dict[Any, Callable[[], object]] = {
            "bf16": partial(ops.dense_decode, w.q, *w.cache),
            "fp8": partial(ops.dense_decode, w.q, *each[:2], w.table, w.lens, scales=fp8.scales),
        }
        limits = machine.streams()
        times = machine.interleave(runs | limits, 15)
        bandwidth, _ = machine.limits({key: times[key] for key in limits})
        of_limit = w.k.nbytes * (1 if heads.v_dim else 2) / times["bf16"] / bandwidth
        sizes = [
            sum(x.nbytes for x in vars(empty(c, pages=64, slots=1)).values() if torch.is_tensor(x))
            for c in (Config(cache_dtype="fp8"), Config())
        ]
        print(
            f"{name}: fp8 takes {sizes[0] / sizes[1]:.3f} of the bytes, and is "
            f"{times['bf16'] / times['fp8']:.2f}x as fast as bf16, "
            f"which is at {of_limit:.0%} of bandwidth"
        )


def patched(args: argparse.Namespace) -> tuple[Any, torch.Tensor]:
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    sfi_cuda.patch(model)
    model(torch.arange(1, 17)[None])  # mapped weights become resident
    return model, torch.randint(1, 1000, (1, args.length - 8))


def in_use() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return resident()


def rows(args: argparse.Namespace) -> None:
    """The resident memory of seven more rows, after each has taken four steps of its own."""
    model, ids = patched(args)
    start = in_use()
    cache = model(ids, logits_to_keep=1).past_key_values
    one = in_use() - start

    def after_steps(caches: list[Any], batch: int) -> float:
        for own in caches:
            for tokens in torch.randint(1, 1000, (4, batch, 1)):
                model(tokens, past_key_values=own)
        return (in_use() - start - one) / one

    print(f"one prompt: {one >> 20} MiB")
    print(f"7 deep copies: {after_steps([copy.deepcopy(cache) for _ in range(7)], 1):.2f} prompts")
    cache.batch_repeat_interleave(8)
    print(f"7 repeated rows: {after_steps([cache], 8):.2f} prompts")
    del cache
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True}
    output = model.generate(ids, num_beams=8, **options)
    print(f"7 more beams: {(in_use() - start - one) / one:.2f} prompts")
    del output


def load(args: argparse.Namespace) -> None:
    """From the page cache. Each time includes the next decode step."""
    model, ids = patched(args)

    def timed(make: Callable[[], Any]) -> float:
        began = time.perf_counter()
        model(ids[:, :1], past_key_values=make())
        return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "cache.safetensors"), Path(folder, "cache.pt")
        cache = model(ids, logits_to_keep=1).past_key_values
        sfi_cuda.save_cache(model, cache, files[0])
        torch.save(cache, files[1])
        ways: dict[str, Callable[[], Any]] = {
            "reading the prompt": lambda: model(ids, logits_to_keep=1).past_key_values,
            "load_cache": lambda: sfi_cuda.load_cache(model, files[0]),
            "torch.load": lambda: torch.load(files[1], weights_only=False),
        }
        rounds = [[timed(make) for make in ways.values()] for _ in range(3)]
    seconds = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for name, own in zip(ways, seconds, strict=True):
        print(f"{name}: {own:.2f} s, {seconds[0] / own:.0f}x")


def quality(args: argparse.Namespace) -> None:
    """`sfi-cuda eval`'s questions and text, with fp8 against the same settings without it."""
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    documents = make_documents(
        read_document(args.text), tokenizer, args.length, 4, MAX_QUESTIONS, args.seed
    )
    runner = Runner(Models(model, tokenizer))
    plain: list[bool] = []
    fp8: list[bool] = []
    distances: dict[int | None, list[float]] = {2048: [], None: []}
    for count, document in enumerate(documents, 1):
        examiner = Examiner(runner, document)
        plain += examiner.right(Config())
        fp8 += examiner.right(Config(cache_dtype="fp8"))
        change = "{:+.1%} ({:+.1%} to {:+.1%})".format(*intervals.paired_difference(fp8, plain))
        print(f"{count} documents: {sum(fp8)} against {sum(plain)} of {len(plain)} right, {change}")
        for budget, kl in distances.items():
            runner.start(Config(budget=budget))
            text = Text(document.prose, torch.cat(list(runner.force(document.prose))))
            kl += divergence(runner, Config(budget=budget, cache_dtype="fp8"), text)[0]
            mean = "{:.4f} ({:.4f} to {:.4f})".format(*intervals.mean(kl))
            print(f"  KL with budget={budget}: {mean}", flush=True)


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (kernel, rows, load, quality)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model", nargs="?")
    parser.add_argument("text", nargs="?")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with torch.no_grad():
        measures[arguments.measure](arguments)
