import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest
import torch
import transformers
import vllm
from common import ENVIRONMENT, SMALL, SMOL, compare, text_of
from vllm.engine.arg_utils import EngineArgs

import sfi_cuda
from sfi_cuda._core.defaults import dense_limit
from sfi_cuda.integrations.vllm._support import config_of

ENGINE = {"dtype": "float32", "enforce_eager": True, "max_model_len": 1024, "max_num_seqs": 4}
ENGINE |= {"kv_cache_memory_bytes": 2**28, "max_num_batched_tokens": 200}


def job(model, settings, prompts, count=24, **options):
    option = {} if settings is None else {"additional_config": {"sfi_cuda": settings}}
    return {
        "options": ENGINE | {"model": model} | option | options,
        "prompts": prompts,
        "count": count,
    }


def run(folder, *jobs, fails=False, **environment):
    (folder / "jobs").write_text(json.dumps(jobs))
    command = [sys.executable, Path(__file__).with_name("offline.py"), "jobs", "results"]
    env = ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | environment
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    assert bool(done.returncode) == fails, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stderr if fails else json.loads((folder / "results").read_text())


def patched(name, settings, prompts, count=24):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    sfi_cuda.patch(model, **settings)
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    for prompt in prompts:
        output = model.generate(
            torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **options
        )
        best = torch.cat(output.logits).log_softmax(1).topk(2).values.tolist()
        tokens = output.sequences[0, -count:].tolist()
        yield {"tokens": tokens, "best": best, "fast": sfi_cuda.stats(model).fast_steps}


def test_against_stock_vllm_and_against_patch(tmp_path):
    text = text_of(SMOL)
    # Chunks of 200 end anywhere, and the last prompt finds two blocks in the prefix cache.
    prompts = [[text[:401], text[500:590], text[700:1000]], [text[:256] + text[2000:2100]]]
    small, covering, stock = run(tmp_path, *(job(SMOL, x, prompts) for x in (SMALL, {}, None)))

    assert [x["tokens"] for x in covering["runs"]] == [x["tokens"] for x in stock["runs"]]
    assert (
        max(max(compare(*pair)) for pair in zip(covering["runs"], stock["runs"], strict=True))
        < 1e-3
    )
    assert (covering["stats"][0]["dense_steps"], covering["stats"][0]["fast_steps"]) == (4 * 23, 0)

    expected = list(patched(SMOL, SMALL, prompts[0] + prompts[1]))
    errors = [e for pair in zip(small["runs"], expected, strict=True) for e in compare(*pair)]
    loss = [
        abs(a["best"][1][0] - b["best"][1][0]) for a, b in zip(expected, stock["runs"], strict=True)
    ]
    print(f"{len(errors)} tokens equal, logprobs to {mean(errors):.1e}; dense: {mean(loss):.1e}")
    assert len(errors) >= 48
    assert mean(errors) < mean(loss) / 4
    assert small["runs"][3]["cached"] == 256
    assert small["stats"][0]["slow_steps"] > 0
    assert small["stats"][0]["fast_steps"] == pytest.approx(sum(x["fast"] for x in expected), abs=3)


def test_two_tensor_parallel_workers(tmp_path):
    # Without the Selector's cross-head step, it does not matter which worker has which head.
    name, settings = "openai-community/gpt2", SMALL | {"alpha_cross": 0.0, "pack": True}
    prompts = [text_of(name)[:300], text_of(name)[400:550]]
    (result,) = run(
        tmp_path, job(name, settings, [prompts], tensor_parallel_size=2), OMP_NUM_THREADS="1"
    )
    expected = patched(name, settings, prompts)
    errors = [e for pair in zip(result["runs"], expected, strict=True) for e in compare(*pair)]
    assert len(errors) >= 24
    assert mean(errors) < 5e-3
    first, second = result["stats"]
    assert first["fast_steps"] == second["fast_steps"] > 30


def tiny(folder, family, **changes):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, **sizes, **changes)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    return str(folder)


def configure(settings, **options):
    options = {"model": SMOL, "additional_config": {"sfi_cuda": settings}} | options
    return EngineArgs(**ENGINE | options).create_engine_config()


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (True, {}, "must be a dict"),
        ({"budgte": 5}, {}, "budgte"),
        ({"budget": 0}, {}, "budget is 0"),
        ({}, {"block_size": 32}, "block_size=32"),
        ({}, {"kv_cache_dtype": "fp8"}, "kv_cache_dtype=fp8"),
        ({}, {"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({}, {"skip_tokenizer_init": True}, "skip_tokenizer_init"),
        ({}, {"runner": "pooling"}, "pooling runner"),
        ({}, {"attention_backend": "CPU_ATTN"}, "another attention backend"),
        (
            {},
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            "speculative",
        ),
    ],
)
def test_refusals(settings, options, message):
    with pytest.raises(ValueError, match=message):
        configure(settings, **options)


@pytest.mark.parametrize(("settings", "limit"), [({}, 6144), ({"budget": 2048}, 2308)])
def test_without_a_budget_rows_stay_dense_as_long_as_under_patch(settings, limit):
    assert dense_limit(config_of(configure(settings))) == limit


def test_mla_is_refused(tmp_path):
    with pytest.raises(ValueError, match="does not support MLA"):
        configure({}, model=tiny(tmp_path, "deepseek_v3"), tokenizer=SMOL)


def test_another_version_is_refused_only_when_asked_for(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.40.1")
    configure(None, additional_config={})
    with pytest.raises(ValueError, match=r"does not support vLLM 0\.40\.1"):
        configure({})


def test_sliding_windows_are_refused_as_the_model_loads(tmp_path):
    options = {"tokenizer": SMOL, "load_format": "dummy"}
    error = run(
        tmp_path, job(tiny(tmp_path, "mistral", sliding_window=64), {}, [], **options), fails=True
    )
    assert "does not support sliding-window layers" in error


def test_the_v2_runner_has_what_the_hook_reads():
    """That runner needs Triton, so it cannot run here."""
    from vllm.v1.worker.gpu.input_batch import InputBatch

    names = {field.name for field in dataclasses.fields(InputBatch)}
    assert {"req_ids", "prefill_len_np", "input_ids", "seq_lens_cpu_upper_bound"} <= names
