"""What the vLLM plugin costs beside its kernels.

usage: python benchmarks/serving.py host|reserve
       python benchmarks/serving.py first-token MODEL [--dtype T] [--length N]

`host` and `first-token` need vLLM.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from types import SimpleNamespace
from typing import Any

import torch

from sfi_cuda._core.layout import HeadShape
from sfi_cuda._serving.requests import Requests
from sfi_cuda._serving.sizes import LayerShape, Sizes
from sfi_cuda.config import Config


def qwen3_4b(device: str, is_fp8: bool = False) -> Sizes:
    """With the default limits on an H100."""
    heads = HeadShape(8, 128, torch.bfloat16, is_fp8=is_fp8)
    layers = (LayerShape(32, heads, has_flash=True),) * 36
    return Sizes(
        Config(pack=False), layers, torch.device(device), 256 if is_fp8 else 1024, 262144, 16384
    )


def reserve(args: argparse.Namespace) -> None:
    """Computed, for 60 GiB of cache."""
    for is_fp8 in (False, True):
        sizes = qwen3_4b("cuda", is_fp8)
        slots = sizes.slots_for(60 << 30, shares_pages=True)
        print(
            f"fp8={is_fp8}: {slots} slots take {sizes.held_bytes(slots) / 2**30:.2f} GiB, "
            f"and a layer's scratch at most {sizes.scratch_bytes() / 2**30:.2f} GiB"
        )


def host(args: argparse.Namespace) -> None:
    """All of the plugin's hooks around a replay of 32 long requests, with vLLM's own work left out.

    Between steps, 64 MiB are written, so that it starts with cold caches, as in an engine.
    """
    import numpy as np

    from sfi_cuda.integrations.vllm import _backend, _planner, _report, _v0_36, _worker

    rows, names = 32, [f"request-{i}" for i in range(32)]
    lengths, ids = np.full(rows, 8000), torch.zeros(rows, dtype=torch.int32)
    inputs = SimpleNamespace(req_ids=names, prefill_len_np=lengths - 1, input_ids=ids)
    inputs.num_reqs_after_padding = rows
    state = SimpleNamespace(idx_mapping_np=np.arange(rows), has_prefill=False)
    common = SimpleNamespace(query_start_loc_cpu=torch.arange(rows + 1), num_actual_tokens=rows)
    common.seq_lens_cpu_upper_bound = torch.from_numpy(lengths)
    common.block_table_tensor = torch.zeros(rows, 2048, dtype=torch.int32)
    full = SimpleNamespace(cg_mode=SimpleNamespace(name="FULL"), num_reqs=rows)

    runner = SimpleNamespace(req_states=SimpleNamespace(num_computed_tokens_np=lengths))
    runner.cudagraph_manager = SimpleNamespace(dispatch=lambda *args: full)
    runner.gather_batch_req_state = lambda: (state, 1)
    runner.prepare_inputs = lambda *args: inputs

    class Stock:
        def execute_model(self, step: Any) -> None:
            runner.gather_batch_req_state()
            runner.prepare_inputs(step, state, full)
            builder.build(0, common)

    config = SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_size=1))
    worker, planner = type("Worker", (_worker.SfiWorker, Stock), {})(), _planner.Planner()
    planner.state = Requests(qwen3_4b("cpu"), rows, torch.zeros(8, dtype=torch.bool))
    planner.begin_serving()
    worker.vllm_config, worker.model_runner, worker._hooks = config, runner, _v0_36.HOOKS
    worker._planner, worker._report = planner, _report.Report(planner.state, False)
    _v0_36.HOOKS.attach(worker, planner)
    layer = SimpleNamespace(impl=SimpleNamespace(planner=planner))
    config.compilation_config = SimpleNamespace(static_forward_context={"layer": layer})
    builder = _backend.Builder(None, ["layer"], config, None)

    step = SimpleNamespace(preempted_req_ids=(), finished_req_ids=(), scheduled_new_reqs=())
    step.total_num_scheduled_tokens = rows
    for name, other in (("warm", torch.empty(0)), ("cold", torch.empty(2**24))):
        times = []
        for _ in range(500):
            other.zero_()
            lengths += 1
            began = time.perf_counter()
            worker.execute_model(step)
            times.append(time.perf_counter() - began)
        print(f"{name} caches: {statistics.median(times) * 1e3:.3f} ms a step")


def first_token(args: argparse.Namespace) -> None:
    """Two engines take turns, with vLLM's default chunks."""
    os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    from vllm import LLM, SamplingParams

    options = {"dtype": args.dtype, "max_model_len": args.length, "enforce_eager": True}
    options |= {"enable_prefix_caching": False, "kv_cache_memory_bytes": 2**30}
    stock_and_ours: list[dict[str, Any]] = [{}, {"sfi_cuda": {}}]
    engines = [LLM(args.model, additional_config=x, **options) for x in stock_and_ours]

    def seconds(engine: Any, length: int) -> float:
        prompt = {"prompt_token_ids": torch.randint(1, 1000, (length,)).tolist()}
        began = time.perf_counter()
        engine.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
        return time.perf_counter() - began

    rounds = [[seconds(x, n) for x in engines] for n in (256, *[args.length - 8] * 2)][1:]
    stock, ours = map(statistics.mean, zip(*rounds, strict=True))
    print(f"stock {stock:.1f} s, SFI {ours:.1f} s: {ours / stock:.2f} of the time")
    for engine in engines:
        engine.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    measures = {"host": host, "reserve": reserve, "first-token": first_token}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--length", type=int, default=8192)
    arguments = parser.parse_args()
    with torch.inference_mode():
        measures[arguments.measure](arguments)
