from statistics import mean

import pytest
from common import SMALL, SMOL, compare, text_of
from engines import job, patched, run, runs_of


def test_against_stock_vllm_and_against_patch(tmp_path):
    text = text_of(SMOL)
    # Chunks of 200 end anywhere, and the last prompt finds two blocks in the prefix cache.
    prompts = [[text[:401], text[500:590], text[700:1000]], [text[:256] + text[2000:2100]]]
    small, covering, stock = run(tmp_path, *(job(SMOL, x, prompts) for x in (SMALL, {}, None)))

    assert [x["tokens"] for x in runs_of(covering)] == [x["tokens"] for x in runs_of(stock)]
    assert (
        max(max(compare(*pair)) for pair in zip(covering["runs"], stock["runs"], strict=True))
        < 1e-3
    )
    assert (covering["stats"][0]["dense_steps"], covering["stats"][0]["fast_steps"]) == (4 * 15, 0)

    expected = list(patched(SMOL, SMALL, prompts[0] + prompts[1]))
    errors = [e for pair in zip(runs_of(small), expected, strict=True) for e in compare(*pair)]
    loss = [  # at the first fast step
        abs(a["best"][2][0] - b["best"][2][0]) for a, b in zip(expected, stock["runs"], strict=True)
    ]
    print(f"{len(errors)} tokens equal, logprobs to {mean(errors):.1e}; dense: {mean(loss):.1e}")
    assert len(errors) >= 32
    assert mean(errors) < mean(loss) / 4
    assert small["runs"][3]["cached"] == 256
    assert small["stats"][0]["slow_steps"] > 0
    assert small["stats"][0]["fast_steps"] == pytest.approx(sum(x["fast"] for x in expected), abs=3)


def test_two_tensor_parallel_workers(tmp_path):
    # Without the Selector's cross-head step, it does not matter which worker has which head.
    name, settings = "openai-community/gpt2", SMALL | {"alpha_cross": 0.0, "pack": True}
    prompts = [text_of(name)[:300], text_of(name)[400:550]]
    (result,) = run(tmp_path, job(name, settings, [prompts], tensor_parallel_size=2))
    expected = patched(name, settings, prompts)
    errors = [e for pair in zip(runs_of(result), expected, strict=True) for e in compare(*pair)]
    assert len(errors) >= 16
    assert mean(errors) < 5e-3
    first, second = result["stats"]
    assert first["fast_steps"] == second["fast_steps"] > 20
