"""Runs engines one after another in this process: python offline.py JOBS.json RESULTS.json"""

import json
import sys
import traceback
from pathlib import Path

from vllm import LLM, SamplingParams


def run(options, prompts, count):
    llm = LLM(**options)
    sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=2)
    runs = []
    for part in prompts:
        for output in llm.generate([{"prompt_token_ids": p} for p in part], sampling):
            (answer,) = output.outputs
            best = [
                sorted((x.logprob for x in top.values()), reverse=True) for top in answer.logprobs
            ]
            runs.append(
                {"tokens": answer.token_ids, "best": best, "cached": output.num_cached_tokens}
            )
    stats = llm.collective_rpc("sfi_stats") if "additional_config" in options else None
    block_size = llm.llm_engine.vllm_config.cache_config.block_size
    llm.llm_engine.engine_core.shutdown()
    return {"runs": runs, "stats": stats, "block_size": block_size}


def attempt(job):
    try:
        return run(**job)
    except Exception:
        return {"error": traceback.format_exc()}


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([attempt(job) for job in jobs]))
