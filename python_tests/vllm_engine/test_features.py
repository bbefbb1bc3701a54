"""The default start-up, sleep, offloading and pipelines, on a small random model.

The budget covers the first prompt, which must give stock's tokens. The second takes fast steps.
"""

import pytest
import small_models
import torch
from common import HAS_GPU, assert_equal, compare, random_prompts
from engines import job, patched, run, runs_of

# Without the Selector's cross-head step, it does not matter which worker has which head.
SETTINGS = {"budget": 128, "recent": 32, "min_fast_steps": 4, "alpha_cross": 0.0}
PROMPTS, COUNT = random_prompts(150, 401), 10
OFFLOADING = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
OFFLOADING["kv_connector_extra_config"] = {"cpu_bytes_to_use": 2**24}


def assert_right(runs, path, stock):
    assert_equal(runs[:1], runs_of(stock)[:1])
    expected = list(patched(path, SETTINGS, PROMPTS, COUNT))
    assert_equal(runs, expected)
    assert expected[1]["fast"] > 0
    with pytest.raises(AssertionError):
        assert_equal(runs[1:], stock["runs"][1:])


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    old, new = (small_models.save(folder / str(seed), "llama", seed) for seed in (0, 1))
    own = {"num_gpu_blocks_override": 16}
    own |= {"enable_sleep_mode": True} if HAS_GPU else {"worker_cls": "workers.LikeCuda"}
    evicted = [
        PROMPTS,
        {"evict": []},
        PROMPTS,
        {"evict": [], "cancel_a_load": PROMPTS[1:]},
        PROMPTS,
    ]
    jobs = {
        "old": job(old, None, [PROMPTS], COUNT),
        "new": job(new, None, [PROMPTS], COUNT),
        "trained": job(old, SETTINGS, [PROMPTS, {"train": [new]}, PROMPTS], COUNT, **own),
        "offloaded": job(old, SETTINGS, evicted, COUNT, kv_transfer_config=OFFLOADING, **own),
    }
    if not HAS_GPU:
        jobs["bypassed"] = job(old, SETTINGS, [PROMPTS], COUNT, worker_cls="workers.Bypassed")
    return old, new, dict(zip(jobs, run(folder, *jobs.values()), strict=True))


def test_sleep_and_wake_with_new_weights(engines):
    old, new, results = engines
    runs = runs_of(results["trained"])
    assert_right(runs[:2], old, results["old"])
    assert_right(runs[2:], new, results["new"])
    counts = results["trained"]["stats"][0]  # The start-up's requests are not among them.
    assert sum(counts[f"{kind}_steps"] for kind in ("slow", "fast", "dense")) == 4 * (COUNT - 1)


def test_offloaded_blocks_come_back_whole_even_after_a_cancelled_load(engines):
    old, _, results = engines
    runs = runs_of(results["offloaded"])
    assert [x["cached"] for x in runs] == [0, 0, 128, 384, 128, 384]
    for first in (0, 2, 4):
        assert_right(runs[first : first + 2], old, results["old"])


@pytest.mark.skipif(HAS_GPU, reason="it replaces the CPU's worker")
def test_a_step_that_was_not_planned_is_an_error(engines):
    assert "a step that sfi_cuda had not planned" in engines[2]["bypassed"]["error"]


def needs(workers):
    return pytest.mark.skipif(0 < torch.cuda.device_count() < workers, reason="too few GPUs")


@pytest.mark.deployment
@pytest.mark.parametrize("width", [pytest.param(n, marks=needs(2 * n)) for n in (1, 2)])
def test_two_stages_give_one_stages_tokens(engines, tmp_path, width):
    old, _, results = engines
    sizes = {"pipeline_parallel_size": 2, "tensor_parallel_size": width}
    (result,) = run(tmp_path, job(old, SETTINGS, [PROMPTS], COUNT, **sizes))
    assert_right(runs_of(result), old, results["old"])
    assert_equal(result["runs"], results["trained"]["runs"][:2])
    (fast_steps,) = {x["fast_steps"] for x in result["stats"]}
    assert fast_steps > 0


@pytest.mark.deployment
@needs(2)
def test_a_stage_without_full_attention(tmp_path):
    path = small_models.save(tmp_path, "gpt_oss")
    stages = job(path, SETTINGS, [PROMPTS], COUNT, pipeline_parallel_size=2)
    (result,) = run(tmp_path, stages, VLLM_PP_LAYER_PARTITION="1,3")
    assert_equal(runs_of(result), patched(path, SETTINGS, PROMPTS, COUNT))
    assert [x["fast_steps"] > 0 for x in result["stats"]] == [False, True]


@pytest.mark.skipif(not HAS_GPU, reason="only CUDA profiles its memory, and schedules ahead")
def test_all_of_cudas_defaults_with_a_long_prompt(tmp_path):
    path = small_models.save(tmp_path, "llama", max_position_embeddings=32768)
    limits = ("max_model_len", "max_num_seqs", "kv_cache_memory_bytes", "max_num_batched_tokens")
    options, prompts = dict.fromkeys(limits) | {"dtype": "bfloat16"}, [random_prompts(30000, 50)]
    modes = (None, {"budget": None}, {"dense_until": 0})
    stock, dense, sfi = (run(tmp_path, job(path, x, prompts, **options))[0] for x in modes)
    pairs = zip(runs_of(dense) + runs_of(sfi)[1:], runs_of(stock) + stock["runs"][1:], strict=True)
    assert max(e for pair in pairs for e in compare(*pair, tie=0.15)) < 0.15
    assert sfi["stats"][0]["fast_steps"] > 0
