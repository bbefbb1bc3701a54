"""A patched model on CUDA, or on the emulator."""

import contextlib
import copy
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
from backends import needs_emulator
from emulator import emulating
from oracle import Oracle, cache_name
from tiny import BOUNDARIES, SMALL, build, patch, prompt
from tolerances import LOGITS_16_BIT, assert_logits
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, StaticCache

import sfi_cuda
from sfi_cuda import ops


@torch.no_grad()
def feed(model, cache, ids, **options):
    return model(ids, **{cache_name(): cache}, **options).logits[:, -1]


class NoReadBack(TorchFunctionMode):
    READS = (
        "item",
        "tolist",
        "numpy",
        "cpu",
        "equal",
        "nonzero",
        "__bool__",
        "__int__",
        "__index__",
    )

    def __enter__(self):
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode("error")  # this also sees waits inside torch's ops
        return super().__enter__()

    def __exit__(self, *exception):
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode("default")
        return super().__exit__(*exception)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in self.READS
        return function(*args, **(kwargs or {}))


def test_steps_follow_the_method_without_reading_the_device(cuda):
    model, rows = build(num_hidden_layers=6), [prompt(120), prompt(120)]
    oracles = [Oracle(model, SMALL, BOUNDARIES) for _ in rows]
    ids, cache = torch.tensor(rows, device=cuda.device), DynamicCache()
    patch(model.to(cuda.device))
    logits = [feed(model, cache, ids[:, :100]), feed(model, cache, ids[:, 100:101])]
    with NoReadBack():
        logits += [feed(model, cache, column) for column in ids[:, 101:].split(1, dim=1)]
    for oracle, row, ours in zip(oracles, rows, torch.stack(logits, 1).cpu(), strict=True):
        expected = [oracle.feed(row[:100], prefill=True), *(oracle.feed([t]) for t in row[100:])]
        assert_logits(ours, torch.stack(expected))
    stats = sfi_cuda.stats(model)
    assert stats.fast_steps > stats.slow_steps > 0


@pytest.mark.parametrize("is_static", [False, True])
def test_cropping_nothing_does_not_read_the_device(cuda, is_static):
    """`generate` does this in every step of some modes."""
    model, ids = build().to(cuda.device), torch.tensor([prompt(62)], device=cuda.device)
    cache = StaticCache(config=model.config, max_cache_len=64) if is_static else DynamicCache()
    patch(model)
    feed(model, cache, ids[:, :60]), feed(model, cache, ids[:, 60:61])
    with NoReadBack():
        cache.crop(0)
        logits = feed(model, cache, ids[:, 61:])
    assert logits.isfinite().all()
    assert cache.get_seq_length() == 62


def test_a_changed_mask_gives_nan_and_then_an_error(cuda):
    model, cache = build().to(cuda.device), DynamicCache()
    ids = torch.tensor([prompt(61)] * 2, device=cuda.device)
    patch(model)
    feed(model, cache, ids[:, :60])
    mask = torch.ones_like(ids)
    mask[1, 7] = 0
    logits = feed(model, cache, ids[:, 60:], attention_mask=mask)
    assert logits[0].isfinite().all()
    assert logits[1].isnan().all()
    with pytest.raises(ValueError, match="attention_mask"):
        sfi_cuda.stats(model)
    cache.crop(-1)
    assert feed(model, cache, ids[:, 60:], attention_mask=mask)[1].isnan().all()
    with pytest.raises(ValueError, match="a length out of range"):
        sfi_cuda.stats(model)


@needs_emulator
@pytest.mark.emulated
class TestInTheEmulator:
    def test_patch_refuses_kernels_that_are_wrong(self):
        model, right = build(), ops.sparse_decode

        def wrong(*args, **kwargs):
            out, lse = right(*args, **kwargs)
            return out * 1.01, lse

        with (
            emulating(),
            mock.patch.object(ops, "sparse_decode", wrong),
            pytest.raises(RuntimeError, match=r"wrong results .* sparse_decode:packed"),
        ):
            patch(model)
        assert model.config._attn_implementation == "sdpa"


@pytest.mark.real_model
@pytest.mark.parametrize(
    "where",
    [
        pytest.param("emulated", marks=[needs_emulator, pytest.mark.emulated, pytest.mark.slow]),
        *([pytest.param("cuda", marks=pytest.mark.gpu)] if torch.cuda.is_available() else []),
    ],
)
def test_a_real_model_in_bf16_matches_the_cpu_back_end(where):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    ids = torch.tensor([AutoTokenizer.from_pretrained(name).encode(topics["execmodel"])[:196]])

    def run(model, device="cpu"):
        model, cache, there = copy.deepcopy(model).to(device), DynamicCache(), ids.to(device)
        sfi_cuda.patch(model, budget=64, recent=32, min_fast_steps=8)
        parts = [there[:, :160], *there[:, 160:].split(1, dim=1)]
        logits = torch.cat([feed(model, cache, part) for part in parts])
        return logits.float().cpu(), sfi_cuda.stats(model)

    expected, expected_stats = run(model)
    rounding = run(copy.deepcopy(model).float())[0] - expected
    with emulating() if where == "emulated" else contextlib.nullcontext():
        logits, stats = run(model, "cuda" if where == "cuda" else "cpu")
    error = logits - expected
    print(
        f"\nRMS logit difference {error.std():.3f}; bf16 against fp32 {rounding.std():.3f}; {stats}"
    )
    assert stats == expected_stats
    assert stats.fast_steps > stats.slow_steps > 0
    assert error.norm() <= 1.5 * rounding.norm()
    assert error.abs().max() <= 2 * LOGITS_16_BIT * expected.abs().max()
