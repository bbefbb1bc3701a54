"""vLLM on the CPU, as an engine for `sfi-cuda bench decode --engine`.

Its cache is filled with random numbers, and its sampler's choice is replaced by the given tokens.
A step is `LLMEngine.step`: scheduling, the model and greedy sampling.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig

from sfi_cuda._selftest.workload import noise
from sfi_cuda._serving import prompts

_CHUNK = 2048


def start(job: dict[str, Any], args: argparse.Namespace) -> Any:
    from vllm import LLM

    c = AutoConfig.from_pretrained(job["model"]).get_text_config()
    dim = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
    token = 2 * c.num_hidden_layers * c.num_key_value_heads * dim
    size = token * getattr(torch, job["dtype"]).itemsize * job["batch"] * (job["context"] + 256)
    return LLM(
        job["model"],
        dtype=job["dtype"],
        enforce_eager=args.eager,
        max_model_len=job["context"] + 8,
        max_num_seqs=job["batch"],
        max_num_batched_tokens=_CHUNK,
        long_prefill_token_threshold=_CHUNK // job["batch"],  # all rows end their prompts together
        enable_prefix_caching=False,
        async_scheduling=False,
        kv_cache_memory_bytes=int(size * 1.15) + 2**28,
        additional_config={"sfi_cuda": job["settings"]} if args.sfi else {},
    ).llm_engine


def fill(engine: Any, runner: Any, job: dict[str, Any], sfi: bool) -> None:
    """Takes the prompts through the scheduler, with all arithmetic left out but SFI's selection."""
    from vllm import SamplingParams
    from vllm.forward_context import get_forward_context

    random, dtype = torch.Generator().manual_seed(0), getattr(torch, job["dtype"])
    layers = runner.compilation_config.static_forward_context
    layers = {name: layer for name, layer in layers.items() if hasattr(layer, "impl")}

    def forward(input_ids: Any, positions: Any, **others: Any) -> Any:
        some, count = next(iter(layers.values())), len(positions)
        heads = (some.num_heads, some.num_kv_heads, some.num_kv_heads)
        q, k, v = (noise((count, n, some.head_size), dtype, random) for n in heads)
        context = get_forward_context()
        for name, layer in layers.items():
            metadata = context.attn_metadata[name]
            if sfi:
                layer.impl.forward(layer, q, k, v, layer.kv_cache, metadata, torch.empty_like(q))
            else:
                layer.impl.do_kv_cache_update(layer, k, v, layer.kv_cache, metadata.slot_mapping)
        return q.new_zeros(count, runner.model_config.get_hidden_size())

    sampling = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True, detokenize=False)
    for row in range(job["batch"]):
        engine.add_request(str(row), {"prompt_token_ids": [1] * job["prompt"]}, sampling)
    with (
        mock.patch.object(runner.model, "forward", forward),
        mock.patch.object(prompts, "causal_attention", lambda q, *others: q),
    ):
        while not engine.step():
            pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sfi", action="store_true", help="turn SFI on")
    parser.add_argument("--eager", action="store_true", help="do not compile the model")
    args, job = parser.parse_args(), json.loads(input())
    if job["device"] != "cpu":
        parser.error("this engine runs on the CPU")
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to standard output
    torch.set_num_threads(job["threads"])
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_ALLOW_LONG_MAX_MODEL_LEN="1")
    os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

    engine = start(job, args)
    runner = engine.model_executor.driver_worker.model_runner
    fill(engine, runner, job, args.sfi)
    assert torch.get_num_threads() == job["threads"]
    tokens = torch.zeros(job["batch"], 1, dtype=torch.int32)

    def feed(module: Any, inputs: Any, output: Any) -> None:
        output.sampled_token_ids.copy_(tokens)

    runner.sampler.register_forward_hook(feed)
    print(json.dumps({"dense": not args.sfi}), file=answers)
    for line in sys.stdin:
        tokens[:, 0] = torch.tensor([int(x) for x in line.split()])
        began = time.perf_counter()
        outputs = engine.step()
        print(time.perf_counter() - began, file=answers)
        assert len(outputs) == job["batch"], "a row was preempted"
    if args.sfi:
        print(*engine.collective_rpc("sfi_stats"), file=sys.stderr)


if __name__ == "__main__":
    main()
