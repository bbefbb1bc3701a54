"""OpenVINO GenAI on the CPU, as an engine for `sfi-cuda bench request`.

Run it in an environment with `openvino-genai` and `optimum-intel`, on the folder from:

    optimum-cli export openvino -m MODEL --task text-generation-with-past --weight-format int4 OUT
"""

from __future__ import annotations

import argparse
import json
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    text = "such as KV_CACHE_PRECISION=f16 or ATTENTION_BACKEND=SDPA"
    parser.add_argument("properties", nargs="*", metavar="NAME=VALUE", help=text)
    parser.add_argument("--chunk", type=int, default=1024, help="tokens (default: %(default)s)")
    args, job = parser.parse_args(), json.loads(input())
    if job["device"] != "cpu" or job.get("bench") != "request":
        parser.error("this engine times whole requests on the CPU")
    properties = dict(pair.split("=", 1) for pair in args.properties)
    properties["INFERENCE_NUM_THREADS"] = job["threads"]
    if properties.get("ATTENTION_BACKEND") != "SDPA":
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False  # Each request starts from an empty cache.
        scheduler.max_num_batched_tokens = args.chunk
        properties["scheduler_config"] = scheduler
    pipeline = genai.LLMPipeline(args.folder, "CPU", **properties)

    print(json.dumps({"dense": True}), flush=True)
    for line in sys.stdin:
        count, *tokens = map(int, line.split())
        ids = np.array(tokens, np.int64).reshape(job["batch"], -1)
        inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        greedy = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, do_sample=False)
        start = time.perf_counter()
        result = pipeline.generate(inputs, greedy)
        last = time.perf_counter() - start
        if len(result.tokens[0]) != count:
            sys.exit(f"OpenVINO wrote {len(result.tokens[0])} tokens, not {count}")
        print(result.perf_metrics.get_ttft().mean / 1e3, last, *result.tokens[0], flush=True)


if __name__ == "__main__":
    main()
