"""Runs vLLM in a process of its own, and `patch` in this one, on the same prompts."""

import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from common import ENVIRONMENT, HAS_GPU

import sfi_cuda

ENGINE = {
    "dtype": "float32",
    "enforce_eager": not HAS_GPU,
    "max_model_len": 1024,
    "max_num_seqs": 4,
}
ENGINE |= {"kv_cache_memory_bytes": 2**28, "max_num_batched_tokens": 200}


def job(model, settings, prompts, count=16, replays=False, **options):
    option = {} if settings is None else {"additional_config": {"sfi_cuda": settings}}
    own = {"model": model} | option | options
    return {
        "options": {k: x for k, x in (ENGINE | own).items() if x is not None},
        "prompts": prompts,
        "count": count,
        "replays": replays and not HAS_GPU,
    }


def run(folder, *jobs, **environment):
    """A job that fails gives its `error`."""
    (folder / "jobs").write_text(json.dumps(jobs))
    command = [sys.executable, Path(__file__).with_name("offline.py"), "jobs", "results"]
    env = ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | environment
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    assert not done.returncode, done.stdout[-4000:] + done.stderr[-4000:]
    return json.loads((folder / "results").read_text())


def runs_of(result):
    assert "error" not in result, result["error"]
    return result["runs"]


def patched(name, settings, prompts, count=16):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    sfi_cuda.patch(model, **settings)
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    for prompt in map(torch.tensor, prompts):
        inputs = {"input_ids": prompt[None], "attention_mask": torch.ones_like(prompt)[None]}
        output = model.generate(**inputs, max_new_tokens=count, do_sample=False, **options)
        best = torch.cat(output.logits).log_softmax(1).topk(2).values.tolist()
        tokens = output.sequences[0, -count:].tolist()
        yield {"tokens": tokens, "best": best, "fast": sfi_cuda.stats(model).fast_steps}
