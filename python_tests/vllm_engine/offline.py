"""Runs engines one after another in this process: python offline.py JOBS.json RESULTS.json"""

import json
import sys
import traceback
from pathlib import Path

import torch
from vllm import LLM, SamplingParams


def replay_captures(worker, replayed):
    """As far as a CPU can: decode steps get the metadata that vLLM made to capture its graphs."""
    from vllm.v1.worker.gpu.cudagraph_utils import prepare_inputs_to_capture

    r = worker.model_runner
    ours = [[x for x in groups if x.backend.get_name() == "CUSTOM"] for groups in r.attn_groups]
    parts = (r.model_state, r.input_buffers, r.block_tables, ours, r.kv_cache_config)
    with torch.inference_mode():
        captured = {n: prepare_inputs_to_capture(n, n, *parts, True)[0] for n in (1, 2)}
    gather, prepare, is_graph = r.gather_batch_req_state, r.model_state.prepare_attn, []

    def note(*args):
        batch, uniform_tokens = gather(*args)
        is_graph[:] = [uniform_tokens == 1]
        return batch, uniform_tokens

    def swap(batch, *args, **kwargs):
        fresh = prepare(batch, *args, **kwargs)
        if not is_graph[0]:
            return fresh
        replayed.append(batch.num_reqs)
        return fresh | captured[batch.num_reqs]

    r.gather_batch_req_state, r.model_state.prepare_attn = note, swap


def train(llm, weights):
    """What a trainer does between two rollouts."""
    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    llm.collective_rpc("reload_weights", kwargs={"weights_path": weights})
    llm.wake_up(tags=["kv_cache"])


def evict(llm):
    """Only the offloaded blocks remain."""
    for _ in range(8):
        llm.llm_engine.engine_core.engine_core.step()
    assert llm.reset_prefix_cache()
    for cache in llm.llm_engine.model_executor.driver_worker.worker.model_runner.kv_caches:
        cache.fill_(-1)


def cancel_a_load(llm, prompt):
    engine, core = llm.llm_engine, llm.llm_engine.engine_core.engine_core
    name = engine.add_request("cancelled", {"prompt_token_ids": prompt}, SamplingParams())
    core.step()
    assert core.scheduler.requests[name].status.name == "WAITING_FOR_REMOTE_KVS"
    engine.abort_request([name], internal=True)


def run(options, prompts, count, replays):
    """A round of `prompts` may also be a dict, of a function here and its arguments."""
    if options.get("worker_cls", "").startswith("workers."):
        import workers  # noqa: F401  The scheduler needs its runtime too.
    llm, replayed = LLM(**options), []
    if replays:
        replay_captures(llm.llm_engine.model_executor.driver_worker.worker, replayed)
    sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=2)
    runs = []
    for part in prompts:
        if isinstance(part, dict):
            for name, arguments in part.items():
                globals()[name](llm, *arguments)
            continue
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
    return {"runs": runs, "stats": stats, "block_size": block_size, "replays": len(replayed)}


def attempt(job):
    try:
        return run(**job)
    except Exception:
        return {"error": traceback.format_exc()}


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([attempt(job) for job in jobs]))
